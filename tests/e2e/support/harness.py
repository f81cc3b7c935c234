"""Runs the `tonic` binary as a user would.

TONIC_BIN names the binary, TONIC_DEVICE the device, and TONIC_TEXT some English text to use in place of
Debian's fortunes.
"""

import hashlib
import json
import os
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import pytest

ROOT = Path(__file__).resolve().parents[3]
TONIC = Path(os.environ.get("TONIC_BIN", ROOT / "build/bin/tonic")).resolve()
DEVICE = os.environ.get("TONIC_DEVICE", "cpu")
TORCH_DEVICE = "cuda" if DEVICE == "hip" else DEVICE
MICRO = ROOT / "configs/micro.yaml"

RUNS_A_MODEL = {"train", "eval", "inspect", "bench", "generate", "chat", "serve", "export"}

# Shared memory and loopback only, and polite to a machine with fewer cores than ranks.
LOCAL_MPI = {
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_ess_base_forward_signals": "none",  # Some builds lose them, so nothing may count on them.
    "NCCL_SOCKET_IFNAME": "lo",
}


def skip_unless_ci(reason: str) -> NoReturn:
    """CI has everything that the tests need, so there a skip would hide a fault."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def command(*args: object) -> list[str]:
    """The command line, with the device under test."""
    words = [str(arg) for arg in args]
    needs_device = words and words[0] in RUNS_A_MODEL and not {"--device", "--url"} & set(words)
    return [str(TONIC), *words, *(["--device", DEVICE] if needs_device else [])]


def attempt(*args: object, stdin: str = "", **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command(*args), input=stdin, capture_output=True, text=True, timeout=600, **options)


def tonic(*args: object, stdin: str = "") -> str:
    """Standard output of a command that must succeed."""
    result = attempt(*args, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*args: object, stdin: str = "") -> str:
    """The one message of a command that must fail before it starts on any work."""
    result = attempt(*args, stdin=stdin)
    assert result.returncode in (1, 2), result.stderr
    assert result.stdout == ""
    notices = ("Device: ", "Attention will be slow: ")
    lines = [line for line in result.stderr.splitlines() if not line.startswith(notices)]
    assert len(lines) == 1, result.stderr
    assert lines[0].startswith("tonic: ")
    return lines[0]


def parse_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.split("\n") if line]


def write_jsonl(path: Path, records: Iterable[object]) -> Path:
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def metrics(run: Path) -> list[dict[str, Any]]:
    return parse_lines((run / "metrics.jsonl").read_text())


def export(model: Path, folder: Path, *flags: str) -> Path:
    tonic("export", "--checkpoint", model, "--output-dir", folder, *flags)
    return folder


def contents(folder: Path) -> dict[Path, str]:
    """Each file's digest, which keeps a failed comparison short enough to read."""
    files = filter(Path.is_file, folder.rglob("*"))
    return {file.relative_to(folder): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
