"""llama.cpp's programs, as the definition of what a GGUF file means. LLAMA_CPP_BIN names their folder."""

import json
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from harness import ROOT, skip_unless_ci

PROGRAMS = Path(os.environ.get("LLAMA_CPP_BIN", ROOT / ".cache/llama.cpp/bin"))
CONTEXT = 128

Tensors = dict[str, tuple[Any, gguf.GGMLQuantizationType]]


def run(program: str, *args: object) -> str:
    if not (PROGRAMS / program).exists():
        skip_unless_ci(f"needs llama.cpp's {program}: install micromamba, or set LLAMA_CPP_BIN")
    result = subprocess.run([PROGRAMS / program, *map(str, args)], capture_output=True, timeout=300)
    assert result.returncode == 0, result.stderr.decode(errors="replace")
    return result.stdout.decode(errors="replace")


def tokenize(model: Path, text: str) -> list[int]:
    prompt = model.with_suffix(".txt")
    prompt.write_text(text)
    return list(
        json.loads(run("llama-tokenize", "-m", model, "-f", prompt, "--ids", "--no-escape", "--log-disable"))
    )


def rewritten(source: Path, target: Path, keys: dict[str, Any], change: Callable[[Tensors], None]) -> Path:
    """A copy with these keys of its architecture's, after a change to its tensors."""
    reader = gguf.GGUFReader(source)
    architecture = reader.fields["general.architecture"].contents()
    writer = gguf.GGUFWriter(target, architecture)
    for name, field in reader.fields.items():
        if name.startswith(f"{architecture}.") and name.removeprefix(f"{architecture}.") not in keys:
            writer.add_key_value(name, field.contents(), *field.types)
    for key, value in keys.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    tensors = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    change(tensors)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def with_more(source: Path, target: Path, keys: dict[str, Any], names: list[str]) -> Path:
    """A copy with these keys, and with a small tensor under each name."""
    small = np.ones((2, 32), np.float32), gguf.GGMLQuantizationType.F32
    return rewritten(source, target, keys, lambda tensors: tensors.update(dict.fromkeys(names, small)))


def with_joined(source: Path, target: Path, joins: dict[str, list[str]]) -> Path:
    """A copy in which each of these weights has the rows of those that it lists."""

    def join(tensors: Tensors) -> None:
        for name, parts in joins.items():
            rows, kinds = zip(*(tensors.pop(f"blk.{part}.weight") for part in parts), strict=True)
            tensors[f"blk.{name}.weight"] = np.concatenate(rows), kinds[0]

    return rewritten(source, target, {}, join)


def quantize(source: Path, target: Path, kind: str) -> Path:
    run("llama-quantize", "--allow-requantize", source, target, kind, 1)
    return target


def score(model: Path, text: str) -> tuple[list[list[int]], Any]:
    """Two chunks of the text in its tokens, and the log-probabilities of those that scored_part() keeps."""
    prompt, saved = model.with_suffix(".txt"), model.with_suffix(".logits")
    prompt.write_text(text)
    run(
        "llama-perplexity",
        "-m",
        model,
        "-f",
        prompt,
        "-c",
        CONTEXT,
        "--chunks",
        2,
        "-t",
        1,
        "--no-warmup",
        "--no-escape",
        "--kl-divergence-base",
        saved,
    )
    _, vocabulary, chunks = np.fromfile(saved, np.int32, 3, offset=8).tolist()
    tokens = np.fromfile(saved, np.int32, chunks * CONTEXT, offset=20).reshape(chunks, CONTEXT)
    row = np.dtype([("step", "f4"), ("lowest", "f4"), ("levels", "u2", vocabulary + vocabulary % 2)])
    rows = np.fromfile(saved, row, offset=20 + tokens.nbytes)
    levels = rows["levels"][np.arange(len(rows)), tokens[:, CONTEXT // 2 + 1 :].flatten()]
    return tokens.tolist(), torch.tensor(rows["lowest"] + rows["step"] * levels)


def scored_part(logprobs: Any) -> Any:
    """Of a log-probability for each target of those chunks, the second half of each chunk's."""
    return logprobs.view(-1, CONTEXT - 1)[:, CONTEXT // 2 :].flatten()
