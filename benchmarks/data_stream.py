#!/usr/bin/env python3
"""Shows that the memory and the start of training do not grow with the data, and how fast tokens come.

For each size, it writes a corpus from some text, trains one step on it, and then streams all of it.
"""

import argparse
import gzip
import json
import os
import random
import re
import subprocess
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

ROOT = Path(__file__).resolve().parent.parent
SEQ_LEN = 2048
BYTES_A_TOKEN = 4


def write_corpus(path: Path, paragraphs: list[str], megabytes: int) -> None:
    """The same megabyte of documents, again and again."""
    choose, texts = random.Random(0), list[str]()
    while sum(map(len, texts)) < 1_000_000:
        texts.append("\n\n".join(choose.choices(paragraphs, k=choose.randint(1, 40))))
    if path.suffix == ".parquet":
        table = pyarrow.table({"text": texts})
        with pyarrow.parquet.ParquetWriter(path, table.schema) as writer:
            for _ in range(megabytes):
                writer.write_table(table)
        return
    record = (
        (lambda text: text + "\n<|endoftext|>")
        if ".txt" in path.suffixes
        else (lambda text: json.dumps({"text": text}))
    )
    data = "".join(record(text) + "\n" for text in texts).encode()
    if path.suffix == ".gz":
        data = gzip.compress(data)
    elif path.suffix == ".zst":
        data = pyarrow.compress(data, "zstd", asbytes=True)
    with path.open("wb") as file:
        for _ in range(megabytes):
            file.write(data)


def measure(*command: object) -> tuple[str, float, float, int]:
    """Its output, wall seconds, CPU seconds and peak MiB, from GNU time."""
    start = time.monotonic()
    timed = ["/usr/bin/time", "--format=%U %S %M", *map(str, command)]
    result = subprocess.run(timed, capture_output=True, text=True, check=True)
    user, system, peak = result.stderr.splitlines()[-1].split()
    return result.stdout, time.monotonic() - start, float(user) + float(system), int(peak) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, nargs="+", help="files of paragraphs, or of fortunes")
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument(
        "--format", default="jsonl", help="txt or jsonl, with .gz or .zst or neither; or parquet"
    )
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    arguments = parser.parse_args()
    tonic = os.environ.get("TONIC_BIN", ROOT / "build/bin/tonic")
    paragraphs = [part for path in arguments.text for part in re.split(r"\n%?\n", path.read_text())]

    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, f"corpus.{arguments.format}")
            write_corpus(data, paragraphs, megabytes)
            train = [tonic, "train", "--config", ROOT / "configs/micro.yaml", "--steps", 1, "--held-out", 0]
            train += ["--tokenizer", arguments.tokenizer, "--data", data, "--output-dir", Path(folder, "run")]
            _, one_step_seconds, one_step_cpu_seconds, train_peak = measure(*train)

            rows = megabytes * 1_000_000 // BYTES_A_TOKEN // SEQ_LEN
            stream = [tonic, "data", arguments.tokenizer, "--data", data]
            stream += ["--rows", rows, "--seq-len", SEQ_LEN]
            output, _, cpu_seconds, stream_peak = measure(*stream, "--time", "--json")
            streamed = json.loads(output)
            figures = {
                "megabytes": megabytes,
                "one_step_run_s": round(one_step_seconds, 1),
                "one_step_run_cpu_s": round(one_step_cpu_seconds, 1),
                "train_peak_mib": train_peak,
                "stream_peak_mib": stream_peak,
                "tokens_s": streamed["tokens_s"],
                "tokens_a_cpu_s": round(streamed["tokens"] / cpu_seconds),
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
