"""Published weights and shapes, against transformers. TONIC_FULL=1 runs longer greedy replies."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, GptOssConfig

import oracle
from harness import DEVICE, export, parse_lines, skip_unless_ci, tonic, write_jsonl
from serving import serving

FULL = bool(os.environ.get("TONIC_FULL"))
PROMPTS, REPLY_TOKENS = (20, 64) if FULL else (3, 12)

SCORED_PASSAGES = 100


@pytest.fixture(scope="module", params=["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def published(request: pytest.FixtureRequest) -> tuple[Path, Any]:
    try:
        folder = snapshot_download(
            request.param, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
        )
    except Exception as error:
        skip_unless_ci(f"cannot download {request.param}: {error}")
    return Path(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_greedy_replies_in_f32(published: tuple[Path, Any], passages: list[str]) -> None:
    folder, model = published
    prompts = [" ".join(text.split()[:8]) for text in passages[:PROMPTS]]
    with (
        serving(folder, "--dtype", "f32", "--max-model-len", 256) as server,
        ThreadPoolExecutor(PROMPTS) as pool,
    ):
        replies = pool.map(
            lambda text: server.complete(prompt=text, max_tokens=REPLY_TOKENS, temperature=0), prompts
        )
        ours = [reply["text"] for reply in replies]

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    ids = model.generate(
        **inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    replies = ids[:, inputs.input_ids.shape[1] :]
    assert ours == tokenizer.batch_decode(
        replies, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )


def test_a_gguf_export_keeps_the_tokenizer(
    published: tuple[Path, Any], passages: list[str], tmp_path: Path
) -> None:
    folder, text = published[0], "\n\n".join(passages[:2000])
    exported = export(folder, tmp_path / "gguf", "--format", "gguf")
    assert tonic("tokenize", exported, stdin=text) == tonic("tokenize", folder, stdin=text)


def test_perplexity_in_bf16(published: tuple[Path, Any], passages: list[str], tmp_path: Path) -> None:
    folder, model = published
    texts = sorted((text[:2000] for text in passages[:SCORED_PASSAGES]), key=len)
    data = write_jsonl(tmp_path / "text.jsonl", ({"text": text} for text in texts))
    lines = parse_lines(tonic("eval", folder, "--data", data, "--logprobs", "--dtype", "bf16"))
    ours = torch.tensor([value for line in lines for value in line["logprobs"][1:]])
    with torch.no_grad():
        ids = [line["ids"] for line in lines]
        theirs = torch.cat([oracle.logprobs(model, ids[at : at + 5]) for at in range(0, len(ids), 5)])
    print(f"perplexity {(-ours.mean()).exp():.3f}, and {(-theirs.mean()).exp():.3f} from transformers in f32")
    print(f"mean distance of a log-probability {(ours - theirs).abs().mean():.4f}")
    assert abs((ours - theirs).mean()) < math.log(1.005)
    assert (ours - theirs).abs().mean() < 2**-4  # Half of bf16's step at a logit of 16 to 32.


@pytest.mark.parametrize("published", ["openai-community/gpt2"], indirect=True)
def test_the_trainer_starts_from_the_weights_that_are_served(
    published: tuple[Path, Any], english: Path, tmp_path: Path
) -> None:
    """GPT-2's tables are centered as they are loaded, which must happen alike, and once."""
    folder, _ = published
    unmoved = ["--steps", 1, "--lr", 1e-30, "--seq-len", 16, "--batch-size", 1, "--dtype", "bf16"]
    tonic("train", "--model", folder, "--data", english, "--output-dir", tmp_path / "run", *unmoved)
    text = "The river runs to the sea."
    data = write_jsonl(tmp_path / "text.jsonl", [{"text": text}])
    (scored,) = parse_lines(tonic("eval", tmp_path / "run", "--data", data, "--logprobs"))
    with serving(folder, "--max-model-len", 64) as server:
        served = server.complete(prompt=scored["ids"], max_tokens=0, echo=True, logprobs=0)
    assert served["logprobs"]["token_logprobs"] == scored["logprobs"]


@pytest.mark.skipif(DEVICE != "cuda", reason="needs TONIC_DEVICE=cuda")
@torch.no_grad()
def test_gpt_oss_20b_layers_in_bf16(tmp_path: Path) -> None:
    """A sliding and a full layer of the real shape. Our bf16 must be as near the f32 result as theirs is."""
    torch.manual_seed(0)
    config = GptOssConfig(num_hidden_layers=2, num_local_experts=32)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **oracle.EAGER)
    oracle.randomise(model, deviation=0.02).save_pretrained(tmp_path / "model")
    documents = torch.randint(config.vocab_size, (4, 513)).tolist()

    ours = oracle.our_logprobs(tmp_path / "model", documents, "--dtype", "bf16")
    for file in tmp_path.glob("model/*.safetensors"):
        file.unlink()
    theirs = oracle.logprobs(model, documents)
    exact = oracle.logprobs(model.float(), documents)

    our_error, their_error, apart = (
        (a - b).abs().mean() for a, b in [(ours, exact), (theirs, exact), (ours, theirs)]
    )
    print(f"mean error from f32: ours {our_error:.5f}, theirs {their_error:.5f}; between the two {apart:.5f}")
    assert our_error <= their_error
