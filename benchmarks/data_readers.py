#!/usr/bin/env python3
"""Times each reader of data, and `tonic generate --prompts`, at one size and at ten times that.

benchmarks/data_readers.py HuggingFaceTB/SmolLM2-135M-Instruct /usr/share/games/fortunes/*.u8
"""

import argparse
import csv
import itertools
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

TONIC = os.environ.get("TONIC_BIN", str(Path(__file__).resolve().parents[1] / "build/bin/tonic"))
Records = list[dict[str, Any]]


def cost(*arguments: object) -> tuple[float, float]:
    """The CPU seconds and the peak MiB of one command. GNU time starts it, so no memory of ours counts."""
    command = ["/usr/bin/time", "--format", "%U %S %M", TONIC, *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=True)
    user, system, kibibytes = map(float, result.stderr.splitlines()[-1].split())
    return user + system, kibibytes / 1024


def write(path: Path, records: Records) -> Path:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(records, indent=2))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            table = csv.DictWriter(file, records[0].keys())
            table.writeheader()
            table.writerows(records)
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def readers(texts: Iterator[str]) -> dict[str, tuple[str, Callable[[int], Records]]]:
    """Each one's file, and its records for a number of exchanges."""

    def alpaca(count: int) -> Records:
        return [{"instruction": next(texts), "input": "", "output": next(texts)} for _ in range(count)]

    def chats(messages: int) -> Callable[[int], Records]:
        roles = ["user", "assistant"] * (messages // 2)
        return lambda count: [
            {"messages": [{"role": role, "content": next(texts)} for role in roles]}
            for _ in range(2 * count // messages)
        ]

    def masked(count: int) -> Records:
        return [{"input_ids": list(range(100)), "labels": [-100] * 50 + list(range(50, 100))}] * count

    return {
        "Alpaca, JSONL": ("a.jsonl", alpaca),
        "Alpaca, JSON array": ("a.json", alpaca),
        "Alpaca, CSV": ("a.csv", alpaca),
        "Alpaca, Parquet": ("a.parquet", alpaca),
        "Chats of 10 messages, JSONL": ("a.jsonl", chats(10)),
        "Chats of 10 messages, CSV": ("a.csv", chats(10)),
        "Chats of 1,000 messages, JSONL": ("a.jsonl", chats(1000)),
        "Ids with labels, JSONL": ("a.jsonl", masked),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="One with a chat template")
    parser.add_argument("texts", nargs="+", type=Path, help="Files of fortunes")
    parser.add_argument("--exchanges", type=int, default=10_000)
    parser.add_argument("--prompts", type=int, default=30)
    arguments = parser.parse_args()
    passages = [text for file in arguments.texts for text in file.read_text().split("\n%\n") if text.strip()]

    def report(name: str, costs: list[tuple[float, float]]) -> None:
        print(
            f"| {name} | " + " | ".join(f"{time:.1f} s, {peak:.0f} MiB" for time, peak in costs) + " |",
            flush=True,
        )

    with tempfile.TemporaryDirectory() as folder:
        for name, (file, records) in readers(itertools.cycle(passages)).items():
            files = (write(Path(folder, file), records(scale * arguments.exchanges)) for scale in (1, 10))
            report(name, [cost("data", arguments.model, "--data", path, "--all", "--json") for path in files])
        questions = [{"question": text} for text in passages if len(text) < 200]
        files = (write(Path(folder, "a.jsonl"), questions[: scale * arguments.prompts]) for scale in (1, 10))
        flags = ("--max-tokens", 16, "--temperature", 0)
        report(
            "generate --prompts",
            [cost("generate", arguments.model, "--prompts", path, *flags) for path in files],
        )


if __name__ == "__main__":
    main()
