#!/usr/bin/env python3
"""The serving figures of docs/benchmarks.md, beside the GPU's ceilings and PyTorch's batch of 64.

serving.py > serving.jsonl               measures, and prints one JSON object a row
serving.py --plot serving.jsonl OUT.png  draws each row's share of its ceiling
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from served import TONIC

HERE = Path(__file__).parent
PEER = [sys.executable, "torch_peer.py"]

PEER_ROWS = ["ceilings", "decode llama-8b --batch 64"]

ROWS = [
    "decode llama-8b",
    "decode llama-8b --dtype fp8",
    "decode llama-1b",
    "decode llama-8b --batch 64",
    "prefill llama-8b --seq 2048",
    "prefill llama-8b --seq 2048 --dtype fp8",
    "decode gpt-oss-20b",
    "prefill gpt-oss-20b --seq 4096",
    "decode llama-8b-32k.yaml --context 32000",
    "serve llama-8b --dtype fp8 --kv-cache-dtype fp8 --gpu-memory-utilization 0.95 "
    "--batch 512 --requests 512 --seq 1000 --max-tokens 1000",
]


def measure() -> None:
    commands = {f"PyTorch: {row}": [*PEER, *row.split()] for row in PEER_ROWS}
    commands |= {row: [str(TONIC), "bench", *row.split(), "--json"] for row in ROWS}
    for name, command in commands.items():
        for line in subprocess.check_output(command, cwd=HERE).splitlines():
            print(json.dumps({"row": name, **json.loads(line)}), flush=True)


def plot(results: Path, image: Path) -> None:
    import matplotlib.pyplot as plt  # Measuring does not need it.

    records = [json.loads(line) for line in results.read_text().splitlines()]
    records = [record for record in records if "bench" in record]
    ceilings = {record["bench"]: record for record in records}
    rows = [record for record in records if record["bench"] in ("decode", "prefill")]
    rows.sort(key=lambda row: ROWS.index(row["row"].removeprefix("PyTorch: ")), reverse=True)
    shares = [
        row["gb_s"] / ceilings["read"]["gb_s"]
        if row["bench"] == "decode"
        else row["tflops"] / ceilings[f"gemm_{row['dtype']}"]["tflops"]
        for row in rows
    ]

    figure, axes = plt.subplots(figsize=(9, 3.6), layout="constrained")
    colours = ["tab:blue" if row["row"] in ROWS else "tab:gray" for row in rows]
    bars = axes.barh([row["row"] for row in rows], [100 * share for share in shares], color=colours)
    axes.bar_label(bars, [f"{row['tokens_s']:,.0f} tokens/s " for row in rows], padding=-95, color="white")
    axes.set(
        xlim=(0, 100), xlabel="% of read bandwidth (decode) or of a large product in that dtype (prefill)"
    )
    axes.set_title(next(row["device"] for row in rows if "device" in row))
    figure.savefig(image, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plot", nargs=2, type=Path, metavar=("RESULTS", "IMAGE"))
    args = parser.parse_args()
    if args.plot:
        plot(*args.plot)
    else:
        measure()


if __name__ == "__main__":
    main()
