#!/usr/bin/env python3
"""Compares the log-probabilities of `tonic serve` with those of `tonic eval --logprobs`, bit for bit.

The load rises from 1 to 64 clients. Some requests fill the context, some share the start of their prompts,
and the KV cache is small enough to preempt. Prints one JSON object, and fails if any bit differs.
"""

import argparse
import json
import random
import re
import struct
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from served import DIRECT, TONIC, served

# Clients, and their share of the tokens. Few clients generate slowly, so they get little.
LOADS = {1: 0.002, 2: 0.003, 5: 0.01, 24: 0.085, 64: 0.9}


def request_body(seed: int, reply: int, context: int) -> dict[str, Any]:
    draw = random.Random(seed)
    reply = min(draw.randint(reply, reply * 5 // 4), context - 1)
    room = context - reply
    length = room if seed % 64 == 0 else draw.randint(1, room if seed % 64 == 1 else min(room, 200))
    source = random.Random(0) if seed % 4 == 1 else draw
    return {
        "prompt": [source.randrange(256) for _ in range(length)],
        "max_tokens": reply,
        "seed": seed,
        "top_p": draw.choice([1, 0.9]),
        "logprobs": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }


def generate(url: str, tokens: int, context: int) -> list[dict[str, Any]]:
    def complete(body: dict[str, Any]) -> dict[str, Any]:
        with DIRECT.open(f"{url}/v1/completions", json.dumps(body).encode()) as reply:
            choice: dict[str, Any] = json.load(reply)["choices"][0]
        return choice

    choices: list[dict[str, Any]] = []
    for clients, share in LOADS.items():
        requests = clients if clients < 64 else 2 * clients
        reply = int(tokens * share / requests) + 1
        bodies = [request_body(len(choices) + i, reply, context) for i in range(requests)]
        with ThreadPoolExecutor(clients) as pool:
            choices += pool.map(complete, bodies)
    return choices


def counters(url: str) -> dict[str, int]:
    with DIRECT.open(f"{url}/metrics") as reply:
        pattern = r"^\S*num_(preemptions|draft_tokens|accepted_tokens)\S* (\d+)"
        return {name: int(count) for name, count in re.findall(pattern, reply.read().decode(), re.MULTILINE)}


def score(model: str, flags: list[str], documents: list[list[int]]) -> list[list[float]]:
    with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as data:
        data.writelines(json.dumps({"input_ids": ids}) + "\n" for ids in documents)
        data.flush()
        command = [str(TONIC), "eval", model, "--data", data.name, "--logprobs", *flags]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    return [json.loads(line)["logprobs"] for line in output.splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both commands.")
    parser.add_argument("model", help="a model, or a preset with --allow-preset")
    parser.add_argument("--tokens", type=int, default=100_000, help="to generate, at least")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument(
        "--drafting", help="flags for the server, whose replies must equal those with --draft none"
    )
    args, flags = parser.parse_known_args()

    sizes = ["--max-model-len", str(args.context), "--kv-cache-tokens", str(4 * args.context)]

    def replies_with(*drafting: str) -> tuple[list[dict[str, Any]], dict[str, int]]:
        with served(args.model, *sizes, "--disable-log-requests", *drafting, *flags) as url:
            return generate(url, args.tokens, args.context), counters(url)

    choices, counts = replies_with(*(args.drafting or "").split())
    if args.drafting:
        plain, _ = replies_with("--draft", "none")
        counts["changed_replies"] = sum(one != other for one, other in zip(choices, plain, strict=True))

    documents = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
    pairs = [
        (struct.pack("f", online), struct.pack("f", offline))
        for choice, scored in zip(choices, score(args.model, flags, documents), strict=True)
        for online, offline in zip(
            choice["logprobs"]["token_logprobs"], scored[len(choice["prompt_token_ids"]) :], strict=True
        )
    ]
    differing = sum(online != offline for online, offline in pairs)
    result = {
        "bench": "exactness",
        "model": args.model,
        "flags": flags,
        "requests": len(choices),
        "longest": max(map(len, documents)),
        **counts,
        "generated_tokens": len(pairs),
        "distinct_values": len(set(pairs)),
        "differing": differing,
    }
    print(json.dumps(result))
    sys.exit(differing + counts.get("changed_replies", 0) > 0)


if __name__ == "__main__":
    main()
