"""The server's log-probabilities equal those of the trainer's forward pass, bit for bit."""

import random
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

import oracle
from harness import attempt, parse_lines, tonic, write_jsonl
from serving import serving
from test_families import VARIANTS

REQUESTS = 24

LOADS = {
    "batched": [],
    "small chunks": ["--max-num-batched-tokens", 13],
    # Prompts take up to 160 tokens and grow by up to 200, so sequences that start together cannot end so.
    "preempted": ["--kv-cache-tokens", 384, "--max-num-batched-tokens", 50],
}


def bits(logprobs: list[float | None]) -> list[str | None]:
    return [None if value is None else struct.pack(">f", value).hex() for value in logprobs]


def request_body(seed: int) -> dict[str, Any]:
    draw = random.Random(seed)
    return {
        "prompt": [draw.randrange(1000) for _ in range(draw.randint(1, 160))],
        "max_tokens": draw.randint(100, 200) if seed % 8 else 0,
        "seed": seed,
        "echo": seed % 2 == 0,
        "logprobs": seed % 3,
        "ignore_eos": True,
        "return_token_ids": True,
    }


@pytest.mark.parametrize("load", LOADS)
@pytest.mark.parametrize("export", ["bf16_export", "fp8_export", "gguf_export"])
def test_serve_equals_eval(export: str, load: str, request: pytest.FixtureRequest, tmp_path: Path) -> None:
    model = request.getfixturevalue(export)
    bodies = [request_body(seed) for seed in range(REQUESTS)]
    with serving(model, *LOADS[load]) as server, ThreadPoolExecutor(REQUESTS) as clients:
        choices = list(clients.map(lambda body: server.complete(**body), bodies))

    documents = [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]
    data = write_jsonl(tmp_path / "served.jsonl", ({"input_ids": ids} for ids in documents))
    scored = parse_lines(tonic("eval", model, "--data", data, "--logprobs"))

    for body, choice, ids, offline in zip(bodies, choices, documents, scored, strict=True):
        assert offline["ids"] == ids
        assert len(choice["token_ids"]) == body["max_tokens"]
        first = 0 if body["echo"] else len(body["prompt"])
        assert bits(choice["logprobs"]["token_logprobs"]) == bits(offline["logprobs"][first:])


@pytest.mark.parametrize("variant", ["qwen3_5_moe_text", "olmo_hybrid", "gemma4_text"])
def test_states_and_shared_pages_survive_hits_and_preemption(
    variant: str, bf16_export: Path, tmp_path: Path
) -> None:
    sizes = {"vocab_size": 1000, "vocab_size_per_layer_input": 1000, "max_position_embeddings": 512}
    if variant == "olmo_hybrid":
        sizes |= {"linear_key_head_dim": 24}
    model = tmp_path / "model"
    oracle.random_model(variant, **VARIANTS[variant] | sizes).save_pretrained(model)
    shutil.copy(bf16_export / "tokenizer.json", model)

    # Requests branch off a common start at many places, and then each has a second turn.
    common = request_body(0)["prompt"] * 3
    bodies = [request_body(seed) | {"echo": False, "max_tokens": 70} for seed in range(12)]
    bodies = [body | {"prompt": common[: 40 + 5 * i] + body["prompt"][:60]} for i, body in enumerate(bodies)]
    with serving(model, *LOADS["preempted"]) as server, ThreadPoolExecutor(REQUESTS) as clients:

        def converse(body: dict[str, Any]) -> list[Any]:
            first = server.complete(**body)
            return [first, server.complete(**body | {"prompt": [*body["prompt"], *first["token_ids"], 7]})]

        choices = [choice for turns in clients.map(converse, bodies) for choice in turns]
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("vllm:prefix_cache_hits_total") > 0

    documents = [{"input_ids": choice["prompt_token_ids"] + choice["token_ids"]} for choice in choices]
    scored = parse_lines(
        tonic("eval", model, "--data", write_jsonl(tmp_path / "served.jsonl", documents), "--logprobs")
    )
    for choice, offline in zip(choices, scored, strict=True):
        assert bits(choice["logprobs"]["token_logprobs"]) == bits(offline["logprobs"][-70:])


def test_a_preset_is_served_and_scored_only_on_request(tmp_path: Path) -> None:
    with serving("tiny", "--allow-preset") as server:
        choice = server.complete(**request_body(2))

    ids = choice["prompt_token_ids"] + choice["token_ids"]
    data = write_jsonl(tmp_path / "served.jsonl", [{"input_ids": ids}])
    (offline,) = parse_lines(tonic("eval", "tiny", "--allow-preset", "--data", data, "--logprobs"))
    assert bits(choice["logprobs"]["token_logprobs"]) == bits(offline["logprobs"])
    assert "there is no model folder tiny" in attempt("eval", "tiny", "--data", data).stderr
