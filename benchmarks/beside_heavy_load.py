#!/usr/bin/env python3
"""How long /health and a one-token request take beside the heaviest requests, with memory capped at 2 GiB.

Starts its own server on the CPU. Prints one JSON object for the idle server, and one for the loaded.
"""

import argparse
import json
import os
import statistics
import time

from heavy_load import cap_memory, heavy_clients, heavy_load
from served import DIRECT, served

PROBES = {
    "health": ("/health", None),
    "one_token": ("/v1/completions", json.dumps({"prompt": "Name a river.", "max_tokens": 1}).encode()),
}


def probe(url: str, seconds: float) -> dict[str, float]:
    """Each request takes a new connection."""
    times: dict[str, list[float]] = {name: [] for name in PROBES}
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        for name, (path, body) in PROBES.items():
            time.sleep(0.05)
            start = time.perf_counter()
            with DIRECT.open(url + path, body, timeout=120) as reply:
                reply.read()
            times[name].append(1e3 * (time.perf_counter() - start))
    result = {"probes": len(times["health"]), "load_average": round(os.getloadavg()[0], 1)}
    for name, values in times.items():
        result[f"{name}_ms_median"] = round(statistics.median(values), 1)
        result[f"{name}_ms_longest"] = round(max(values), 1)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="with a chat template")
    parser.add_argument("--seconds", type=float, default=30, help="under load")
    parser.add_argument("--reply-tokens", type=int, default=1500, help="as far as the context allows")
    options = parser.parse_args()
    with served(options.model, "--device", "cpu", "--disable-log-requests", prepare=cap_memory) as url:
        print(json.dumps({"bench": "idle", **probe(url, 2)}), flush=True)
        with heavy_load(int(url.rsplit(":", 1)[1]), heavy_clients(options.reply_tokens)) as outcomes:
            result = probe(url, options.seconds)
        answered = {f"{name}: {status}": count for (name, status), count in outcomes.items() if status}
        print(json.dumps({"bench": "beside_heavy_load", **result, "answered": answered}))


if __name__ == "__main__":
    main()
