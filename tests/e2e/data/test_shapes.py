"""Each shape of record, in each format that `datasets` writes, is trained on the tokens that TRL prepares."""

import json
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import pytest
import torch
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

import oracle
from data_files import documents, write_records
from harness import tonic, write_jsonl

PAIRS = [("Name a river, please.", 'The "Nile",\nsí 😀'), ("It's; what?", "42")]


def exchange(question: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def sharegpt(question: str, answer: str) -> list[dict[str, str]]:
    return [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]


def as_completion(question: str, answer: str) -> dict[str, Any]:
    return {"prompt": exchange(question, answer)[:1], "completion": exchange(question, answer)[1:]}


# Ours, and what TRL is given for it. TRL knows neither Alpaca nor ShareGPT's roles, and trains the prompts of
# `messages` too unless the template marks the answers, so it gets those as a prompt and a completion.
SHAPES = {
    "text": (lambda q, a: {"text": q + a}, None),
    "strings": (lambda q, a: {"prompt": q + "\n", "completion": a}, None),
    "completion": (as_completion, None),
    "messages": (lambda q, a: {"messages": exchange(q, a)}, as_completion),
    "sharegpt": (lambda q, a: {"conversations": sharegpt(q, a)}, as_completion),
    "alpaca": (lambda q, a: {"instruction": q, "input": "", "output": a}, as_completion),
    "question": (lambda q, a: {"question": q, "answer": a}, as_completion),
    "masks": (lambda q, a: {"input_ids": [5, 6, 7, len(q)], "completion_mask": [0, 0, 1, 1]}, None),
    "labels": (lambda q, a: {"input_ids": [5, 6, 7, len(q)], "labels": [-100, 6, -100, len(q)]}, None),
    "rendered": (lambda q, a: {"text": f"<|im_start|>user\n{q}<|im_end|>\n{a}<|im_end|>\n"}, None),
}


def trls_examples(model: Path, records: list[dict[str, Any]], folder: Path) -> list[dict[str, list[int]]]:
    settings = SFTConfig(
        str(folder), use_cpu=True, bf16=False, report_to=[], completion_only_loss="text" not in records[0]
    )
    trainer = SFTTrainer(str(model), settings, train_dataset=datasets.Dataset.from_list(records))
    return [
        {"ids": row["input_ids"], "trained": [0, *(int(label != -100) for label in row["labels"][1:])]}
        for row in trainer.train_dataset
    ]


def files_of(records: list[dict[str, Any]], folder: Path) -> list[Path]:
    table = datasets.Dataset.from_list(records)
    table.to_json(folder / "lines.jsonl")
    table.to_json(folder / "array.json", lines=False, indent=2)
    table.to_parquet(folder / "table.parquet")
    table.to_csv(folder / "commas.csv")
    table.to_csv(folder / "tabs.tsv", sep="\t", index=True)
    quoted = [{k: v if isinstance(v, str) else json.dumps(v) for k, v in row.items()} for row in records]
    write_jsonl(folder / "quoted.jsonl", quoted)
    return sorted(file for file in folder.iterdir() if file.is_file())


@pytest.mark.parametrize("shape", SHAPES)
def test_the_trained_tokens_are_trls(shape: str, bf16_export: Path, tmp_path: Path) -> None:
    ours, theirs = SHAPES[shape]
    expected = trls_examples(bf16_export, [(theirs or ours)(*pair) for pair in PAIRS], tmp_path / "trl")
    if theirs or shape == "completion":
        # TRL also trains the new line that the template writes after the turn, where the model has stopped.
        for example in expected:
            assert AutoTokenizer.from_pretrained(bf16_export).decode(example["ids"][-2:]) == "<|im_end|>\n"
            example["trained"][-1] = 0
    for file in files_of([ours(*pair) for pair in PAIRS], tmp_path):
        assert documents(bf16_export, file) == expected, file.name


def test_labels_and_padding_give_transformers_loss(bf16_export: Path, tmp_path: Path) -> None:
    ids = list(range(300, 312))
    records = [
        {"input_ids": ids, "attention_mask": [1] * 12, "labels": [-100] * 8 + ids[8:]},
        {"input_ids": ids[:7] + [0] * 5, "attention_mask": [1] * 7 + [0] * 5, "labels": ids[:7] + [-100] * 5},
    ]
    batch = {key: torch.tensor([record[key] for record in records]) for key in records[0]}
    data = write_jsonl(tmp_path / "ids.jsonl", records)
    ours = json.loads(tonic("eval", bf16_export, "--data", data, "--dtype", "f32", "--json"))
    assert ours["tokens"] == 4 + 6
    assert ours["loss"] == pytest.approx(oracle.load(bf16_export)(**batch).loss.item(), rel=1e-5)


@pytest.mark.parametrize("extension", ["jsonl", "parquet"])
def test_calls_that_have_been_through_arrow_give_the_clean_tokens(
    extension: str, published_templates: dict[str, str], bf16_export: Path, tmp_path: Path
) -> None:
    def chat(argument: str) -> dict[str, Any]:
        tool = {
            "name": "book",
            "parameters": {"properties": {argument: {"type": "string"}}, "type": "object"},
        }
        call = {"function": {"arguments": {argument: "7"}, "name": "book"}, "type": "function"}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        return {
            "messages": [exchange("Book it.", "")[0], calling],
            "tools": [{"function": tool, "type": "function"}],
        }

    records = [chat("berth"), chat("table")]
    table = pyarrow.Table.from_pylist(records)
    assert table.to_pylist()[1]["messages"][1]["tool_calls"][0]["function"]["arguments"]["berth"] is None
    (template := tmp_path / "template.jinja").write_text(published_templates["qwen2_5"])
    padded = write_records(tmp_path / f"padded.{extension}", table.to_pylist())
    clean = write_jsonl(tmp_path / "clean.jsonl", records)
    flags = ("--chat-template", template)
    assert documents(bf16_export, padded, *flags) == documents(bf16_export, clean, *flags)
