"""With published templates, each answer is trained after the server's prompt, as the model writes it."""

import itertools
import os
import random
import re
import shutil
from pathlib import Path
from typing import Any

import pytest
from transformers import AutoTokenizer

import oracle
from data_files import documents
from harness import write_jsonl
from serving import serving

CHATS = 40 if os.environ.get("TONIC_FULL") else 8

# With what each one's conversations may hold.
TEMPLATES = {
    "smollm2": "system",
    "tinyllama": "system",
    "gemma3": "system",
    "phi3_5": "system",
    "llama3_1": "system tools",
    "llama3_2": "system tools",
    "mistral_7b_v0_3": "system tools",
    "qwen2_5": "system tools",
    "qwen3": "system tools reasoning",
    "qwen3_thinking_2507": "system tools reasoning",
    "qwen3_5_think": "system tools reasoning",
    "olmo3_instruct": "system",
    "olmo3_think": "system reasoning",
    "smollm3": "system",
    "deepseek_r1_distill": "system reasoning",
    "gptoss": "system tools reasoning",
}
MARKS = r"<\|\w+\|>|<｜\w+(?:▁\w+)*｜>|\[/?[A-Z_]+\]|<(?:start|end)_of_turn>"
WORDS = ["the", "river", " and", "é😀", "42", "<|im_end|>", "\n", ". ", "{x}", '"so"']
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_berth",
            "description": "Finds one.",
            "parameters": {
                "type": "object",
                "properties": {"depth": {"type": "integer", "description": "In m"}},
            },
        },
    }
]


@pytest.fixture(scope="module")
def weights(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("weights")
    oracle.random_model(vocab_size=1100, max_position_embeddings=8192).save_pretrained(folder)
    return folder


def model_with(template: str, weights: Path, tokenizer_folder: Path, folder: Path) -> Any:
    """Returns the tokenizer, which has real merges and the template's marks."""
    shutil.copytree(weights, folder)
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    tokenizer.add_tokens(sorted(set(re.findall(MARKS, template))), special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def random_chat(features: str, draw: random.Random) -> dict[str, Any]:
    numbers = itertools.count()

    def text(kind: str) -> str:
        return "".join(draw.choices(WORDS, k=draw.randrange(4))) + f"{kind}{next(numbers)}."

    def answer(**fields: Any) -> dict[str, Any]:
        if "reasoning" in features and draw.random() < 0.6:
            fields[draw.choice(["reasoning", "reasoning_content", "thinking"])] = text("Hm")
        return {"role": "assistant", **fields}

    has_tools = "tools" in features and draw.random() < 0.5
    messages = [{"role": draw.choice(["system", "developer"]), "content": text("S")}][: draw.randrange(2)]
    for _ in range(draw.choice([1, 2, 3, 8])):
        messages.append(
            {"role": "user", "content": draw.choice([text("Q"), [{"type": "text", "text": text("Q")}]])}
        )
        while has_tools and draw.random() < 0.4:
            name, function = f"call{next(numbers):05}", {"name": "find_berth", "arguments": '{"depth": 3}'}
            messages.append(
                answer(content=None, tool_calls=[{"id": name, "type": "function", "function": function}])
            )
            messages.append({"role": "tool", "tool_call_id": name, "content": text("R")})
        messages.append(answer(content=text("A")))
    return {"messages": messages, "tools": TOOLS if has_tools else None}


def trained_answers(model: Path, data: Path, *flags: object) -> list[tuple[list[int], list[int]]]:
    """Each one's prompt and its own tokens."""
    answers = []
    for example in documents(model, data, *flags):
        begin = 0
        for is_trained, run in itertools.groupby(example["trained"]):
            end = begin + len(list(run))
            if is_trained:
                answers.append((example["ids"][:begin], example["ids"][begin:end]))
            begin = end
    return answers


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_is_trained_after_the_servers_prompt(
    name: str, published_templates: dict[str, str], weights: Path, bf16_export: Path, tmp_path: Path
) -> None:
    model = tmp_path / "model"
    tokenizer = model_with(published_templates[name], weights, bf16_export, model)
    chats = [random_chat(TEMPLATES[name], random.Random(seed)) for seed in range(CHATS)]
    turns = [
        (chat | {"messages": chat["messages"][:index]}, message)
        for chat in chats
        for index, message in enumerate(chat["messages"])
        if message["role"] == "assistant"
    ]
    answers = trained_answers(model, write_jsonl(tmp_path / "chats.jsonl", chats))
    with serving(model, "--max-model-len", 64) as server:
        for (request, message), (prompt, answer) in zip(turns, answers, strict=True):
            assert prompt == server.call("/tokenize", request)[1]["tokens"]
            written = tokenizer.decode(answer)
            for field in ("reasoning", "reasoning_content", "thinking", "content"):
                assert written.count((message.get(field) or "").strip()) == 1 or not message.get(field)
            assert ("find_berth" in written) == ("tool_calls" in message)
            assert not re.search(r"[QRS]\d", written)
            assert tokenizer.added_tokens_decoder[answer[-1]].special


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content", "thinking", "content"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nHm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3_thinking_2507", "Hm.\n</think>\n\nYes.<|im_end|>"),
        ("qwen3_5_nothink", "Hm.\n</think>\n\nYes.<|im_end|>"),
        ("deepseek_r1_distill", "Hm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill_v2", "<think>\nHm.\n</think>\n\nYes.<｜end▁of▁sentence｜>"),
    ],
)
def test_reasoning_is_trained_as_the_model_would_write_it(
    name: str,
    expected: str,
    field: str,
    published_templates: dict[str, str],
    weights: Path,
    bf16_export: Path,
    tmp_path: Path,
) -> None:
    tokenizer = model_with(published_templates[name], weights, bf16_export, tmp_path / "model")
    said = (
        {"content": "<think>\nHm.\n</think>\n\nYes."}
        if field == "content"
        else {"content": "Yes.", field: "Hm."}
    )
    exchange = [{"role": "user", "content": "Is it?"}, {"role": "assistant", **said}]
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": exchange * 2}])
    answers = trained_answers(tmp_path / "model", data, "--chat-template-kwargs", '{"enable_thinking": true}')
    assert [tokenizer.decode(answer) for _, answer in answers] == [expected] * 2
