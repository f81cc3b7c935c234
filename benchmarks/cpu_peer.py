#!/usr/bin/env python3
"""PyTorch and transformers on this machine's cores: the CPU's ceilings and the training baseline.

Prints one JSON object a measurement. Run it on an idle machine, beside `tonic bench train`.

Each is taken in f32 and under bf16 autocast, and the baseline is the faster. On a processor with no bf16
instructions, autocast is so slow that `small` is best run with --dtype f32.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import LlamaConfig, LlamaForCausalLM

DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Run:
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    intermediate: int
    vocab: int
    batch: int
    seq: int


RUNS = {
    "tiny": Run(256, 4, 8, 4, 512, 1000, batch=16, seq=128),
    "small": Run(768, 12, 12, 12, 2048, 50304, batch=2, seq=512),
}


def report(**row: object) -> None:
    print(json.dumps(row | {"threads": torch.get_num_threads()}), flush=True)


def median_s(run: Callable[[], object], repeats: int) -> float:
    run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def gemm_gflops(dtype: str, repeats: int) -> float:
    side = 2048
    square = torch.randn(side, side).to(DTYPES[dtype])
    return 2 * side**3 / median_s(lambda: square @ square.T, repeats) / 1e9


def read_gb_s(repeats: int) -> float:
    flat = torch.randn(2**28)
    return flat.nbytes / median_s(flat.sum, repeats) / 1e9


def train_tokens_s(run: Run, dtype: str, repeats: int) -> float:
    config = LlamaConfig(
        hidden_size=run.hidden,
        num_hidden_layers=run.layers,
        num_attention_heads=run.heads,
        num_key_value_heads=run.kv_heads,
        intermediate_size=run.intermediate,
        vocab_size=run.vocab,
        tie_word_embeddings=True,
    )
    model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tokens = torch.randint(run.vocab, (run.batch, run.seq))

    def step() -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run.batch * run.seq / median_s(step, repeats)


def main() -> None:
    benches = ["ceilings", *RUNS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=benches, default=benches)
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--repeats", type=int, default=5, help="timed runs to take the median of")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    for bench in args.only:
        if bench == "ceilings":
            report(bench="read", gb_s=round(read_gb_s(args.repeats), 1))
        for dtype in args.dtype:
            if bench == "ceilings":
                report(bench="gemm", dtype=dtype, gflops=round(gemm_gflops(dtype, args.repeats), 1))
            else:
                tokens_s = train_tokens_s(RUNS[bench], dtype, args.repeats)
                report(bench="train", model=bench, dtype=dtype, tokens_s=round(tokens_s, 1))


if __name__ == "__main__":
    main()
