"""A crowd against a KV cache that is far too small, and the heaviest requests against 2 GiB of memory.

TONIC_FULL=1 keeps each up for ten minutes.
"""

import asyncio
import json
import os
import random
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from harness import DEVICE
from heavy_load import cap_memory, heavy_clients, heavy_load
from serving import Server, raw_post, serving, wait_until

SECONDS = 600 if os.environ.get("TONIC_FULL") else 3
CLIENTS = 256
CACHE_TOKENS = 256
WARM_UP_REPLIES = 2500  # The engine keeps a program for each shape of step, up to a limit.
MALFORMED = [
    b"nonsense\r\n\r\n",
    b"POST /v1/completions HTTP/1.0\r\nContent-Length: 99999999999\r\n\r\n",
    b"POST /v1/completions HTTP/1.0\r\nContent-Length: 2\r\n\r\n{\xff",
    b"POST /v1/completions HTTP/1.0\r\nContent-Length: 999\r\n\r\n" + b"[" * 999,
    raw_post("/v1/completions", {"prompt": [1] * (CACHE_TOKENS + 1)}),
    raw_post("/v1/responses", {"input": "Hi", "previous_response_id": "resp_0"}),
    raw_post("/v1/messages", {"messages": [{"role": "user", "content": [{"type": "image"}]}]}),
]


def make_request(rng: random.Random, passages: list[str]) -> bytes:
    """Many share a prefix, and each of the engine's features is in some."""
    text = passages[rng.randrange(4)][:60] + rng.choice(passages)[: rng.randrange(1, 100)]
    body = {"seed": rng.randrange(1000), "max_tokens": rng.randrange(1, 60), "stream": rng.random() < 0.5}
    messages = [{"role": "user", "content": text}]
    if rng.random() < 0.2:
        return raw_post("/v1/messages", {**body, "messages": messages, "stop_sequences": [". "]})
    if rng.random() < 0.25:
        return raw_post(
            "/v1/responses",
            {"max_output_tokens": body.pop("max_tokens"), **body, "input": text, "store": rng.random() < 0.1},
        )
    body |= rng.choice(
        [
            {},
            {"n": 2},
            {"stop": ["the", ". "]},
            {"presence_penalty": 1, "min_p": 0.05},
            {"guided_regex": "[a-z ]{5,80}"},
        ]
    )
    if rng.random() < 0.5:
        return raw_post(
            "/v1/completions", {**body, "prompt": text, "logprobs": 1, "echo": rng.random() < 0.3}
        )
    return raw_post("/v1/chat/completions", {**body, "messages": messages, "logprobs": True})


def substance_of_blocks(body: bytes) -> Any:
    """The text and the ending of a response or a message, whole or streamed."""
    objects = [json.loads(line.removeprefix(b"data: ")) for line in body.split(b"\n") if b"{" in line]
    last = objects[-1].get("response", objects[-1])
    if "output" in last:
        return [item["content"] for item in last["output"]], last["status"]
    if "content" in last:
        return last["content"], last["stop_reason"]
    assert last["type"] == "message_stop"
    return "".join(event.get("delta", {}).get("text", "") for event in objects), objects[-2]["delta"]


def substance(response: bytes) -> Any:
    """Each choice's text, log-probabilities and ending, however the load has cut them into events."""
    head, body = response.split(b"\r\n\r\n", 1)
    assert head.startswith(b"HTTP/1.1 200"), response
    if b'"choices":' not in body:
        return substance_of_blocks(body)
    if b"event-stream" not in head:
        return json.loads(body)["choices"]
    *events, done, _ = body.split(b"\n\n")
    assert done == b"data: [DONE]"
    choices: dict[int, tuple[str, list[Any], Any]] = {}
    for event in events:
        (part,) = json.loads(event.removeprefix(b"data: "))["choices"]
        text, logprobs, _ = choices.get(part["index"], ("", [], None))
        text += part["text"] if "text" in part else part["delta"]["content"]
        logprobs += part["logprobs"].get("content", part["logprobs"].get("token_logprobs"))
        choices[part["index"]] = (text, logprobs, part["finish_reason"])
    return choices


async def exchange(server: Server, request: bytes, patience: float | None = None) -> bytes | None:
    """The whole response, or None if the client has lost patience and left."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    try:
        writer.write(request)
        return await asyncio.wait_for(reader.read(), patience)
    except TimeoutError:
        return None
    finally:
        writer.close()


async def delete_stored(server: Server, response: bytes) -> None:
    """Otherwise the store would pass for a leak until it was full."""
    request = b"DELETE /v1/responses/%s HTTP/1.0\r\n\r\n" % re.search(rb"resp_\w+", response)[0]
    assert (await exchange(server, request)).startswith(b"HTTP/1.1 200")


async def soak(server: Server, alone: dict[bytes, Any]) -> tuple[Counter[str], list[float]]:
    requests = list(alone)
    outcomes: Counter[str] = Counter()

    async def be_a_client(rng: random.Random) -> None:
        typical_wait = 0.5  # So that clients leave from the queue, from a running reply, and as it ends.
        while not watcher.done():
            request, luck, start = rng.choice(requests), rng.random(), time.monotonic()
            if luck < 0.1:
                assert (await exchange(server, rng.choice(MALFORMED))).startswith(b"HTTP/1.1 4")
                outcomes["malformed"] += 1
            elif response := await exchange(
                server, request, rng.uniform(0, 1.2 * typical_wait) if luck < 0.35 else 120
            ):
                assert substance(response) == alone[request]
                typical_wait = time.monotonic() - start
                outcomes["finished"] += 1
                if b'"store": true' in request:
                    await delete_stored(server, response)
            else:
                assert luck < 0.35, "a request has hung"
                outcomes["dropped"] += 1

    async def watch_memory() -> list[float]:
        while outcomes["finished"] < WARM_UP_REPLIES:
            await asyncio.sleep(0.1)
        sizes = []
        for _ in range(10):
            await asyncio.sleep(SECONDS / 10)
            sizes.append(server.memory_mib())
        return sizes

    watcher = asyncio.create_task(watch_memory())
    sizes, *_ = await asyncio.gather(watcher, *(be_a_client(random.Random(i)) for i in range(CLIENTS)))
    return outcomes, sizes


@pytest.mark.parametrize("drafter", ["auto", "a model"])
def test_soak(fp8_export: Path, bf16_export: Path, passages: list[str], drafter: str) -> None:
    """Each reply is the one that it gets alone, without drafts."""
    rng = random.Random(0)
    requests = [make_request(rng, passages) for _ in range(max(40, SECONDS))]
    flags = ["--kv-cache-tokens", CACHE_TOKENS, "--max-num-batched-tokens", 64]
    with serving(fp8_export, *flags, "--draft", "none") as server:
        alone = {request: substance(asyncio.run(exchange(server, request))) for request in requests}
    if drafter != "auto":
        flags += ["--draft", bf16_export, "--draft-tokens", 4]
    with serving(fp8_export, *flags) as server:
        outcomes, sizes = asyncio.run(soak(server, alone))
        assert drafter == "auto" or server.metric("vllm:spec_decode_num_accepted_tokens_total") > 100
        wait_until(lambda: server.metric("tonic:kv_cache_used_pages") == 0)
        assert server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 0
        preemptions = server.metric("vllm:num_preemptions_total")
    print(
        f"{dict(outcomes)}, {preemptions:.0f} preemptions, resident MiB {[round(size, 1) for size in sizes]}"
    )
    assert min(outcomes["finished"], outcomes["dropped"], outcomes["malformed"], preemptions) > 0
    assert sizes[-1] - sizes[4] < 8


def test_soak_with_the_heaviest_requests(fp8_export: Path, passages: list[str]) -> None:
    """Ordinary requests get the replies that they get alone. A GPU's driver does not start under the cap."""
    rng = random.Random(1)
    requests = [make_request(rng, passages) for _ in range(20)]
    clients = heavy_clients(reply_tokens=500 if SECONDS > 3 else 30)
    with serving(fp8_export, preexec_fn=cap_memory if DEVICE == "cpu" else None) as server:

        def reply_to(request: bytes) -> Any:
            return substance(asyncio.run(exchange(server, request, 120)))

        alone = {request: reply_to(request) for request in requests}
        with heavy_load(server.port, clients) as outcomes:
            end = time.monotonic() + SECONDS
            unanswered = {(name, one.status) for name, one in clients.items() if one.manner == "reads"}
            while time.monotonic() < end or unanswered - set(outcomes):
                assert time.monotonic() < end + 300, unanswered - set(outcomes)
                request = rng.choice(requests)
                assert reply_to(request) == alone[request]
        wait_until(
            lambda: (
                server.metric("vllm:num_requests_running") + server.metric("vllm:num_requests_waiting") == 0
            )
        )
        assert server.metric("tonic:kv_cache_used_pages") == 0
        print(f"{dict(outcomes)}, at most {server.memory_mib('VmHWM'):.0f} MiB resident")
