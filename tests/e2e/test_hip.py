"""A tiny model trains and decodes on the HIP back end as on the CPU. Small enough for the emulation."""

from pathlib import Path

import pytest

from harness import DEVICE, MICRO, export, metrics, parse_lines, tonic, write_jsonl
from serving import serving

pytestmark = pytest.mark.skipif(DEVICE != "hip", reason="needs TONIC_DEVICE=hip")

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it goes home to sleep."
PROMPT = "The quick brown"


@pytest.fixture(scope="module")
def runs(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    folder = tmp_path_factory.mktemp("hip")
    data = write_jsonl(folder / "data.jsonl", [{"text": SENTENCE}] * 2000)
    for device in ("cpu", "hip"):
        tonic(
            *("train", "--config", MICRO, "--data", data, "--output-dir", folder / device),
            *("--steps", 16, "--batch-size", 1, "--seq-len", 80, "--dtype", "bf16", "--device", device),
        )
    return {device: folder / device for device in ("cpu", "hip")}


def test_training_follows_the_cpu(runs: dict[str, Path]) -> None:
    cpu, hip = ([step["loss"] for step in metrics(run) if "loss" in step] for run in runs.values())
    assert hip == pytest.approx(cpu, rel=2**-6)
    assert hip[-1] < hip[0] / 2


@pytest.mark.parametrize("flags", [[], ["--quantize", "fp8"]], ids=["bf16", "fp8"])
def test_the_model_recites_its_text_with_the_trainers_bits(
    runs: dict[str, Path], flags: list[str], tmp_path: Path
) -> None:
    model = export(runs["hip"], tmp_path / "model", *flags)
    with serving(model, "--max-num-seqs", 2, "--kv-cache-tokens", 512) as server:
        choice = server.complete(
            prompt=PROMPT, max_tokens=8, temperature=0, logprobs=0, return_token_ids=True
        )
    assert len(choice["token_ids"]) == 8
    assert SENTENCE.startswith(PROMPT + choice["text"])

    data = write_jsonl(
        tmp_path / "served.jsonl", [{"input_ids": choice["prompt_token_ids"] + choice["token_ids"]}]
    )
    (scored,) = parse_lines(tonic("eval", model, "--data", data, "--logprobs"))
    assert choice["logprobs"]["token_logprobs"] == scored["logprobs"][-8:]


def test_two_ranks_that_share_the_gpu_recite_it_too(runs: dict[str, Path]) -> None:
    """Unlike a CPU's, their exchanges pass through the host, and each step starts before the last ends."""
    flags = ("--max-num-seqs", 2, "--kv-cache-tokens", 512, "--tensor-parallel-size", 2)
    with serving(runs["hip"], *flags) as server:
        choice = server.complete(prompt=PROMPT, max_tokens=8, temperature=0, return_token_ids=True)
    assert len(choice["token_ids"]) == 8
    assert SENTENCE.startswith(PROMPT + choice["text"])
