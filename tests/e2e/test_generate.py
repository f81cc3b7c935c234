"""`generate`, `chat` and the inference benchmarks."""

import json
from pathlib import Path

import pytest

from harness import attempt, refusal, tonic
from serving import serving

SETTINGS = {"max_tokens": 20, "seed": 7, "temperature": 0.8}
FLAGS = ["--max-tokens", 20, "--seed", 7, "--temperature", 0.8]


def test_the_terminal_and_the_server_agree(bf16_export: Path) -> None:
    with serving(bf16_export) as server:
        text = server.complete(prompt="The cat", **SETTINGS)["text"]

        def converse(*questions: str) -> str:
            messages = [{"role": "system", "content": "Be brief."}]
            for question in questions:
                messages.append({"role": "user", "content": question})
                _, reply = server.call("/v1/chat/completions", {"messages": messages, **SETTINGS})
                messages.append(reply["choices"][0]["message"])
            return "".join(message["content"] + "\n" for message in messages[2::2])

        transcript = converse("Hello", "Two\nlines") + converse("Again")

    assert tonic("generate", bf16_export, "--prompt", "The cat", *FLAGS) == text + "\n"
    typed = "Hello\r\n\nTwo\\\nlines\n/reset\nAgain"
    assert tonic("chat", bf16_export, "--system", "Be brief.", *FLAGS, stdin=typed) == transcript


def test_a_long_chat_forgets_its_start(bf16_export: Path) -> None:
    result = attempt("chat", bf16_export, "--max-model-len", 64, *FLAGS, stdin="Tell me more.\n" * 6)
    assert result.returncode == 0, result.stderr
    assert "oldest exchange is forgotten" in result.stderr


def test_generate_refuses_bad_input(bf16_export: Path) -> None:
    assert "context length is 512" in refusal("generate", bf16_export, "--prompt", "word " * 600)
    assert "--temperature" in refusal("generate", bf16_export, "--prompt", "Hi", "--temperature", "nan")


def test_bench_decode_counts_the_weights_and_the_cache() -> None:
    result = json.loads(tonic("bench", "decode", "tiny", "--batch", 3, "--context", 100, "--json"))
    assert (result["bench"], result["model"], result["batch"], result["context"]) == (
        "decode",
        "tiny",
        3,
        100,
    )
    assert abs(result["measured_context"] - 100) <= 8
    weights = 4 * (2 * 256 * 32 * (8 + 4) + 3 * 256 * 512) + 256 * 1000
    cache = 4 * 2 * 4 * 32 * 3 * result["measured_context"]
    steps_s = result["tokens_s"] / 3
    assert result["gb_s"] == pytest.approx(2 * (weights + cache) * steps_s / 1e9, rel=1e-3, abs=1e-3)


def test_bench_prefill_takes_a_whole_context() -> None:
    result = attempt("bench", "prefill", "tiny", "--seq", 512, "--json", "--profile")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["tokens_s"] > 0
    assert "attention" in result.stderr
    assert "--seq 513" in refusal("bench", "prefill", "tiny", "--seq", 513)
