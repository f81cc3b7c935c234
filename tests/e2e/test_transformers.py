"""The model, its gradients, its optimizer and its files, against transformers and PyTorch."""

import importlib.util
import json
import math
import shutil
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import oracle
from harness import DEVICE, TONIC, export, metrics, parse_lines, refusal, skip_unless_ci, tonic, write_jsonl

every_variant = pytest.mark.parametrize(
    ("family", "tied"), [("llama", True), ("llama", False), ("olmo2", True), ("olmo2", False)]
)

# They pack into one batch, across the edges of attention's tiles.
DOCUMENTS = oracle.random_documents([2, 150, 17, 64, 33])


def write_ids(path: Path, documents: list[list[int]]) -> Path:
    return write_jsonl(path, ({"input_ids": ids} for ids in documents))


def our_logprobs(model: Path, data: Path, *flags: object) -> Any:
    lines = parse_lines(tonic("eval", model, "--data", data, "--logprobs", *flags))
    assert all(line["logprobs"][0] is None for line in lines)
    return torch.tensor([value for line in lines for value in line["logprobs"][1:]])


def assert_same_model(folder: Path, model: Any, data: Path) -> None:
    ours = our_logprobs(folder, data, "--dtype", "f32")
    assert oracle.relative_error(ours, oracle.logprobs(model, DOCUMENTS)) < 1e-5


def need_compressed_tensors() -> None:
    if importlib.util.find_spec("compressed_tensors") is None:
        skip_unless_ci("transformers needs the compressed-tensors package to load FP8")


@pytest.fixture
def data(tmp_path: Path) -> Path:
    return write_ids(tmp_path / "documents.jsonl", DOCUMENTS)


@every_variant
def test_logits_and_gradients(family: str, tied: bool, data: Path, tmp_path: Path) -> None:
    model = oracle.random_model(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "model")
    subprocess.run([TONIC.with_name("dump_pass"), DEVICE, tmp_path / "model", data, tmp_path], check=True)

    logits = load_file(tmp_path / "logits.safetensors")["logits"]
    assert oracle.relative_error(logits, oracle.logits(model, DOCUMENTS)) < 1e-4

    (-oracle.logprobs(model, DOCUMENTS).mean()).backward()
    gradients = load_file(tmp_path / "model.safetensors")
    assert gradients.keys() == dict(model.named_parameters()).keys()
    for name, weight in model.named_parameters():
        assert oracle.relative_error(gradients[name], weight.grad) < 1e-3, name


@every_variant
def test_twenty_adamw_steps(family: str, tied: bool, tmp_path: Path) -> None:
    """Every step is the whole corpus: two documents a row, in two micro-batches of unequal size."""
    steps, warmup, peak = 20, 4, 2e-3
    documents = oracle.random_documents([25] * 6)
    model = oracle.random_model(family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "model")
    tonic(
        *("train", "--model", tmp_path / "model", "--data", write_ids(tmp_path / "ids.jsonl", documents)),
        *("--output-dir", tmp_path / "run", "--dtype", "f32", "--steps", steps, "--warmup-steps", warmup),
        *("--lr", peak, "--batch-size", 3, "--seq-len", 48, "--micro-batch", 2),
    )

    groups = [
        {"params": [weight], "weight_decay": 0.1 if weight.ndim == 2 and "embed" not in name else 0.0}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8)
    ours = metrics(tmp_path / "run")
    assert [line["step"] for line in ours] == list(range(1, steps + 1))
    for step, line in enumerate(ours, 1):
        decay = 0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup))
        for group in optimizer.param_groups:
            group["lr"] = peak * (step / warmup if step <= warmup else decay)
        loss = -oracle.logprobs(model, documents).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert line["loss"] == pytest.approx(loss.item(), abs=1e-3)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
    assert ours[0]["grad_norm"] > 1, "clipping was never exercised"

    trained = oracle.load(tmp_path / "run/latest").state_dict()
    for name, weight in model.state_dict().items():
        assert oracle.relative_error(trained[name], weight) < 1e-3, name


@every_variant
def test_bf16_export_round_trip(family: str, tied: bool, tmp_path: Path) -> None:
    model = oracle.random_model(family, tie_word_embeddings=tied, head_dim=14)
    model.save_pretrained(tmp_path / "model")
    exported = oracle.load(export(tmp_path / "model", tmp_path / "bf16"))

    assert exported.config.tie_word_embeddings == tied
    assert exported.model.embed_tokens.padding_idx is None
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    assert torch.equal(oracle.logits(exported, DOCUMENTS), oracle.logits(model, DOCUMENTS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sharded_half_precision(dtype: Any, data: Path, tmp_path: Path) -> None:
    oracle.random_model().to(dtype).save_pretrained(tmp_path / "model", max_shard_size="200KB")
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
    assert_same_model(tmp_path / "model", oracle.load(tmp_path / "model"), data)


def test_a_separately_trained_head_outweighs_the_tied_flag(data: Path, tmp_path: Path) -> None:
    model = oracle.random_model(tie_word_embeddings=False)
    model.save_pretrained(tmp_path / "model")
    config = tmp_path / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))

    assert_same_model(tmp_path / "model", model, data)
    exported = oracle.load(export(tmp_path / "model", tmp_path / "bf16"))
    assert not exported.config.tie_word_embeddings
    assert torch.equal(exported.lm_head.weight, model.lm_head.weight.bfloat16().float())


def test_long_documents_are_scored_in_windows(tmp_path: Path) -> None:
    model = oracle.random_model()
    model.save_pretrained(tmp_path / "model")
    [ids] = oracle.random_documents([600])
    ours = our_logprobs(tmp_path / "model", write_ids(tmp_path / "long.jsonl", [ids]), "--dtype", "f32")
    expected = oracle.logprobs(model, [ids[start : start + 257] for start in (0, 256, 512)])
    assert oracle.relative_error(ours, expected) < 1e-5


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_fp8_export_holds_what_pytorch_would_round_to(family: str, data: Path, tmp_path: Path) -> None:
    model = oracle.random_model(family)
    model.save_pretrained(tmp_path / "model")
    folder = export(tmp_path / "model", tmp_path / "fp8", "--quantize", "fp8")
    stored = load_file(folder / "model.safetensors")
    for name, weight in model.state_dict().items():
        if "_proj" in name:
            scale = weight.abs().amax(1, keepdim=True) / 448
            assert torch.equal(stored[name + "_scale"], scale)
            assert torch.equal(stored[name].float(), (weight / scale).to(torch.float8_e4m3fn).float())
            weight.copy_(stored[name].float() * scale)
        else:
            assert torch.equal(stored[name], weight.bfloat16())
            weight.copy_(stored[name])

    assert_same_model(folder, model, data)
    assert torch.equal(our_logprobs(folder, data), our_logprobs(tmp_path / "model", data, "--dtype", "fp8"))


def test_fp8_nans_are_refused(fp8_export: Path, data: Path, tmp_path: Path) -> None:
    folder = shutil.copytree(fp8_export, tmp_path / "model")
    tensors = load_file(fp8_export / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[5, 7] = 0xFF
    save_file(tensors, folder / "model.safetensors")
    assert "model.layers.1.mlp.up_proj.weight holds NaN" in refusal("eval", folder, "--data", data)


@pytest.mark.parametrize("fixture", ["bf16_export", "fp8_export"])
def test_transformers_runs_the_trained_model(
    fixture: str, request: pytest.FixtureRequest, unseen_english: Path
) -> None:
    if fixture == "fp8_export":
        need_compressed_tensors()
    folder = request.getfixturevalue(fixture)
    lines = parse_lines(tonic("eval", folder, "--data", unseen_english, "--logprobs"))
    lines = [line for line in lines if len(line["ids"]) <= 512][:40]
    ours = [value for line in lines for value in line["logprobs"][1:]]
    with torch.no_grad():
        theirs = oracle.logprobs(oracle.load(folder, "auto"), [line["ids"] for line in lines])
    assert sum(ours) / len(ours) == pytest.approx(theirs.mean().item(), abs=0.01)


def test_tokenizers_gives_our_ids(fp8_export: Path, passages: list[str]) -> None:
    text = "\n".join(passages[:300]) + " naïve 東京 🙂"
    ours = json.loads(tonic("tokenize", fp8_export, stdin=text))
    assert ours == Tokenizer.from_file(str(fp8_export / "tokenizer.json")).encode(text).ids
    assert ours == AutoTokenizer.from_pretrained(fp8_export)(text).input_ids


def test_the_chat_template_survives_fine_tuning_and_export(
    bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    base = shutil.copytree(bf16_export, tmp_path / "base")
    (base / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
    )
    tonic("train", "--model", base, "--data", unseen_english, "--output-dir", tmp_path / "run", "--steps", 1)
    folder = export(tmp_path / "run", tmp_path / "tuned", "--quantize", "fp8")

    messages = [{"role": "user", "content": "Name a river."}]
    ours = json.loads(tonic("tokenize", folder, "--chat", stdin=json.dumps({"messages": messages})))
    theirs = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, tokenize=False)
    assert ours["text"] == theirs == "[user] Name a river."
    assert (folder / "generation_config.json").read_text() == (base / "generation_config.json").read_text()
