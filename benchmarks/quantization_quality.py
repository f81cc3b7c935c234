#!/usr/bin/env python3
"""The KL divergence of Tonic's quantized exports from the original, beside llama.cpp's and llm-compressor's.

Every quantizer calibrates on the same text, and `tonic eval` scores each result in f32 on another.
Prints one JSON object a file.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

WINDOW = 512


def run(*command: object) -> str:
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True).stdout


def export(args: argparse.Namespace, folder: Path, *flags: object) -> Path:
    run(args.tonic, "export", "--checkpoint", args.model, "--output-dir", folder, *flags)
    return next(folder.glob("*.gguf"), folder)


def llama_cpp_q4_k_m(args: argparse.Namespace, folder: Path) -> Path:
    wide = export(args, folder, "--format", "gguf")
    importance, small = folder / "importance.gguf", folder / "small.gguf"
    run(args.llama_cpp / "llama-imatrix", "-m", wide, "-f", args.calibration, "-o", importance, "--no-ppl")
    run(args.llama_cpp / "llama-quantize", "--imatrix", importance, wide, small, "Q4_K_M")
    return small


def llm_compressor_int4(args: argparse.Namespace, folder: Path, like: Path) -> Path:
    """Its GPTQ with its own defaults, on the grid that Tonic's export has."""
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(args.calibration.read_text())["input_ids"]
    windows = [ids[first : first + WINDOW] for first in range(0, len(ids) - WINDOW + 1, WINDOW)]
    groups = json.loads((like / "config.json").read_text())["quantization_config"]["config_groups"]
    oneshot(
        model=AutoModelForCausalLM.from_pretrained(args.model),
        processor=tokenizer,
        dataset=Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * WINDOW] * len(windows)}),
        recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
        num_calibration_samples=len(windows),
        output_dir=str(folder),
    )
    return folder


def report(args: argparse.Namespace, name: str, model: Path) -> None:
    flags = ("--data", args.text, "--seq-len", WINDOW, "--dtype", "f32", "--json")
    scores = json.loads(run(args.tonic, "eval", model, "--against", args.model, *flags))
    size = sum(file.stat().st_size for file in ([model] if model.is_file() else model.glob("*.safetensors")))
    row = {"quantizer": name, "bytes": size} | {
        key: scores[key] for key in ("tokens", "kl", "top1_agreement")
    }
    print(json.dumps(row), file=sys.__stdout__, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--calibration", type=Path, required=True, help="a text file")
    parser.add_argument("--text", type=Path, required=True, help="another, to score on")
    parser.add_argument("--tonic", type=Path, default=Path("build/bin/tonic"))
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="FOLDER", help="compare Q4_K_M with these programs'"
    )
    parser.add_argument("--llm-compressor", action="store_true", help="compare int4 with that package's")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        calibrated = ("--calibration", args.calibration)
        if args.llama_cpp:
            q4_k_m = ("--format", "gguf", "--quantize", "q4_k_m")
            report(args, "llama.cpp Q4_K_M", llama_cpp_q4_k_m(args, folder / "llama.cpp"))
            report(args, "tonic Q4_K_M", export(args, folder / "given", *q4_k_m, *calibrated))
            report(args, "tonic Q4_K_M, own text", export(args, folder / "own", *q4_k_m))
        if args.llm_compressor:
            ours = export(args, folder / "int4", "--quantize", "int4", *calibrated)
            report(args, "tonic int4", ours)
            report(args, "llm-compressor int4", llm_compressor_int4(args, folder / "llm-compressor", ours))


if __name__ == "__main__":
    main()
