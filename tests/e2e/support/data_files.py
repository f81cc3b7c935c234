"""Writes documents in each format with other people's libraries, and reads them back through `tonic data`."""

import gzip
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from harness import parse_lines, tonic

FORMATS = ["txt", "txt.zst", "jsonl", "json.gz", "jsonl.zst", "parquet"]


def write_records(path: Path, records: Sequence[dict[str, Any]], **parquet_options: Any) -> Path:
    """In the format of the name. A compressed file is two frames, as `cat` makes of two files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        options = {"row_group_size": 100, **parquet_options}
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path, **options)
        return path
    if ".txt" in path.suffixes:
        data = "\n<|endoftext|>\n".join(record["text"] for record in records).encode()
    else:
        data = "".join(json.dumps(record) + "\n" for record in records).encode()
    halves = data[: len(data) // 2], data[len(data) // 2 :]
    if path.suffix == ".gz":
        data = b"".join(gzip.compress(half, 1) for half in halves)
    elif path.suffix == ".zst":
        data = b"".join(pyarrow.compress(half, "zstd", asbytes=True) for half in halves)
    path.write_bytes(data)
    return path


def documents(model: Path, source: object, *flags: object) -> list[dict[str, list[int]]]:
    return parse_lines(tonic("data", model, "--data", source, "--all", "--json", *flags))


def rows(model: Path, count: int, seq_len: int, *flags: object) -> list[list[dict[str, list[int]]]]:
    return parse_lines(tonic("data", model, "--rows", count, "--seq-len", seq_len, "--json", *flags))
