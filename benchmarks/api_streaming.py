#!/usr/bin/env python3
"""Times the same streamed replies through Chat Completions, Responses and Messages, and prints JSON lines.

The APIs take turns, so that a change in the machine's speed falls on all three. Clients only count bytes,
which leaves the processor to the server.
"""

import argparse
import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from served import DIRECT, served

QUESTION = [{"role": "user", "content": "Tell me a long story."}]


def stream(url: str, body: dict[str, object]) -> None:
    with DIRECT.open(url, json.dumps(body).encode()) as reply:
        while reply.read(1 << 16):
            pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a Hugging Face folder or a Hub id")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()

    common = {"stream": True, "temperature": 0, "ignore_eos": True}
    bodies: dict[str, dict[str, object]] = {
        "chat/completions": {**common, "messages": QUESTION, "max_tokens": args.tokens},
        "responses": {**common, "input": QUESTION, "max_output_tokens": args.tokens},
        "messages": {**common, "messages": QUESTION, "max_tokens": args.tokens},
    }
    seconds: dict[str, list[float]] = {api: [] for api in bodies}
    with served(args.model, "--disable-log-requests") as url, ThreadPoolExecutor(args.clients) as pool:
        for _ in range(1 + args.rounds):
            for api, body in bodies.items():
                start = time.perf_counter()
                list(pool.map(partial(stream, f"{url}/v1/{api}"), [body] * args.clients))
                seconds[api].append(time.perf_counter() - start)

    rates = {api: args.clients * args.tokens / statistics.median(times[1:]) for api, times in seconds.items()}
    for api, rate in rates.items():
        ratio = rate / rates["chat/completions"]
        print(
            json.dumps(
                {"bench": "api_streaming", "api": api, "tokens_s": round(rate), "ratio": round(ratio, 3)}
            )
        )


if __name__ == "__main__":
    main()
