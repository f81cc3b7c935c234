"""Fixtures that all the end-to-end tests share. Tests must not change the files that they give."""

import os
import random
import re
from pathlib import Path

import pytest

from harness import MICRO, export, skip_unless_ci, tonic, write_jsonl
from published import read_templates

FORTUNES = Path("/usr/share/games/fortunes")


@pytest.fixture(scope="session")
def passages() -> list[str]:
    """Thousands of short passages of real English, in a fixed random order."""
    if "TONIC_TEXT" in os.environ:
        texts = re.split(r"\n%?\n", Path(os.environ["TONIC_TEXT"]).read_text())
    elif FORTUNES.is_dir():
        files = [file for file in sorted(FORTUNES.glob("*.u8")) if "art" not in file.name]
        texts = [text for file in files for text in file.read_text().split("\n%\n")]
    else:
        skip_unless_ci("needs English text: install Debian's fortunes, or set TONIC_TEXT to a text file")
    texts = [text for text in texts if text.strip()]
    random.Random(0).shuffle(texts)
    return texts[:20_000]


@pytest.fixture(scope="session")
def english(passages: list[str], tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A JSONL file of training text."""
    return write_jsonl(
        tmp_path_factory.mktemp("text") / "english.jsonl", ({"text": t} for t in passages[300:])
    )


@pytest.fixture(scope="session")
def unseen_english(passages: list[str], tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A JSONL file of passages that are not in `english`."""
    return write_jsonl(
        tmp_path_factory.mktemp("text") / "unseen.jsonl", ({"text": t} for t in passages[:300])
    )


@pytest.fixture(scope="session")
def trained_run(english: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """A finished run of a small llama: 1,000 tokens, a context of 512 and a chat template."""
    folder = tmp_path_factory.mktemp("trained")
    tonic("train", "--config", MICRO, "--data", english, "--output-dir", folder / "run")
    return folder / "run"


@pytest.fixture(scope="session")
def bf16_export(trained_run: Path) -> Path:
    return export(trained_run, trained_run.parent / "bf16")


@pytest.fixture(scope="session")
def fp8_export(trained_run: Path) -> Path:
    return export(trained_run, trained_run.parent / "fp8", "--quantize", "fp8")


@pytest.fixture(scope="session")
def gguf_export(trained_run: Path) -> Path:
    return export(trained_run, trained_run.parent / "gguf", "--format", "gguf", "--quantize", "q4_k_m")


@pytest.fixture(scope="session")
def published_templates() -> dict[str, str]:
    return read_templates() or skip_unless_ci("needs the trl package")
