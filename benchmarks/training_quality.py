#!/usr/bin/env python3
"""What Tonic's training reaches on real text: against PyTorch, with Muon, in FP8 and with bf16 state.

Every model is scored by `tonic eval`, in bf16, on text that it has not seen. Each run has its own schedule.
The baseline is AdamW in bf16 with f32 state.

  fp8         The baseline with --dtype fp8.
  bf16-state  The same with --optimizer-state bf16.
  both        The same with both.
  pytorch     PyTorch on the baseline's initial weights, rows and settings, under bf16 autocast.
  muon        Muon on shares of the tokens, between which the baseline's loss is looked for.

Prints one JSON object a run, and fails if a run that should match another is more than 1% above it.

    benchmarks/training_quality.py --config small --data train.jsonl --held-out valid.jsonl --device cuda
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
from transformers.modeling_layers import GradientCheckpointingLayer

TOLERANCE = 0.01

BASELINE = {"--optimizer": "adamw", "--dtype": "bf16"}
PRECISIONS = {
    "fp8": {"--dtype": "fp8"},
    "bf16-state": {"--optimizer-state": "bf16"},
    "both": {"--dtype": "fp8", "--optimizer-state": "bf16"},
}
RUNS = ["pytorch", "muon", *PRECISIONS]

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

    def train(self, name: str, steps: int, flags: dict[str, Any]) -> Path:
        given = {
            "--tokenizer": self.options.tokenizer,
            "--batch-size": self.options.batch_size,
            "--warmup-steps": self.options.warmup_steps,
        }
        flags = BASELINE | given | flags
        self.run(
            *("train", "--config", self.options.config, "--data", self.options.data, "--held-out", 0),
            *("--seed", self.options.seed, "--sample-tokens", 0, "--steps", steps),
            *(word for flag in flags.items() if flag[1] is not None for word in flag),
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


def cross_entropy(logits: Any, targets: Any) -> Any:
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")


def summed_loss(model: Any, loss_of: Any, rows: list[Row], seq_len: int) -> Any:
    """Positions start again with each excerpt, which also makes transformers keep their attention apart."""

    def matrix(lines: list[list[int]], padding: int) -> Any:
        return torch.tensor([line + [padding] * (seq_len - len(line)) for line in lines], device=model.device)

    tokens = matrix([[token for excerpt in row for token in excerpt["tokens"]] for row in rows], 0)
    targets = matrix([[target for excerpt in row for target in excerpt["targets"]] for row in rows], -1)
    positions = matrix([[at for excerpt in row for at in range(len(excerpt["tokens"]))] for row in rows], 0)
    with torch.autocast(model.device.type, torch.bfloat16):
        logits = model(tokens, position_ids=positions, use_cache=False).logits
    return loss_of(logits, targets)


def train_in_pytorch(tonic: Tonic, run: Path, settings: dict[str, Any]) -> Path:
    initial = tonic.train("initial", 1, {"--lr": 0}) / "latest"
    model = AutoModelForCausalLM.from_pretrained(initial, dtype=torch.float32).to(tonic.options.device)
    loss_of: Any = cross_entropy
    if tonic.options.compile:
        loss_of = torch.compile(cross_entropy)
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):  # A decoder's layer.
                module.compile()

    decayed = {name: w.ndim == 2 and "embed" not in name for name, w in model.named_parameters()}
    groups = [
        {
            "params": [weight for name, weight in model.named_parameters() if decayed[name] == decays],
            "weight_decay": settings["weight_decay"] * decays,
        }
        for decays in (False, True)
    ]
    optimizer = torch.optim.AdamW(
        groups, betas=(settings["beta1"], settings["beta2"]), eps=settings["adam_eps"], fused=True
    )

    batch, seq_len, micro_batch = settings["batch_size"], settings["seq_len"], tonic.options.micro_batch
    stream = tonic.rows(run, settings["steps"] * batch, seq_len)
    for line in (run / "metrics.jsonl").read_text().splitlines():
        rows = list(itertools.islice(stream, batch))
        targets = sum(target >= 0 for row in rows for excerpt in row for target in excerpt["targets"])
        for first in range(0, batch, micro_batch):
            (summed_loss(model, loss_of, rows[first : first + micro_batch], seq_len) / targets).backward()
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
    for (less, higher), (more, lower) in itertools.pairwise(sorted(losses.items())):
        if higher >= target > lower:
            return less * (more / less) ** ((higher - target) / (higher - lower))
    return None


def compare(tonic: Tonic, names: list[str]) -> bool:
    steps = tonic.options.steps
    run = tonic.train("adamw", steps, {})
    settings = json.loads((run / "run.json").read_text())["definition"]

    def score(name: str, model: Path, steps: int = steps) -> float:
        loss = tonic.held_out_loss(model, settings["seq_len"])
        report(bench=name, tokens=steps * settings["batch_size"] * settings["seq_len"], loss=loss)
        return loss

    baseline = score("adamw", run)
    ratios = {}
    if "pytorch" in names:
        ratios["adamw / pytorch"] = baseline / score("pytorch", train_in_pytorch(tonic, run, settings))
    for name, flags in PRECISIONS.items():
        if name in names:
            ratios[f"{name} / adamw"] = score(name, tonic.train(name, steps, flags)) / baseline
    if "muon" in names:
        losses = {}
        for share in tonic.options.shares:
            fewer = round(share * steps)
            losses[share] = score("muon", tonic.train(f"muon-{fewer}", fewer, {"--optimizer": "muon"}), fewer)
        report(bench="muon", share_of_adamw_tokens=share_needed(losses, baseline))
    report(bench="ratios", **ratios)
    return all(ratio <= 1 + TOLERANCE for ratio in ratios.values())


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
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0.4, 0.7, 1], help="of the steps, for Muon"
    )
    parser.add_argument("--compile", action="store_true", help="PyTorch's layers and loss")
    parser.add_argument("--batch-size", type=int, help="in place of the configuration's")
    parser.add_argument("--warmup-steps", type=int, help="in place of a tenth of each run")
    parser.add_argument("--tokenizer", help="in place of one that each run trains")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--micro-batch", type=int, default=16, help="PyTorch's")
    parser.add_argument("--runs", nargs="+", choices=RUNS, help="[all that the device can do]")
    options = parser.parse_args()
    names = options.runs or (RUNS if options.device == "cuda" else ["pytorch", "muon", "bf16-state"])
    with tempfile.TemporaryDirectory() as folder:
        if not compare(Tonic(options, Path(folder)), names):
            sys.exit(f"a loss is more than {TOLERANCE:.0%} above the one that it should match")


if __name__ == "__main__":
    main()
