#!/usr/bin/env python3
"""Times `tonic serve` from the start of its process to the first token of a chat reply.

Usage: first_token.py MODEL [FLAG...]. An untimed first run brings the files into the page cache.
"""

import json
import statistics
import sys
import time

from served import DIRECT, served

RUNS = 7
QUESTION = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 1}


def time_start(model: str, *flags: str) -> tuple[float, float]:
    """Seconds until the server is ready, and until its first token."""
    start = time.perf_counter()
    with served(model, *flags) as url:
        ready = time.perf_counter()
        DIRECT.open(url + "/v1/chat/completions", json.dumps(QUESTION).encode()).read()
        return ready - start, time.perf_counter() - start


def main() -> None:
    if len(sys.argv) < 2:
        raise SystemExit(__doc__)
    _, *runs = (time_start(*sys.argv[1:]) for _ in range(RUNS + 1))
    ready, first_token = (round(statistics.median(times), 3) for times in zip(*runs, strict=True))
    print(
        json.dumps(
            {"bench": "first_token", "model": sys.argv[1], "ready_s": ready, "first_token_s": first_token}
        )
    )


if __name__ == "__main__":
    main()
