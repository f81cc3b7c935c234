"""Running `tonic serve`: access, metrics, logs, shutting down, crowds, and the load generator."""

import json
import re
import resource
import signal
import socket
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from clients import client_of, openai
from harness import refusal, tonic
from parrot import make_parrot
from serving import Server, raw_post, serving, wait_until

LONG = {"prompt": "Once", "max_tokens": 500, "ignore_eos": True, "stream": True}


def connect(server: Server) -> socket.socket:
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def post(connection: socket.socket, body: object) -> socket.socket:
    connection.sendall(raw_post("/v1/completions", body))
    return connection


def test_the_defaults_keep_others_out(fp8_export: Path) -> None:
    with serving(fp8_export) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.call("/v1/models", Host="other.example")[0] == 403
        for method in ("POST", "OPTIONS"):
            reply = server.open("/v1/completions", {"prompt": "Hi"}, method, Origin="https://other.example")
            assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (403, None)


def test_the_key_guards_all_but_the_health_check_and_the_page(fp8_export: Path) -> None:
    with serving(fp8_export, "--api-key", "sesame\r\n", "--served-model-name", "mine") as server:
        assert {server.open(path).status for path in ("/health", "/", "/page/chat.js")} == {200}
        guarded = [
            "/v1/models",
            "/v1/models/mine",
            "/v1/completions",
            "/tokenize",
            "/detokenize",
            "/metrics",
            "/x",
        ]
        assert {server.call(path)[0] for path in guarded} == {401}
        assert [model.id for model in client_of(server, "sesame").models.list()] == ["mine"]
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "wrong").models.list()


def test_vllms_flags_and_an_allowed_origin(fp8_export: Path) -> None:
    flags = """--dtype bfloat16 --max-model-len 64 --gpu-memory-utilization 0.5 --max-num-seqs 4
        --tensor-parallel-size 1 --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3
        --api-key sesame"""
    origins = '["https://a.example", "https://b.example"]'
    with serving(fp8_export, *flags.split(), "--allowed-origins", origins) as server:
        asking = {"Origin": "https://b.example", "Access-Control-Request-Headers": "authorization"}
        preflight = server.open("/v1/completions", None, "OPTIONS", **asking)
        assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (200, "authorization")
        keyless = server.open("/v1/completions", LONG, Origin="https://a.example")
        assert (keyless.status, keyless.headers["Access-Control-Allow-Origin"]) == (401, "https://a.example")


def test_metrics(fp8_export: Path) -> None:
    name = 'a "name"\\'
    with serving(fp8_export, "--served-model-name", name) as server:
        server.complete(prompt=[1, 2, 3], n=2, max_tokens=5, ignore_eos=True)
        server.call("/v1/completions", {})
        families = list(text_string_to_metric_families(server.open("/metrics").read().decode()))
    samples = [sample for family in families for sample in family.samples]
    assert {sample.labels.pop("model_name") for sample in samples} == {name}
    values = {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}
    expected = {
        ("vllm:num_requests_waiting",): 0,
        ("vllm:kv_cache_usage_perc",): 0,
        ("vllm:prompt_tokens_total",): 6,
        ("vllm:generation_tokens_total",): 10,
        ("vllm:request_success_total", "length"): 2,
        ("vllm:time_to_first_token_seconds_count",): 2,
        ("vllm:inter_token_latency_seconds_bucket", "+Inf"): 8,
        ("tonic:http_requests_total", "/v1/completions", "400"): 1,
    }
    assert {key: values[key] for key in expected} == expected


def test_the_log_holds_nothing_that_a_client_sent(fp8_export: Path) -> None:
    with serving(fp8_export, "--api-key", "secret") as server:
        key = {"Authorization": "Bearer secret"}
        server.call("/v1/completions?secret", {"prompt": "secret"}, **key)
        server.call("/v1/completions", {"secret": "secret"}, **key)
        server.call("/v1/models/secret", **key)
        server.call("/secret", Authorization="Bearer secret2")
        server.call("/health")
    assert "secret" not in server.log
    lines = re.findall(r"^\d{4}-\d\d-\d\dT[\d:]{8}Z (\S+ \d+) in [\d.]+ s$", server.log, re.MULTILINE)
    assert lines == ["/v1/completions 200", "/v1/completions 400", "/v1/models/* 404", "* 401"]


def test_a_prompt_that_is_too_long_is_refused_before_it_is_spelled_out(tmp_path: Path) -> None:
    with serving(make_parrot(tmp_path / "parrot", "?", ["long" * 500, "<|end|>"])) as server:
        ids = server.complete(prompt="?", max_tokens=1, return_token_ids=True)["token_ids"]
        before = server.memory_mib("VmHWM")
        status, reply = server.call("/v1/completions", {"prompt": ids * 100_000, "echo": True})
        assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
        assert server.memory_mib("VmHWM") - before < 50


def test_sigterm_lets_replies_finish(fp8_export: Path) -> None:
    with (
        serving(fp8_export, "--max-num-seqs", 1) as server,
        post(connect(server), {**LONG, "n": 2}) as connection,
    ):
        stream = connection.makefile("rb")
        assert b"200" in stream.readline()
        server.process.terminate()
        events = stream.read()
        assert (events.count(b'"length"'), events.count(b"[DONE]")) == (2, 1)
        assert server.process.wait(timeout=60) == 0


def test_ctrl_c_does_not_wait(fp8_export: Path) -> None:
    with (
        serving(fp8_export, "--max-num-seqs", 1) as server,
        post(connect(server), {**LONG, "n": 128}) as connection,
    ):
        stream = connection.makefile("rb")
        assert b"200" in stream.readline()
        server.process.send_signal(signal.SIGINT)
        assert b"[DONE]" not in stream.read()
        assert server.process.wait(timeout=60) == 0


def test_a_thousand_streams_at_once(fp8_export: Path) -> None:
    """Every stream has had a token before any has ended, and leaving cancels them all."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with serving(fp8_export, "--max-num-seqs", 1000, "--kv-cache-tokens", 512_000) as server:
        with ExitStack() as stack:
            connections = [stack.enter_context(connect(server)) for _ in range(1000)]
            for connection in connections:
                post(connection, LONG)
            for connection in connections:
                with connection.makefile("rb") as stream:
                    assert any(line.startswith(b"data: {") for line in stream)
            assert server.metric("vllm:num_requests_running") == 1000
        wait_until(lambda: server.metric("vllm:num_requests_running") == 0)
        assert server.metric("tonic:kv_cache_used_pages") == 0


def test_bench_serve(fp8_export: Path) -> None:
    load = ["--batch", 3, "--requests", 7, "--seq", 40, "--max-tokens", 5]
    own = json.loads(tonic("bench", "serve", "tiny", *load, "--json"))
    assert (own["bench"], own["model"], own["generated_tokens"]) == ("serve", "tiny", 35)
    assert 0 < own["ttft_ms_p50"] <= own["ttft_ms_p99"] <= own["latency_ms_p99"]
    assert "after 32 of its 64 tokens" in refusal("bench", "serve", "tiny", "--kv-cache-tokens", 160)

    with serving(fp8_export, "--api-key", "sesame") as server:
        assert "401" in refusal("bench", "serve", "--url", server.url)
        assert "--kv-cache-dtype" in refusal("bench", "serve", "--url", server.url, "--kv-cache-dtype", "fp8")
        target = ["--url", server.url + "/v1", "--api-key", "sesame"]
        table = tonic("bench", "serve", *target, *load, "--request-rate", 100, "--shared-prefix", 32)
        assert re.search(r"^between tokens( +[\d.]+){3}$", table, re.MULTILINE)
        metrics = server.open("/metrics", Authorization="Bearer sesame").read().decode()
        assert f'vllm:prefix_cache_hits_total{{model_name="fp8"}} {7 * 32}\n' in metrics
