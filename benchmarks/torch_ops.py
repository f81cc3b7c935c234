#!/usr/bin/env python3
"""Times tonic_ops beside PyTorch, on the CPU or a GPU. Needs `pip install ./bindings/torch`.

Prints one JSON object for each op, dtype and pass. The baseline is the faster of eager and compiled PyTorch.
On the CPU the three take turns, and each is given its best time, which is what a shared machine disturbs
least. On a GPU each is given its median, with the cache flushed between calls, and an op that is bound by
memory is also set beside a large copy.
"""

import argparse
import functools
import json
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import tonic_ops
import torch
import torch._functorch.config
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "f16": torch.float16}
PASSES = {"forward": "forward", "backward": "backward", "both": "forward and backward"}
ATTENTIONS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]
Row = dict[str, Any]


@dataclass(frozen=True)
class Case:
    name: str
    shapes: list[tuple[int, ...]]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    # How many tensors of the first shape the forward and the backward pass read or write.
    moved: tuple[int, int] | None = None
    has_backward: bool = True  # The loss takes its gradients in the forward pass.


def attention(shape: tuple[int, ...], causal: bool) -> Case:
    def theirs(*qkv: torch.Tensor) -> torch.Tensor:
        heads_first = (x.transpose(1, 2) for x in qkv)
        with sdpa_kernel(ATTENTIONS, set_priority=True):
            return F.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)

    name = "causal attention" if causal else "attention"
    return Case(name, [shape] * 3, lambda q, k, v: tonic_ops.flash_attention(q, k, v, causal), theirs)


def row_cases(rows: int, width: int) -> Iterator[Case]:
    x, row = (rows, width), (width,)
    yield Case("softmax", [x], tonic_ops.softmax, lambda x: x.softmax(-1), (2, 3))
    yield Case("rms_norm", [x, row], tonic_ops.rms_norm, lambda x, w: F.rms_norm(x, row, w, 1e-6), (2, 3))
    yield Case(
        "layer_norm", [x, row, row], tonic_ops.layer_norm, lambda x, w, b: F.layer_norm(x, row, w, b), (2, 3)
    )


def rope(shape: tuple[int, ...], device: str) -> Case:
    cos, sin = torch.randn(2, shape[1], shape[3] // 2, device=device)

    def rotated(x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        c, s = cos[:, None], sin[:, None]
        return torch.cat([low * c - high * s, high * c + low * s], -1).to(x.dtype)

    return Case(
        "rope",
        [shape] * 2,
        lambda q, k: tonic_ops.rope(q, k, cos, sin),
        lambda q, k: (rotated(q), rotated(k)),
        (4, 4),
    )


def swiglu(shape: tuple[int, ...]) -> Case:
    return Case("swiglu", [shape] * 2, tonic_ops.swiglu, lambda gate, up: F.silu(gate) * up, (3, 5))


def loss(tokens: int, width: int, classes: int, device: str) -> Case:
    targets = torch.randint(classes, (tokens,), device=device)
    return Case(
        "linear_cross_entropy",
        [(tokens, width), (classes, width)],
        lambda x, w: tonic_ops.linear_cross_entropy(x, w, targets),
        lambda x, w: F.cross_entropy((x @ w.T).float(), targets),
        has_backward=False,
    )


def cpu_cases() -> Iterator[Case]:
    yield attention((4, 1024, 12, 64), causal=True)
    yield attention((1, 2048, 8, 128), causal=True)
    yield attention((4, 512, 12, 64), causal=False)
    for shape in [(8192, 768), (1536, 4096), (192, 32768)]:
        yield from row_cases(*shape)
    yield swiglu((1536, 4096))
    yield rope((2, 1024, 12, 128), "cpu")
    yield loss(1024, 768, 16384, "cpu")


def gpu_cases() -> Iterator[Case]:
    yield attention((32, 1024, 12, 64), causal=True)
    yield attention((8, 2048, 12, 128), causal=True)
    yield attention((2, 8192, 32, 128), causal=True)
    yield attention((4, 4096, 4, 64), causal=False)
    for rows, width in [(196608, 768), (32768, 4096), (4096, 32768)]:
        yield from row_cases(rows, width)
        yield rope((rows // 4096, 4096, width // 128, 128), "cuda")
    yield swiglu((32768, 4096))
    yield loss(16384, 1536, 50304, "cuda")


def step(function: Callable[..., Any], inputs: list[torch.Tensor], part: str) -> Callable[[], object]:
    leaves = [x.detach().requires_grad_(part != "forward") for x in inputs]
    if part == "forward":
        return lambda: function(*leaves)
    results = function(*leaves)
    d_out = [torch.randn_like(out) for out in (results if isinstance(results, tuple) else [results])]
    if part == "backward":
        return lambda: torch.autograd.grad(results, leaves, d_out, retain_graph=True)
    return lambda: torch.autograd.grad(function(*leaves), leaves, d_out)


def cpu_ms(run: Callable[[], object]) -> float:
    time.sleep(0.05)  # The other library's idle threads spin for a while.
    return 1e3 * min(timeit.repeat(run, number=1, repeat=3))


def gpu_ms(run: Callable[[], object]) -> float:
    """Each call is enqueued while the GPU is still flushing its cache, so Python's time is left out."""
    run()
    junk = torch.empty(2**31, dtype=torch.uint8, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(9)]
    for start, end in spans:
        for _ in range(3):
            junk.zero_()
        start.record()
        run()
        end.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in spans)


@functools.cache
def copied_bytes_per_ms() -> float:
    source, target = torch.randn(2, 2**30, dtype=torch.bfloat16, device="cuda")
    return 2 * source.nbytes / gpu_ms(lambda: target.copy_(source))


def measure(case: Case, dtype: str, args: argparse.Namespace) -> Iterator[Row]:
    inputs = [(torch.randn(shape, device=args.device) / 4).to(DTYPES[dtype]) for shape in case.shapes]
    functions = {"tonic_ms": case.ours, "eager_ms": case.theirs}
    if not args.eager_only:
        torch.compiler.reset()
        functions["compiled_ms"] = torch.compile(case.theirs, dynamic=False)

    timer = cpu_ms if args.device == "cpu" else gpu_ms
    for part in (part for part in args.passes if case.has_backward or part != "backward"):
        steps = [step(function, inputs, part) for function in functions.values()]
        rounds = [[timer(run) for run in steps] for _ in range(args.rounds)]
        ours, *theirs = times = [min(samples) for samples in zip(*rounds, strict=True)]
        row = {"bench": case.name, "shape": case.shapes[0], "dtype": dtype, "pass": part}
        row |= {name: round(ms, 4) for name, ms in zip(functions, times, strict=True)}
        row["ratio"] = round(min(theirs) / ours, 2)
        if args.device == "cuda" and case.moved and part != "both":
            moved = case.moved[part == "backward"] * inputs[0].nbytes
            row |= {
                "gb_s": round(moved / ours / 1e6),
                "of_copy": round(moved / ours / copied_bytes_per_ms(), 3),
            }
        yield row


def plot(rows: list[Row], path: Path) -> None:
    def label_of(row: Row) -> str:
        return f"{row['bench']} {list(row['shape'])}"

    labels = list(dict.fromkeys(map(label_of, rows)))
    dtypes, parts = (list(dict.fromkeys(row[key] for row in rows)) for key in ("dtype", "pass"))
    height = 0.8 / len(parts)
    figure, panels = plt.subplots(
        1,
        len(dtypes),
        figsize=(4 + 3.5 * len(dtypes), 1 + 0.17 * len(parts) * len(labels)),
        sharey=True,
        squeeze=False,
    )
    for dtype, panel in zip(dtypes, panels[0], strict=True):
        for index, part in enumerate(parts):
            shown = [row for row in rows if row["dtype"] == dtype and row["pass"] == part]
            places = [labels.index(label_of(row)) + height * (index + 0.5) - 0.4 for row in shown]
            bars = panel.barh(places, [row["ratio"] for row in shown], height, label=PASSES[part])
            panel.bar_label(bars, fontsize=7, padding=2)
        panel.set_yticks(range(len(labels)), labels)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.margins(x=0.12, y=0.01)
        panel.set(title=dtype, xlabel="PyTorch's best time / Tonic's")
    panel.invert_yaxis()
    figure.legend(*panel.get_legend_handles_labels(), loc="lower left", frameon=False)
    figure.tight_layout()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="", help="the ops whose names contain this")
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=["bf16", "f32"])
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=["forward", "both"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--eager-only", action="store_true", help="a quick look, with a weaker baseline")
    parser.add_argument(
        "--flash2", action="store_true", help="FlashAttention-2 in place of cuDNN's attention"
    )
    parser.add_argument("--plot", type=Path, help="an image to write")
    args = parser.parse_args()

    torch._functorch.config.donated_buffer = False  # So that a backward pass can be replayed.
    if args.flash2:
        ATTENTIONS.remove(SDPBackend.CUDNN_ATTENTION)
    cases = cpu_cases() if args.device == "cpu" else gpu_cases()
    rows = []
    for case in (case for case in cases if args.only in case.name):
        for dtype in args.dtype:
            for row in measure(case, dtype, args):
                rows.append(row)
                print(json.dumps(row), flush=True)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
