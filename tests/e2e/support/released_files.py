"""The commands with which the first release (186a8bd) wrote tests/released. Every release must open that.

Those files are never made again. To store a later release's beside them, copy `model.yaml` and `data` to a
new folder, and run this file there with TONIC_BIN naming that release.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from harness import export, metrics, parse_lines, tonic
from stopping import frozen_when, steps_logged

# The sequence length, the batch size and the steps are left automatic. Some chats overflow a sequence.
CHATS = ("--model", "export", "--data", "data/chats.jsonl", "--dtype", "f32", "--held-out", 0.15)
RUNS = {
    "pretraining": ("--config", "model.yaml", "--data", "data/log", "data/notes.jsonl", "--held-out", 0.1),
    "full": (*CHATS, "--lr", 3e-3),
    "lora": (*CHATS, "--lr", 1e-2, "--lora", 2),
}
MODELS = ("finished-pretraining", "finished-lora", "unfinished-full", "export", "export-fp8", "adapter")


def training(kind: str, folder: str) -> tuple[object, ...]:
    return ("train", *RUNS[kind], "--output-dir", folder, "--keep", 1, "--sample-tokens", 4)


def curve(run: Path) -> list[dict[str, Any]]:
    kept = ("step", "loss", "lr", "source_tokens", "held_out_loss")
    return [{key: line[key] for key in kept if key in line} for line in metrics(run)]


def scores(model: str) -> list[dict[str, Any]]:
    flags = ("--data", "data/notes.jsonl", "--limit", 2, "--dtype", "f32", "--logprobs")
    return [
        {key: line[key] for key in ("ids", "logprobs")} for line in parse_lines(tonic("eval", model, *flags))
    ]


def leave_unfinished(kind: str) -> list[dict[str, Any]]:
    """Kills a run some steps after a checkpoint, and returns the curve that it has once resumed."""
    run = Path(f"unfinished-{kind}")
    with frozen_when(training(kind, run.name), lambda: steps_logged(run) > 22):
        pass
    with tempfile.TemporaryDirectory() as scratch:
        resumed = shutil.copytree(run, Path(scratch, "run"), symlinks=True)
        tonic(*training(kind, str(resumed)))
        return curve(resumed)


def write_files() -> None:
    tonic(*training("pretraining", "finished-pretraining"))
    export(Path("finished-pretraining"), Path("export"))
    export(Path("finished-pretraining"), Path("export-fp8"), "--quantize", "fp8")
    tonic(*training("lora", "finished-lora"))
    shutil.copytree("finished-lora/latest", "adapter", ignore=shutil.ignore_patterns("training"))
    expected = {"curves": {kind: leave_unfinished(kind) for kind in RUNS}}

    for file in Path().rglob(
        "*.json"
    ):  # An adapter names its base by an absolute path, which users may edit.
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    for report in Path().glob("*/report.html"):
        report.unlink()
    expected["scores"] = {model: scores(model) for model in MODELS}
    Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write_files()
