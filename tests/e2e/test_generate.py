"""`generate`, `chat` and the inference benchmarks."""

import json
import re
import shutil
from pathlib import Path

import pytest

from harness import attempt, refusal, tonic
from parrot import make_parrot
from serving import serving

SETTINGS = {"max_tokens": 20, "seed": 7, "temperature": 0.8}
FLAGS = ["--max-tokens", 20, "--seed", 7, "--temperature", 0.8]


@pytest.mark.parametrize("defaults", [{}, {"top_k": 3, "repetition_penalty": 1.5, "temperature": 5}])
def test_the_terminal_and_the_server_agree(bf16_export: Path, tmp_path: Path, defaults: object) -> None:
    model = shutil.copytree(bf16_export, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(defaults))
    with serving(model) as server:
        text = server.complete(prompt="The cat", **SETTINGS)["text"]

        def converse(*questions: str) -> str:
            messages = [{"role": "system", "content": "Be brief."}]
            for question in questions:
                messages.append({"role": "user", "content": question})
                _, reply = server.call("/v1/chat/completions", {"messages": messages, **SETTINGS})
                messages.append(reply["choices"][0]["message"])
            return "".join(message["content"] + "\n" for message in messages[2::2])

        transcript = converse("Hello", "Two\nlines") + converse("Again")

    assert tonic("generate", model, "--prompt", "The cat", *FLAGS) == text + "\n"
    typed = "\ufeffHello\r\n\nTwo\\\nlines\n/reset\nAgain"
    assert tonic("chat", model, "--system", "Be brief.", *FLAGS, stdin=typed) == transcript


@pytest.mark.parametrize(
    ("family", "script"),
    [
        ("qwen3", ["<think>", "Easy", "</think>", "The Nile", "<|im_end|>"]),
        ("gptoss", ["<|channel|>", "analysis", "<|message|>", "Easy", "<|return|>"]),
    ],
)
def test_chat_keeps_reasoning_out_of_its_output(
    family: str, script: list[str], published_templates: dict[str, str], tmp_path: Path
) -> None:
    markup = ["<|start|>", "<|end|>", "<|call|>"]
    model = make_parrot(tmp_path / "parrot", published_templates[family], script, markup)
    result = attempt("chat", model, "--temperature", 0, stdin="Name a river.")
    assert (result.returncode, result.stdout) == (0, "The Nile\n" if family == "qwen3" else "\n")
    assert result.stderr.rstrip().endswith("\nEasy")


def test_a_long_chat_forgets_its_start(bf16_export: Path) -> None:
    result = attempt("chat", bf16_export, "--max-model-len", 64, *FLAGS, stdin="Tell me more.\n" * 6)
    assert result.returncode == 0, result.stderr
    assert "oldest exchange is forgotten" in result.stderr


def test_chat_says_when_a_reply_is_cut_short(tmp_path: Path) -> None:
    model = make_parrot(tmp_path / "parrot", "?", ["The", " Nile", "<|im_end|>"])
    cut, whole = (attempt("chat", model, "--max-tokens", count, stdin="A river?") for count in (1, 3))
    assert (cut.stdout, "--max-tokens" in cut.stderr) == ("The\n", True)
    assert (whole.stdout, "--max-tokens" in whole.stderr) == ("The Nile\n", False)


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


def test_bench_decode_profiles_a_step_of_the_whole_batch() -> None:
    profile = tonic("bench", "decode", "tiny", "--batch", 24, "--context", 100, "--profile")
    assert re.search(r"^sample +24x1000 ", profile, re.MULTILINE)


def test_bench_prefill_takes_a_whole_context() -> None:
    result = attempt("bench", "prefill", "tiny", "--seq", 512, "--json", "--profile")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["tokens_s"] > 0
    assert re.search(r"^attention +512x", result.stderr, re.MULTILINE)
    assert re.search(r"^\w+ +1x256x512 +\S+ +1 ", result.stderr, re.MULTILINE), "the last layer takes one row"
    assert "--seq 513" in refusal("bench", "prefill", "tiny", "--seq", 513)
