#!/usr/bin/env python3
"""llama.cpp on random weights: the CPU baseline for `tonic bench prefill` and `tonic bench decode`.

Prints one JSON object a measurement. Run it on an idle machine. Build llama-bench on that machine, with
GGML_NATIVE on: a generic build is many times slower, and beating it shows nothing. llama-quantize must lie
beside it.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

TYPES = ["bf16", "q8_0", "q4_k_m"]
TOKENS = 512  # The prompt's length, and the context at which decoding starts.


@dataclass(frozen=True)
class Shape:
    """A decoder whose head is its embedding."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    intermediate: int
    vocab: int
    head_dim: int = 64
    architecture: str = "llama"

    def matrices(self) -> Iterator[tuple[str, int, int]]:
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield "token_embd", self.vocab, self.hidden
        for layer in range(self.layers):
            yield f"blk.{layer}.attn_q", q_width, self.hidden
            yield f"blk.{layer}.attn_k", kv_width, self.hidden
            yield f"blk.{layer}.attn_v", kv_width, self.hidden
            yield f"blk.{layer}.attn_output", self.hidden, q_width
            yield f"blk.{layer}.ffn_gate", self.intermediate, self.hidden
            yield f"blk.{layer}.ffn_up", self.intermediate, self.hidden
            yield f"blk.{layer}.ffn_down", self.hidden, self.intermediate

    def gains(self) -> Iterator[tuple[str, int]]:
        yield "output_norm", self.hidden
        for layer in range(self.layers):
            yield f"blk.{layer}.attn_norm", self.hidden
            yield f"blk.{layer}.ffn_norm", self.hidden
            if self.architecture == "qwen3":
                yield f"blk.{layer}.attn_q_norm", self.head_dim
                yield f"blk.{layer}.attn_k_norm", self.head_dim


SHAPES = {
    "smollm2-135m": Shape(576, 30, 9, 3, 1536, 49152),
    "smollm2-360m": Shape(960, 32, 15, 5, 2560, 49152),
    "small": Shape(768, 12, 12, 12, 2048, 50304),
    "llama-1b": Shape(2048, 16, 32, 8, 8192, 128256),
    "qwen3-0.6b": Shape(1024, 28, 16, 8, 3072, 151936, 128, "qwen3"),
}


def write_gguf(path: Path, shape: Shape) -> None:
    weight_type = gguf.GGMLQuantizationType.BF16
    partial = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, shape.architecture)
    writer.add_context_length(4 * TOKENS)
    writer.add_embedding_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.intermediate)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(shape.vocab)
    writer.add_tokenizer_model("no_vocab")

    random = np.random.default_rng(0)
    for name, rows, cols in shape.matrices():
        values = 0.02 * random.standard_normal((rows, cols), dtype=np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, weight_type), raw_dtype=weight_type)
    for name, width in shape.gains():
        writer.add_tensor(f"{name}.weight", np.ones(width, dtype=np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.rename(path)


def output_of(*command: object) -> bytes:
    return subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, check=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_bench", type=Path, help="the llama-bench program")
    parser.add_argument("--model", choices=SHAPES, default="llama-1b")
    parser.add_argument("--dtype", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--threads", type=int, help="by default llama-bench's own choice, one a core")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the GGUF files here, and reuse them"
    )
    parser.add_argument("--tonic", type=Path, help="also time this program on the same files")
    args = parser.parse_args()
    if not args.llama_bench.is_file():
        parser.error(f"{args.llama_bench} is not a file")

    common = [args.llama_bench.resolve(), "-fa", "1", "-r", args.repeats, "-o", "jsonl"]
    if args.threads:
        common += ["-t", args.threads]
    benches = {"prefill": ["-p", TOKENS, "-n", 0], "decode": ["-p", 0, "-n", 64, "-d", TOKENS]}

    with tempfile.TemporaryDirectory() as temporary:
        folder = args.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        wide = folder / f"{args.model}-bf16.gguf"
        if not wide.exists():
            write_gguf(wide, SHAPES[args.model])
        for dtype in args.dtype:
            weights = folder / f"{args.model}-{dtype}.gguf"
            if not weights.exists():
                output_of(args.llama_bench.resolve().with_name("llama-quantize"), wide, weights, dtype)
            for bench, flags in benches.items():
                result = json.loads(output_of(*common, "-m", weights, *flags))
                row = {"bench": bench, "model": args.model, "dtype": dtype, "threads": result["n_threads"]}
                row["tokens_s"] = round(result["avg_ts"], 2)
                if args.tonic:
                    length = ("--seq" if bench == "prefill" else "--context", TOKENS)
                    ours = output_of(
                        args.tonic,
                        "bench",
                        bench,
                        weights,
                        *length,
                        "--device",
                        "cpu",
                        "--threads",
                        row["threads"],
                        "--json",
                    )
                    row["tonic_tokens_s"] = json.loads(ours)["tokens_s"]
                print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
