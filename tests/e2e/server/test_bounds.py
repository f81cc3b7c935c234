"""What one request can cost `tonic serve`, and what becomes of one that cannot go on."""

import json
import resource
import socket
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from harness import DEVICE, attempt
from parrot import make_parrot
from serving import Server, raw_post, serving, wait_until

CHAT = "/v1/chat/completions"
QUESTION = {"messages": [{"role": "user", "content": "?"}]}
WIDEST = {**QUESTION, "n": 128, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}


def parrot(folder: Path) -> Path:
    return make_parrot(folder / "parrot", "{{ messages[0].content }}", ["a", "b", "<|end|>"])


@pytest.fixture
def server(tmp_path: Path) -> Iterator[Server]:
    with serving(parrot(tmp_path), "--max-num-seqs", 64, "--kv-cache-tokens", 65536) as running:
        running.complete(prompt="?")
        yield running


def send(server: Server, path: str, body: object) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(raw_post(path, body))
    return connection


def test_a_large_reply_takes_less_memory_than_its_text(server: Server) -> None:
    before = server.memory_mib("VmHWM")
    text = server.open(CHAT, {**WIDEST, "max_tokens": 200}).read()
    assert server.memory_mib("VmHWM") - before < len(text) / 2**20
    choices = json.loads(text)["choices"]
    assert [choice["index"] for choice in choices] == list(range(128))
    assert {len(choice["logprobs"]["content"]) for choice in choices} == {200}
    assert {len(token["top_logprobs"]) for token in choices[-1]["logprobs"]["content"]} == {20}


def test_a_request_does_not_wait_for_one_that_could_fill_every_slot(server: Server) -> None:
    with send(server, CHAT, {**QUESTION, "n": 64, "max_tokens": 4000, "ignore_eos": True}):
        wait_until(lambda: server.metric("vllm:num_requests_running") == 64)
        server.complete(prompt="?", max_tokens=1)
        wait_until(lambda: server.metric("vllm:num_requests_running") == 64)  # None of them had ended.


def test_a_stalled_stream_waits_for_its_reader_and_loses_nothing(server: Server) -> None:
    with send(server, CHAT, {**WIDEST, "max_tokens": 200, "stream": True}) as connection:
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 1000)
        wait_until(lambda: server.metric("tonic:kv_cache_used_pages") == 0)
        assert server.metric("vllm:num_requests_waiting") > 0
        assert server.metric("vllm:generation_tokens_total") < 128 * 100
        events = connection.makefile("rb").read()
    assert (events.count(b'"top_logprobs"'), events.count(b'"length"')) == (128 * 200, 128)
    assert events.endswith(b"data: [DONE]\n\n")


def test_a_prompt_is_scored_once_for_all_its_choices(server: Server) -> None:
    body = {"prompt": list(range(200)), "max_tokens": 2, "prompt_logprobs": 2, "echo": True, "logprobs": 1}
    alone = server.complete(**body)
    choices = server.call("/v1/completions", {**body, "n": 32})[1]["choices"]
    assert server.metric("vllm:prefix_cache_hits_total") == 31 * 192
    assert [choice["prompt_logprobs"] for choice in choices] == [alone["prompt_logprobs"]] * 32
    for choice in choices:
        assert choice["logprobs"]["top_logprobs"][:200] == alone["logprobs"]["top_logprobs"][:200]

    del body["prompt_logprobs"]
    events = server.open("/v1/completions", {**body, "n": 3, "stream": True}).read().split(b"\n\n")[:-2]
    streamed: list[list[float]] = [[], [], []]
    for event in events:
        (part,) = json.loads(event.removeprefix(b"data: "))["choices"]
        streamed[part["index"]] += part["logprobs"]["token_logprobs"]
    assert [values[:-2] for values in streamed] == [alone["logprobs"]["token_logprobs"][:200]] * 3


def test_tokenizing_stops_soon_after_the_context(server: Server) -> None:
    text = "a" * 16_000_000
    chat = {"messages": [{"role": "user", "content": text}]}
    for path, body in [("/v1/completions", {"prompt": text}), (CHAT, chat)]:
        error = server.call(path, body)[1]["error"]
        assert error["code"] == "context_length_exceeded"
        assert "more than 69632 tokens. This model's maximum context length is 4096" in error["message"]
    for body in [{"prompt": text}, chat]:
        assert "more than 2097152 tokens" in server.call("/tokenize", body)[1]["error"]["message"]


def test_too_many_json_values_are_refused_before_they_are_built(server: Server) -> None:
    call = {"function": {"name": "f", "arguments": json.dumps([[]] * 1_000_000)}}
    before = server.memory_mib("VmHWM")
    for extra in [
        {"chat_template_kwargs": {"x": [[]] * 4_000_000}},
        {"chat_template_kwargs": {"x": [0] * 4_000_000}},
        {"messages": [{"role": "assistant", "tool_calls": [call]}]},
    ]:
        status, reply = server.call(CHAT, {**QUESTION, **extra})
        assert (status, reply["error"]["message"]) == (
            400,
            "the request's body holds more than 524288 JSON values",
        )
    assert server.memory_mib("VmHWM") - before < 64
    assert server.call("/detokenize", {"tokens": [0] * 1_000_000})[0] == 200


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's driver needs address space of its own")
def test_a_failed_allocation_ends_one_request(server: Server) -> None:
    heavy = [
        ("/v1/completions", {"prompt": [1] * 4_000_000}),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 16_000_000}]}),
    ]
    with send(server, CHAT, {**WIDEST, "max_tokens": 100, "stream": True}) as bystander:
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 1000)
        room = int(server.memory_mib("VmSize") + 40) << 20
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, (room, resource.RLIM_INFINITY))
        for path, body in heavy:
            status, reply = server.call(path, body)
            assert (status, "out of memory" in reply["error"]["message"]) == (503, True)
        assert bystander.makefile("rb").read().count(b'"length"') == 128


def with_weight(folder: Path, name: str, value: float) -> Path:
    weights = load_file(folder / "model.safetensors")
    weights[name] = np.full_like(weights[name], 1)
    weights[name].flat[-1] = value
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("dtype", ["f32", "bf16", "fp8"])
def test_a_nan_in_the_weights_is_refused_by_name(dtype: str, tmp_path: Path) -> None:
    name = "model.layers.0.mlp.up_proj.weight"
    result = attempt(
        "generate", with_weight(parrot(tmp_path), name, np.nan), "--prompt", "?", "--dtype", dtype
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert name in result.stderr
    assert "holds NaN" in result.stderr


def test_a_nan_in_the_logits_is_an_error_and_no_token(tmp_path: Path) -> None:
    model = with_weight(parrot(tmp_path), "lm_head.weight", np.inf)  # Times an activation of zero.
    result = attempt("generate", model, "--prompt", "?")
    assert (result.returncode, result.stdout, "NaN" in result.stderr) == (1, "", True)
    with serving(model) as server:
        for settings in [{}, {"temperature": 0}, {"top_p": 0.5, "guided_regex": "a+"}]:
            status, reply = server.call("/v1/completions", {"prompt": "?", **settings})
            assert (status, "NaN" in reply["error"]["message"]) == (500, True)
        error, done, _ = server.open("/v1/completions", {"prompt": "?", "stream": True}).read().split(b"\n\n")
        assert (json.loads(error.removeprefix(b"data: ")), done) == (reply, b"data: [DONE]")
        assert server.call("/health/")[0] == 200
