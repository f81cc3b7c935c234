"""`tonic inspect` plans a configuration as the other commands would run it."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from harness import command, tonic


def inspect_config(folder: Path, **sections: object) -> str:
    (folder / "run.yaml").write_text(json.dumps(sections))
    return tonic("inspect", folder / "run.yaml", "--seq", 16)


@pytest.mark.parametrize(
    ("training", "bytes_each"),
    [({}, 14), ({"optimizer": "adamw"}, 18), ({"optimizer": "adamw", "optimizer_state": "bf16"}, 8)],
)
def test_training_memory_follows_the_optimizer(
    training: dict[str, str], bytes_each: int, tmp_path: Path
) -> None:
    report = inspect_config(tmp_path, preset="xlarge", training=training)
    parameters = int(re.findall(r"parameters +(\d+)", report)[0])
    gibibytes = float(re.findall(r"training memory +(\S+) GiB", report)[0])
    assert gibibytes * 2**30 / parameters == pytest.approx(bytes_each, abs=0.5)


@pytest.mark.parametrize("flags", [(), ("--pass", "decode", "--dtype", "fp8")])
def test_training_is_planned_alike_beside_any_pass(flags: tuple[str, ...]) -> None:
    def training(*flags: str) -> list[str]:
        return re.findall(r"^training .*", tonic("inspect", "medium", *flags), re.MULTILINE)

    assert training(*flags) == training("--pass", "train") != []


def test_a_configuration_keeps_its_presets_mxfp4_experts(tmp_path: Path) -> None:
    report = inspect_config(tmp_path, preset="gpt-oss-20b", model={"num_hidden_layers": 2})
    assert "with MXFP4 experts" in report
    assert "MXFP4" not in tonic("inspect", "gpt-oss-20b", "--arch", "llama")


def test_threads_that_the_system_refuses_end_the_command() -> None:
    """There is room for the stacks of only some."""
    limited = ["sh", "-c", 'ulimit -s 8192 && ulimit -v 1000000 && exec "$@"', "sh"]
    words = command("inspect", "tiny", "--device", "cpu", "--threads", 1000)
    result = subprocess.run([*limited, *words], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "cannot start 1000 threads" in result.stderr
