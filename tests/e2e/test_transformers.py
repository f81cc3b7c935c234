"""The optimizer, stored formats and trained models, against transformers and PyTorch."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import oracle
from harness import export, metrics, parse_lines, refusal, tonic
from oracle import DOCUMENTS, assert_same_model, our_logprobs, write_ids


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("family", ["llama", "olmo2"])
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


def test_muon_with_z_loss_and_a_stable_schedule(tmp_path: Path) -> None:
    """PyTorch orthogonalises in bf16, which bounds the agreement."""
    rates, z_loss = [1e-3, 2e-3, 2e-3, 2e-3, 1.1e-3, 2e-4], 0.05
    documents = oracle.random_documents([49] * 3)
    model = oracle.random_model()
    model.save_pretrained(tmp_path / "model")
    initial = {name: weight.clone() for name, weight in model.state_dict().items()}
    tonic(
        *("train", "--model", tmp_path / "model", "--data", write_ids(tmp_path / "ids.jsonl", documents)),
        *("--output-dir", tmp_path / "run", "--dtype", "f32", "--device", "cpu", "--optimizer", "muon"),
        *("--z-loss", z_loss, "--schedule", "wsd", "--steps", 6, "--warmup-steps", 2, "--decay-share", 0.3),
        *("--lr", 2e-3, "--batch-size", 3, "--seq-len", 48),
    )

    weights = dict(model.named_parameters())
    others = [
        {"params": [weight], "weight_decay": 0.1 if "lm_head" in name else 0.0}
        for name, weight in weights.items()
        if "_proj" not in name
    ]
    optimizers = [
        torch.optim.Muon(
            [weights[name] for name in weights if "_proj" in name], adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(others, betas=(0.9, 0.95)),
    ]
    for rate, line in zip(rates, metrics(tmp_path / "run"), strict=True):
        loss = -oracle.logprobs(model, documents).mean()
        (loss + z_loss * oracle.logits(model, documents).logsumexp(1).square().mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        assert (line["lr"], line["loss"]) == pytest.approx((rate, loss.item()), rel=2e-3)
        assert line["grad_norm"] == pytest.approx(norm.item(), rel=1e-4 if line["step"] == 1 else 1e-2)

    trained = oracle.load(tmp_path / "run/latest").state_dict()
    for name, weight in model.state_dict().items():
        assert oracle.relative_error(trained[name] - initial[name], weight - initial[name]) < 0.03, name


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_sharded_half_precision(dtype: Any, tmp_path: Path) -> None:
    oracle.random_model().to(dtype).save_pretrained(tmp_path / "model", max_shard_size="200KB")
    assert len(list(tmp_path.glob("model/*.safetensors"))) > 2
    assert_same_model(tmp_path / "model", oracle.load(tmp_path / "model"))


def test_a_separately_trained_head_outweighs_the_tied_flag(tmp_path: Path) -> None:
    model = oracle.random_model(tie_word_embeddings=False)
    model.save_pretrained(tmp_path / "model")
    oracle.edit_config(tmp_path / "model", tie_word_embeddings=True)

    assert_same_model(tmp_path / "model", model)
    exported = oracle.load(export(tmp_path / "model", tmp_path / "bf16"))
    assert not exported.config.tie_word_embeddings
    assert torch.equal(exported.lm_head.weight, model.lm_head.weight.bfloat16().float())


def test_a_tied_pair_saved_under_the_heads_name(tmp_path: Path) -> None:
    model = oracle.random_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "model")
    tensors = load_file(tmp_path / "model/model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, tmp_path / "model/model.safetensors")
    assert_same_model(tmp_path / "model", model)


def test_long_documents_are_scored_in_windows(tmp_path: Path) -> None:
    model = oracle.random_model()
    model.save_pretrained(tmp_path / "model")
    [ids] = oracle.random_documents([600])
    ours = our_logprobs(tmp_path / "model", [ids], "--dtype", "f32")
    expected = oracle.logprobs(model, [ids[start : start + 257] for start in (0, 256, 512)])
    assert oracle.relative_error(ours, expected) < 1e-5


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_fp8_export_holds_what_pytorch_would_round_to(family: str, tmp_path: Path) -> None:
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

    assert_same_model(folder, model)
    assert torch.equal(
        our_logprobs(folder, DOCUMENTS), our_logprobs(tmp_path / "model", DOCUMENTS, "--dtype", "fp8")
    )


@pytest.mark.parametrize("layout", ["tensor", "block"])
def test_other_fp8_layouts(layout: str, tmp_path: Path) -> None:
    """Blocks of 128 by 48 divide neither side of the matrices."""
    folder = tmp_path / "model"
    model = oracle.random_model()
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.state_dict().items():
        if "_proj" not in name:
            continue
        rows, cols = weight.shape
        if layout == "tensor":
            spread = weight.abs().max() / 448
            tensors |= {name + "_scale": spread, name.replace("weight", "input_scale"): torch.ones(())}
        else:
            tensors[name + "_scale_inv"] = scales = 0.001 + torch.rand(-(-rows // 128), -(-cols // 48)) / 100
            spread = scales.repeat_interleave(128, 0).repeat_interleave(48, 1)[:rows, :cols]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        weight.copy_(tensors[name].float() * spread)
    save_file(tensors, folder / "model.safetensors")
    block = [128, 48] if layout == "block" else None
    oracle.edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})

    assert_same_model(folder, model)
    assert (" in fp8" if layout == "tensor" else " in fp8-block") in tonic("inspect", folder)
    assert oracle.relative_error(our_logprobs(folder, DOCUMENTS), oracle.logprobs(model, DOCUMENTS)) < 0.05


def test_fp8_nans_are_refused(fp8_export: Path, unseen_english: Path, tmp_path: Path) -> None:
    folder = shutil.copytree(fp8_export, tmp_path / "model")
    tensors = load_file(fp8_export / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"].view(torch.uint8)[5, 7] = 0xFF
    save_file(tensors, folder / "model.safetensors")
    assert "model.layers.1.mlp.up_proj.weight holds NaN" in refusal("eval", folder, "--data", unseen_english)


@pytest.mark.parametrize("fixture", ["bf16_export", "fp8_export"])
def test_transformers_runs_the_trained_model(
    fixture: str, request: pytest.FixtureRequest, unseen_english: Path
) -> None:
    if fixture == "fp8_export":
        oracle.need_compressed_tensors()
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


def test_a_template_for_tools_is_used_and_exported(bf16_export: Path, tmp_path: Path) -> None:
    base = shutil.copytree(bf16_export, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = {"default": "plain", "tool_use": "{{ tools | length }} tool"}
    tokenizer.save_pretrained(base)
    folder = export(base, tmp_path / "exported")

    messages = [{"role": "user", "content": "Name a river."}]
    reference = AutoTokenizer.from_pretrained(folder)
    for tools, expected in [(None, "plain"), ([{"type": "function"}], "1 tool")]:
        request = json.dumps({"messages": messages, "tools": tools})
        assert json.loads(tonic("tokenize", folder, "--chat", stdin=request))["text"] == expected
        assert reference.apply_chat_template(messages, tools=tools, tokenize=False) == expected
