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
from typing import ClassVar

import gguf
import numpy as np

TYPES = ["bf16", "q8_0", "q4_k_m"]
TOKENS = 512  # The prompt's length, and the context at which decoding starts.

Tensors = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Llama:
    """A decoder whose head is its embedding."""

    hidden: int
    layers: int
    heads: int
    kv_heads: int
    intermediate: int
    vocab: int
    head_dim: int = 64

    architecture: ClassVar[str] = "llama"
    layer_norms: ClassVar[tuple[str, ...]] = ("attn_norm", "ffn_norm")
    head_norms: ClassVar[tuple[str, ...]] = ()
    query_parts: ClassVar[int] = 1  # With two, each head's query is followed by a gate.

    def add_own_keys(self, writer: gguf.GGUFWriter) -> None:
        pass

    def mixer(self, layer: int) -> Tensors:
        q_width, kv_width = self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield "attn_q.weight", (self.query_parts * q_width, self.hidden)
        yield "attn_k.weight", (kv_width, self.hidden)
        yield "attn_v.weight", (kv_width, self.hidden)
        yield "attn_output.weight", (self.hidden, q_width)
        yield from ((f"{norm}.weight", (self.head_dim,)) for norm in self.head_norms)

    def tensors(self) -> Tensors:
        yield "token_embd.weight", (self.vocab, self.hidden)
        yield "output_norm.weight", (self.hidden,)
        for layer in range(self.layers):
            yield from ((f"blk.{layer}.{name}", shape) for name, shape in self.mixer(layer))
            yield from ((f"blk.{layer}.{norm}.weight", (self.hidden,)) for norm in self.layer_norms)
            yield f"blk.{layer}.ffn_gate.weight", (self.intermediate, self.hidden)
            yield f"blk.{layer}.ffn_up.weight", (self.intermediate, self.hidden)
            yield f"blk.{layer}.ffn_down.weight", (self.hidden, self.intermediate)


class Qwen3(Llama):
    architecture = "qwen3"
    head_norms = ("attn_q_norm", "attn_k_norm")


class Gemma3(Qwen3):
    architecture = "gemma3"
    layer_norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")

    def add_own_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_sliding_window(512)


class Qwen35(Qwen3):
    architecture = "qwen35"
    layer_norms = ("attn_norm", "post_attention_norm")
    query_parts = 2
    period, delta_heads, delta_dim, taps = 4, 16, 128, 4

    def add_own_keys(self, writer: gguf.GGUFWriter) -> None:
        writer.add_full_attention_interval(self.period)
        writer.add_ssm_group_count(self.delta_heads)
        writer.add_ssm_time_step_rank(self.delta_heads)
        writer.add_ssm_state_size(self.delta_dim)
        writer.add_ssm_inner_size(self.delta_heads * self.delta_dim)
        writer.add_ssm_conv_kernel(self.taps)
        writer.add_rope_dimension_count(self.head_dim // 4)
        writer.add_rope_dimension_sections([11, 11, 10, 0])

    def mixer(self, layer: int) -> Tensors:
        if (layer + 1) % self.period == 0:
            yield from super().mixer(layer)
            return
        width = self.delta_heads * self.delta_dim
        yield "attn_qkv.weight", (3 * width, self.hidden)
        yield "attn_gate.weight", (width, self.hidden)
        yield "ssm_beta.weight", (self.delta_heads, self.hidden)
        yield "ssm_alpha.weight", (self.delta_heads, self.hidden)
        yield "ssm_conv1d.weight", (3 * width, self.taps)
        yield "ssm_a", (self.delta_heads,)
        yield "ssm_dt.bias", (self.delta_heads,)
        yield "ssm_norm.weight", (self.delta_dim,)
        yield "ssm_out.weight", (self.hidden, width)


SHAPES = {
    "smollm2-135m": Llama(576, 30, 9, 3, 1536, 49152),
    "smollm2-360m": Llama(960, 32, 15, 5, 2560, 49152),
    "small": Llama(768, 12, 12, 12, 2048, 50304),
    "llama-1b": Llama(2048, 16, 32, 8, 8192, 128256),
    "qwen3-0.6b": Qwen3(1024, 28, 16, 8, 3072, 151936, 128),
    "qwen3.5-0.8b": Qwen35(1024, 24, 8, 2, 3584, 248320, 256),
    "gemma3-1b": Gemma3(1152, 26, 4, 1, 6912, 262144, 256),
}


def write_gguf(path: Path, shape: Llama) -> None:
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
    shape.add_own_keys(writer)

    random = np.random.default_rng(0)
    for name, extents in shape.tensors():
        if len(extents) == 1:  # A state's rates of decay are stored with their sign.
            writer.add_tensor(name, np.full(extents, -1 if name.endswith("ssm_a") else 1, dtype=np.float32))
        elif "conv1d" in name:
            writer.add_tensor(name, random.standard_normal(extents, dtype=np.float32))
        else:
            values = 0.02 * random.standard_normal(extents, dtype=np.float32)
            writer.add_tensor(name, gguf.quantize(values, weight_type), raw_dtype=weight_type)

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
