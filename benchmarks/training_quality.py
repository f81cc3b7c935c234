#!/usr/bin/env python3
"""What Tonic's training reaches: against PyTorch on the same tokens, and with Muon against AdamW.

PyTorch starts from Tonic's initial weights and takes the same rows in the same order, with the same settings
and bf16 autocast. Both models are then scored by `tonic eval` on text that neither has seen. Muon gets whole
runs of fewer steps, each with its own schedule, from which the tokens that it needs are interpolated.

Prints one JSON object a measurement, and fails if Tonic and PyTorch differ by more than 1%.

    benchmarks/training_quality.py --config small --data train.jsonl --held-out valid.jsonl --steps 2000
"""

import argparse
import itertools
import json
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

TOLERANCE = 0.01
MUON_SHARES = (0.4, 0.6, 0.8, 1.0)

Row = list[dict[str, list[int]]]


def report(**row: object) -> None:
    print(json.dumps(row), flush=True)


class Tonic:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder

    def run(self, *words: object) -> str:
        command = [self.options.tonic, *map(str, words), "--device", self.options.device]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    def train(self, name: str, steps: int, *flags: object) -> Path:
        self.run(
            *("train", "--config", self.options.config, "--data", self.options.data, "--held-out", 0),
            *("--seed", self.options.seed, "--sample-tokens", 0, "--steps", steps, *flags),
            *("--output-dir", self.folder / name),
        )
        return self.folder / name

    def held_out_loss(self, model: Path, seq_len: int) -> float:
        score = self.run("eval", model, "--data", self.options.held_out, "--seq-len", seq_len, "--json")
        return json.loads(score)["loss"]

    def rows(self, run: Path, count: int, seq_len: int) -> Iterator[Row]:
        words = ["data", run, "--data", self.options.data, "--json", "--rows", count, "--seq-len", seq_len]
        command = [self.options.tonic, *map(str, words), "--seed", str(self.options.seed)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout is not None
            yield from map(json.loads, process.stdout)


def summed_loss(model: Any, rows: list[Row], seq_len: int) -> Any:
    """Positions start again with each excerpt, which also makes transformers keep their attention apart."""

    def matrix(lines: list[list[int]], padding: int) -> Any:
        return torch.tensor([line + [padding] * (seq_len - len(line)) for line in lines], device=model.device)

    tokens = matrix([[token for excerpt in row for token in excerpt["tokens"]] for row in rows], 0)
    targets = matrix([[target for excerpt in row for target in excerpt["targets"]] for row in rows], -1)
    positions = matrix([[at for excerpt in row for at in range(len(excerpt["tokens"]))] for row in rows], 0)
    with torch.autocast(model.device.type, torch.bfloat16):
        logits = model(tokens, position_ids=positions, use_cache=False).logits
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")


def train_in_pytorch(tonic: Tonic, run: Path, settings: dict[str, Any]) -> Path:
    initial = tonic.train("initial", 1, "--lr", 0) / "latest"
    model = AutoModelForCausalLM.from_pretrained(initial, dtype=torch.float32).to(tonic.options.device)
    decayed = {name: w.ndim == 2 and "embed" not in name for name, w in model.named_parameters()}
    groups = [
        {"params": [weight], "weight_decay": settings["weight_decay"] * decayed[name]}
        for name, weight in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(
        groups, betas=(settings["beta1"], settings["beta2"]), eps=settings["adam_eps"]
    )

    batch, seq_len, micro_batch = settings["batch_size"], settings["seq_len"], tonic.options.micro_batch
    stream = tonic.rows(run, settings["steps"] * batch, seq_len)
    for line in (run / "metrics.jsonl").read_text().splitlines():
        rows = list(itertools.islice(stream, batch))
        targets = sum(target >= 0 for row in rows for excerpt in row for target in excerpt["targets"])
        for first in range(0, batch, micro_batch):
            (summed_loss(model, rows[first : first + micro_batch], seq_len) / targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), settings["clip"] or math.inf)
        for group in optimizer.param_groups:
            group["lr"] = json.loads(line)["lr"]
        optimizer.step()
        optimizer.zero_grad()

    folder = tonic.folder / "pytorch"
    model.save_pretrained(folder)
    for file in initial.glob("token*.json"):
        shutil.copy(file, folder)
    return folder


def share_needed(losses: dict[float, float], target: float) -> float | None:
    """Where the losses cross the target, if they do, with the loss linear in the logarithm of the tokens."""
    for (less, higher), (more, lower) in itertools.pairwise(losses.items()):
        if higher >= target > lower:
            return less * (more / less) ** ((higher - target) / (higher - lower))
    return None


def compare(tonic: Tonic) -> bool:
    steps = tonic.options.steps
    run = tonic.train("adamw", steps, "--optimizer", "adamw", "--z-loss", 0)
    settings = json.loads((run / "run.json").read_text())["definition"]
    seq_len, step_tokens = settings["seq_len"], settings["seq_len"] * settings["batch_size"]
    ours = tonic.held_out_loss(run, seq_len)
    theirs = tonic.held_out_loss(train_in_pytorch(tonic, run, settings), seq_len)
    report(bench="adamw", tokens=steps * step_tokens, tonic=ours, pytorch=theirs, ratio=ours / theirs)

    losses = {}
    for share in () if tonic.options.no_muon else MUON_SHARES:
        fewer = round(share * steps)
        muon = tonic.train(f"muon-{fewer}", fewer, "--optimizer", "muon", "--z-loss", 0)
        losses[share] = tonic.held_out_loss(muon, seq_len)
        report(bench="muon", tokens=fewer * step_tokens, tonic=losses[share])
    if losses:
        report(bench="muon", share_of_adamw_tokens=share_needed(losses, ours))
    return abs(ours / theirs - 1) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tonic", default="build/bin/tonic")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--config", default="tiny", help="a preset or a YAML file, of a model without experts"
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--held-out", required=True, help="text that is not in --data")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--micro-batch", type=int, default=16, help="PyTorch's")
    parser.add_argument("--no-muon", action="store_true", help="for a device that lacks it")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if not compare(Tonic(options, Path(folder))):
            sys.exit(f"Tonic's loss is more than {TOLERANCE:.0%} from PyTorch's")


if __name__ == "__main__":
    main()
