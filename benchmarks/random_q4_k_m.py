#!/usr/bin/env python3
"""Writes a GGUF file of random weights in llama-8b's shape, with the types of llama.cpp's Q4_K_M.

The blocks are random bytes under small fixed scales, so it takes seconds.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

HIDDEN, INTERMEDIATE, KV_WIDTH, VOCAB, LAYERS = 4096, 14336, 1024, 128256, 32
Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


@functools.cache
def random_rows(rows: int, cols: int, kind: gguf.GGMLQuantizationType) -> NDArray[np.uint8]:
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(rows * cols // values, size), dtype=np.uint8)
    if kind == Q4_K:
        blocks[:, :4] = np.array([7e-5, 7.5 * 7e-5], np.float16).view(np.uint8)
    else:
        blocks[:, -2:] = np.array([1.4e-5], np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def matrices() -> Iterator[tuple[str, int, int, gguf.GGMLQuantizationType]]:
    yield "token_embd", VOCAB, HIDDEN, Q4_K
    yield "output", VOCAB, HIDDEN, Q6_K
    eighth = LAYERS // 8
    for layer in range(LAYERS):
        finer = Q4_K if eighth <= layer < LAYERS - eighth and (layer - eighth) % 3 < 2 else Q6_K
        yield f"blk.{layer}.attn_q", HIDDEN, HIDDEN, Q4_K
        yield f"blk.{layer}.attn_k", KV_WIDTH, HIDDEN, Q4_K
        yield f"blk.{layer}.attn_v", KV_WIDTH, HIDDEN, finer
        yield f"blk.{layer}.attn_output", HIDDEN, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_gate", INTERMEDIATE, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_up", INTERMEDIATE, HIDDEN, Q4_K
        yield f"blk.{layer}.ffn_down", HIDDEN, INTERMEDIATE, finer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    writer = gguf.GGUFWriter(parser.parse_args().file, "llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(HIDDEN)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(INTERMEDIATE)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCAB)
    writer.add_tokenizer_model("no_vocab")

    for name, rows, cols, kind in matrices():
        writer.add_tensor(f"{name}.weight", random_rows(rows, cols, kind), raw_dtype=kind)
    gains = [f"blk.{layer}.{part}_norm" for layer in range(LAYERS) for part in ("attn", "ffn")]
    for name in ["output_norm", *gains]:
        writer.add_tensor(f"{name}.weight", np.ones(HIDDEN, dtype=np.float32))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
