#!/usr/bin/env python3
"""Times tonic_ops beside PyTorch on this machine's cores. Needs `pip install ./bindings/torch`.

Prints one JSON object for each op, dtype and pass. The baseline is the faster of eager and compiled PyTorch.
The three take turns, and each is given its best time, which is what a shared machine disturbs least.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import tonic_ops
import torch
import torch.nn.functional as F

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "f16": torch.float16}
Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


def attention(shape: tuple[int, ...], causal: bool) -> Case:
    def theirs(*qkv: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), is_causal=causal).transpose(
            1, 2
        )

    name = "causal attention" if causal else "attention"
    return Case(name, [shape] * 3, lambda q, k, v: tonic_ops.flash_attention(q, k, v, causal), theirs)


def row_cases(rows: int, width: int) -> Iterator[Case]:
    x, row = (rows, width), (width,)
    yield Case("softmax", [x], tonic_ops.softmax, lambda x: x.softmax(-1))
    yield Case("rms_norm", [x, row], tonic_ops.rms_norm, lambda x, w: F.rms_norm(x, row, w, 1e-6))
    yield Case("layer_norm", [x, row, row], tonic_ops.layer_norm, lambda x, w, b: F.layer_norm(x, row, w, b))


def cases() -> Iterator[Case]:
    yield attention((4, 1024, 12, 64), causal=True)
    yield attention((1, 2048, 8, 128), causal=True)
    yield attention((4, 512, 12, 64), causal=False)
    for shape in [(8192, 768), (1536, 4096), (192, 32768)]:
        yield from row_cases(*shape)
    yield Case("swiglu", [(1536, 4096)] * 2, tonic_ops.swiglu, lambda gate, up: F.silu(gate) * up)

    cos, sin = torch.randn(2, 1024, 64)

    def rotated(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        c, s = cos[:, None], sin[:, None]
        return torch.cat([low * c - high * s, high * c + low * s], -1).to(x.dtype)

    yield Case(
        "rope",
        [(2, 1024, 12, 128)] * 2,
        lambda q, k: tonic_ops.rope(q, k, cos, sin),
        lambda q, k: (rotated(q), rotated(k)),
    )

    targets = torch.randint(16384, (1024,))
    yield Case(
        "linear_cross_entropy",
        [(1024, 768), (16384, 768)],
        lambda x, w: tonic_ops.linear_cross_entropy(x, w, targets),
        lambda x, w: F.cross_entropy((x @ w.T).float(), targets),
    )


def step(function: Callable[..., Any], inputs: list[torch.Tensor], backward: bool) -> Callable[[], object]:
    leaves = [x.detach().requires_grad_(backward) for x in inputs]
    if not backward:
        return lambda: function(*leaves)
    results = function(*leaves)
    d_out = [torch.randn_like(out) for out in (results if isinstance(results, tuple) else [results])]
    return lambda: torch.autograd.grad(function(*leaves), leaves, d_out)


def best_ms(steps: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(steps, float("inf"))
    for _ in range(rounds):
        for name, run in steps.items():
            time.sleep(0.05)  # The other library's idle threads spin for a while.
            for _ in range(3):
                start = time.perf_counter()
                run()
                best[name] = min(best[name], round(1e3 * (time.perf_counter() - start), 3))
    return best


def measure(case: Case, dtype: str, backward: bool, rounds: int, compiled: bool) -> Row:
    inputs = [(torch.randn(shape) / 4).to(DTYPES[dtype]) for shape in case.shapes]
    functions = {"tonic_ms": case.ours, "eager_ms": case.theirs}
    if compiled:
        torch.compiler.reset()
        functions["compiled_ms"] = torch.compile(case.theirs)
    times = best_ms({name: step(function, inputs, backward) for name, function in functions.items()}, rounds)
    ratio = min(ms for name, ms in times.items() if name != "tonic_ms") / times["tonic_ms"]
    return {
        "bench": case.name,
        "shape": case.shapes[0],
        "dtype": dtype,
        "backward": backward,
        **times,
        "ratio": round(ratio, 2),
    }


def plot(rows: list[Row], path: Path) -> None:
    dtypes = list(dict.fromkeys(row["dtype"] for row in rows))
    figure, panels = plt.subplots(
        1, len(dtypes), figsize=(3 + 3.5 * len(dtypes), 6), sharey=True, squeeze=False
    )
    for dtype, panel in zip(dtypes, panels[0], strict=True):
        for backward, label in enumerate(["forward", "forward and backward"]):
            shown = [row for row in rows if row["dtype"] == dtype and row["backward"] == backward]
            places = [i + 0.4 * backward - 0.2 for i in range(len(shown))]
            panel.bar_label(
                panel.barh(places, [row["ratio"] for row in shown], 0.4, label=label), fontsize=7, padding=2
            )
        panel.set_yticks(range(len(shown)), [f"{row['bench']} {list(row['shape'])}" for row in shown])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.margins(x=0.12, y=0.01)
        panel.set(title=dtype, xlabel="PyTorch's best time / Tonic's")
    panel.invert_yaxis()
    figure.legend(*panel.get_legend_handles_labels(), loc="lower left", frameon=False)
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the ops whose names contain this")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16", "f32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager-only", action="store_true", help="a quick look, with a weaker baseline")
    parser.add_argument("--plot", type=Path, help="an image to write")
    args = parser.parse_args()

    rows = []
    for case in (case for case in cases() if args.only in case.name):
        for dtype in args.dtype:
            for backward in (False, True):
                rows.append(measure(case, dtype, backward, args.rounds, not args.eager_only))
                print(json.dumps(rows[-1]), flush=True)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
