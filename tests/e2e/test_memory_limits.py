"""Jobs stay within --max-memory and the process's own limits. TONIC_FULL=1 takes 135 MB of text."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import DEVICE, ROOT, attempt, command

FULL = bool(os.environ.get("TONIC_FULL"))
LOG = ROOT / "tests/released/data/log"

# A child's peak starts at its parent's size, so the parent has to be small.
PEAK_OF_COMMAND = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def write_ideographs(file: Path, size: int) -> Path:
    """Text without spaces, so that nearly all of its words are distinct."""
    chance = np.random.default_rng(0)
    shares = 1 / np.arange(1, 6001)
    codes = 0x4E00 + chance.choice(6000, size // 3, p=shares / shares.sum()).astype("<u4")
    codes[chance.integers(len(codes), size=len(codes) // 20)] = ord("。")
    codes[::500] = codes[1::500] = ord("\n")
    file.write_text(codes.tobytes().decode("utf-32-le"))
    return file


def test_a_tokenizer_is_trained_within_max_memory(tmp_path: Path) -> None:
    size, limit, vocabulary = (135_000_000, 0.5, 50_304) if FULL else (24_000_000, 0.1875, 4096)
    config = tmp_path / "model.yaml"
    shape = {"vocab_size": vocabulary, "hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config.write_text(json.dumps({"preset": "tiny", "model": shape}))
    arguments = command(
        *("train", "--config", config, "--data", write_ideographs(tmp_path / "text.txt", size)),
        *("--output-dir", tmp_path / "run", "--max-memory", limit, "--device", "cpu"),
        *("--steps", 1, "--seq-len", 32, "--held-out", 0, "--sample-tokens", 0),
    )
    result = subprocess.run(
        [sys.executable, "-c", PEAK_OF_COMMAND, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) < limit * 2**30
    assert "Tokenizer: learning from a sample" in result.stderr
    assert f"of {vocabulary} tokens" in result.stderr
    assert (
        len(json.loads((tmp_path / "run/latest/tokenizer.json").read_text())["model"]["vocab"]) == vocabulary
    )


@pytest.mark.skipif(DEVICE != "cpu", reason="limits the host's memory")
@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_under_an_rlimit_a_run_is_refused_or_trains_and_resumes(kind: str, tmp_path: Path) -> None:
    config = tmp_path / "model.yaml"
    config.write_text(json.dumps({"preset": "tiny", "model": {"vocab_size": 40_000, "num_hidden_layers": 1}}))

    def train(mebibytes: int, steps: int) -> subprocess.CompletedProcess[str]:
        return attempt(
            *("train", "--config", config, "--data", LOG, "--output-dir", tmp_path / "run", "--steps", steps),
            *("--seq-len", 32, "--optimizer", "adamw", "--sample-tokens", 2, "--threads", 2),
            preexec_fn=lambda: resource.setrlimit(getattr(resource, kind), (mebibytes << 20,) * 2),
        )

    limit = 200
    assert "to spare" in train(limit, 1).stderr
    while "to spare" in (first := train(limit, 1)).stderr:
        limit += 25
    assert first.returncode == 0, first.stderr
    resumed = train(limit, 2)
    assert resumed.returncode == 0, resumed.stderr
