"""Clients that send a server on loopback its heaviest requests, for `beside_heavy_load.py` and the soak test.

They suit any model with a chat template and a context of 512 tokens or more.
"""

import json
import resource
import socket
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LETTERS = 16_000_000


def cap_memory() -> None:
    """For the server's process, before it starts."""
    resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))


@dataclass
class Client:
    path: str
    body: dict[str, Any]
    status: int = 200  # Unless the server is too busy, and answers 503 or 529.
    manner: Literal["reads", "stalls", "leaves"] = "reads"

    def request(self) -> bytes:
        text = json.dumps(self.body, separators=(",", ":"))
        return f"POST {self.path} HTTP/1.0\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


def heavy_clients(reply_tokens: int) -> dict[str, Client]:
    question = {"messages": [{"role": "user", "content": "Name a river."}]}
    widest = {"n": 128, "max_tokens": reply_tokens, "ignore_eos": True}
    scored_chat = {**question, **widest, "logprobs": True, "top_logprobs": 20}
    long_chat = {"messages": [{"role": "user", "content": "a" * LETTERS}]}
    clash = [{"type": "string", "pattern": f"^[ab]*{letter}[ab]{{24}}$"} for letter in "ab"]
    return {
        "widest reply": Client(CHAT, scored_chat),
        "widest stream": Client(CHAT, {**scored_chat, "stream": True}),
        "stalled reply": Client(TEXT, {**widest, "prompt": "A", "logprobs": 20}, manner="stalls"),
        "stalled stream": Client(CHAT, {**scored_chat, "stream": True}, manner="stalls"),
        "scored prompt": Client(
            TEXT, {"prompt": [7] * 500, "n": 128, "max_tokens": 1, "prompt_logprobs": 20}
        ),
        "many prompts": Client(TEXT, {"prompt": [[i % 200] * 100 for i in range(2048)], "max_tokens": 1}),
        "costly masks": Client(TEXT, {**widest, "prompt": "A", "guided_regex": r"(\w+ ?){1,700}"}),
        "costly schema": Client(TEXT, {"prompt": "A", "guided_json": {"allOf": clash}}, 400),
        "long prompt": Client(TEXT, {"prompt": "a" * LETTERS}, 400),
        "long chat": Client(CHAT, long_chat, 400),
        "long message": Client(MESSAGES, {**long_chat, "max_tokens": 1}, 400),
        "many items": Client(RESPONSES, {"input": [{"role": "user", "content": "a"}] * 100_000}, 400),
        "stored settings": Client(
            RESPONSES, {"input": "A", "max_output_tokens": 1, "metadata": {"a": "a" * 4_000_000}}
        ),
        "long list of ids": Client(TEXT, {"prompt": [1] * 4_000_000}, 400),
        "many variables": Client(CHAT, {**question, "chat_template_kwargs": {"x": [[]] * 5_000_000}}, 400),
        "most tokens": Client("/tokenize", {"prompt": "a b " * 500_000, "return_token_strs": True}),
        "left prompt": Client("/tokenize", {"prompt": "e" * 2_000_000}, manner="leaves"),
        "left chat": Client(CHAT, long_chat, manner="leaves"),
    }


def exchange(port: int, request: bytes, manner: str, stop: threading.Event) -> int | None:
    """The status, once all of the reply has come. None if the client does not wait for that."""
    with socket.create_connection(("127.0.0.1", port), timeout=60) as connection:
        connection.sendall(request)
        if manner != "reads":
            stop.wait(30 if manner == "stalls" else 0.02)
            return None
        connection.settimeout(0.2)
        head = b""
        while not stop.is_set():
            with suppress(TimeoutError):
                if not (block := connection.recv(1 << 20)):
                    return int(head.split()[1])
                head = head or block
        return None


@contextmanager
def heavy_load(port: int, clients: dict[str, Client]) -> Iterator[Counter[tuple[str, int | None]]]:
    """Each client repeats its request while this lasts. Gives a running count of their names and statuses."""
    outcomes: Counter[tuple[str, int | None]] = Counter()
    stop = threading.Event()

    def be_a_client(name: str, request: bytes) -> None:
        while not stop.is_set():
            status = exchange(port, request, clients[name].manner, stop)
            assert status in (None, clients[name].status, 503, 529), (name, status)
            outcomes[name, status] += 1
            stop.wait(0.5)

    requests = [client.request() for client in clients.values()]
    with ThreadPoolExecutor(len(clients)) as pool:
        results = pool.map(be_a_client, clients, requests)
        try:
            yield outcomes
        finally:
            stop.set()
        list(results)
