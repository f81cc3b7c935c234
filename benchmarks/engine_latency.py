#!/usr/bin/env python3
"""What the prefix cache saves, and how much a long prompt delays a running stream.

Start `tonic serve MODEL` on an idle machine, and give this its URL. Prints one JSON object a measurement.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from served import DIRECT


def random_prompt(length: int) -> list[int]:
    return [random.randrange(100, 900) for _ in range(length)]


def arrivals(url: str, prompt: list[int], max_tokens: int) -> Iterator[float]:
    """The time at which each token of a streamed reply comes."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, "ignore_eos": True}
    with DIRECT.open(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
        yield from (time.perf_counter() for line in reply if line.startswith(b"data: {"))


def first_token_ms(url: str, prompt: list[int]) -> float:
    start = time.perf_counter()
    return 1e3 * (next(arrivals(url, prompt, 1)) - start)


def prefix_cache(url: str, length: int) -> dict[str, float]:
    """Two different questions of 20 tokens after one prefix."""
    prefix = random_prompt(length)
    cold, warm = (first_token_ms(url, prefix + random_prompt(20)) for _ in range(2))
    return {"cold_ms": cold, "warm_ms": warm, "ratio": cold / warm}


def long_prompt(url: str, length: int) -> dict[str, float]:
    """The gaps in a stream before a long prompt arrives, and then until that has its first token."""
    stream = arrivals(url, random_prompt(20), length)
    gaps = (1e3 * (later - earlier) for earlier, later in itertools.pairwise(stream))
    alone = list(itertools.islice(gaps, 30))
    with ThreadPoolExecutor(1) as other_client:
        prompt = other_client.submit(first_token_ms, url, random_prompt(length))
        beside = [next(gaps)]
        while not prompt.done():
            beside.append(next(gaps))
    return {
        "gap_alone_ms": statistics.median(alone),
        "gap_beside_ms": statistics.median(beside),
        "longest_gap_ms": max(beside),
        "first_token_ms": prompt.result(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="as `tonic serve` prints it, such as http://127.0.0.1:8000")
    parser.add_argument("--length", type=int, default=2000, help="of the prefix and of the long prompt")
    parser.add_argument("--rounds", type=int, default=5, help="whose median is reported")
    options = parser.parse_args()
    for measure in (prefix_cache, long_prompt):
        rounds = [measure(options.url, options.length) for _ in range(options.rounds)]
        medians = {key: round(statistics.median(result[key] for result in rounds), 1) for key in rounds[0]}
        print(json.dumps({"bench": measure.__name__, "length": options.length, **medians}), flush=True)


if __name__ == "__main__":
    main()
