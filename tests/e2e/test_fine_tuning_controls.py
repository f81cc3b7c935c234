"""What a fine-tune takes from its data, flags and YAML file, and how it shows whether it has helped."""

import html
import json
import re
import resource
import subprocess
from pathlib import Path
from typing import Any

import pytest
import torch

import oracle
from data_files import documents
from harness import attempt, command, metrics, parse_lines, refusal, tonic, write_jsonl


def questions(count: int, first: int = 0) -> list[dict[str, Any]]:
    return [{"id": n, "question": f"What follows {n}?", "answer": n + 1} for n in range(first, first + count)]


def train(*flags: object) -> str:
    result = attempt("train", "--sample-tokens", 4, *flags)
    assert result.returncode == 0, result.stderr
    return result.stderr + result.stdout


def definition(run: Path) -> dict[str, Any]:
    return json.loads((run / "run.json").read_text())["definition"]


def long_chats(folder: Path, words: int) -> Path:
    turns = [{"role": role, "content": "so " * words} for role in ("user", "assistant")]
    return write_jsonl(folder / "long.jsonl", [{"messages": turns * 12}] * 20)


@pytest.fixture(scope="module")
def roomy_model(bf16_export: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    """With a context of 2,048 tokens."""
    folder = tmp_path_factory.mktemp("roomy")
    for file in bf16_export.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    oracle.edit_config(folder, max_position_embeddings=2048)
    return folder


@pytest.mark.parametrize(
    ("words", "flags", "lengths"),
    [(45, (), range(1025, 2048)), (100, (), [2048]), (45, ("--max-memory", 0.012), range(64, 1025))],
)
def test_the_length_follows_the_data_and_every_answer_is_trained(
    words: int, flags: tuple[object, ...], lengths: Any, roomy_model: Path, tmp_path: Path
) -> None:
    data, run = long_chats(tmp_path, words), tmp_path / "run"
    log = train("--model", roomy_model, "--data", data, "--output-dir", run, "--steps", 1, *flags)
    seq_len = definition(run)["seq_len"]
    assert seq_len in lengths
    assert ("20 chats split at turns" in log) == (seq_len not in range(1025, 2048))
    assert not re.search("cut short|left out", log)

    def trained_tokens(*more: object) -> int:
        return sum(sum(example["trained"]) for example in documents(roomy_model, data, *more))

    assert trained_tokens("--seq-len", seq_len) == trained_tokens() == trained_tokens("--seq-len", 100_000)


def test_a_small_run_says_what_it_read_and_whether_it_helped(bf16_export: Path, tmp_path: Path) -> None:
    (folder := tmp_path / "data").mkdir()
    write_jsonl(folder / "<quiz>.jsonl", questions(60))
    (folder / "logo.png").write_bytes(b"\x89PNG\0")
    run = tmp_path / "run"
    log = train("--model", bf16_export, "--data", folder, "--output-dir", run, "--lr", 3e-3)
    report = html.unescape((run / "report.html").read_text())
    for text in (log, report, tonic("data", bf16_export, "--data", folder)):
        assert re.search(
            r'read as question/answer from "answer", "question"; \d\d% of the tokens trained', text
        )
        assert 'fields left out: "id"; 1 file left out as not text: "logo.png"' in text

    first, last = metrics(run)[0], metrics(run)[-1]
    assert last["held_out_loss"] < first["initial_held_out_loss"] - 1
    assert first["initial_samples"][0]["prompt"] == last["samples"][0]["prompt"]
    assert f"from {first['initial_held_out_loss']:.3f} before the first step" in log
    for shown in (
        str(bf16_export),
        f"{first['initial_held_out_loss']:.3f}",
        first["initial_samples"][0]["text"],
    ):
        assert shown in report


def test_epochs_and_eval_data(bf16_export: Path, tmp_path: Path) -> None:
    data, run = write_jsonl(tmp_path / "a.jsonl", questions(60)), tmp_path / "run"
    unseen = write_jsonl(tmp_path / "b.jsonl", questions(9, first=60))
    job = (
        "--model",
        bf16_export,
        "--data",
        data,
        "--eval-data",
        unseen,
        "--output-dir",
        run,
        "--seq-len",
        64,
        "--batch-size",
        1,
    )
    epoch = sum(len(example["ids"]) - 2 for example in documents(bf16_export, data))
    for epochs in (1, 3):
        train(*job, "--epochs", epochs)
        assert metrics(run)[-1]["tokens"] == epochs * epoch
    scores = json.loads(tonic("eval", run, "--data", unseen, "--against", bf16_export, "--json"))
    assert metrics(run)[-1]["held_out_loss"] == pytest.approx(scores["loss"])
    assert metrics(run)[0]["initial_held_out_loss"] == pytest.approx(scores["against"]["loss"])


def test_a_fine_tune_as_a_yaml_file(bf16_export: Path, tmp_path: Path) -> None:
    data = tmp_path / "quiz.csv"
    data.write_text("Frage;Antwort\n" + "".join(f"Was folgt auf {n}?;{n + 1}\n" for n in range(30)))
    template = tmp_path / "plain.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.role }}:\n{{ m.content }}<|im_end|>{% endfor %}"
        "{{ 'assistant:\n' if add_generation_prompt }}"
    )
    config = tmp_path / "job.yaml"
    config.write_text(
        f"model: {bf16_export}\ndata: {data}\ncolumns: {{question: Frage, answer: Antwort}}\n"
        f"chat_template: {template}\noutput_dir: {tmp_path / 'by-file'}\n"
        "training:\n  lora: 4\n  lora_target_modules: [q_proj, v_proj]\n  epochs: 2\n  schedule: linear\n"
    )
    train("--config", config)
    train(
        *(
            "--model",
            bf16_export,
            "--data",
            data,
            "--columns",
            "question=Frage,answer=Antwort",
            "--chat-template",
            template,
        ),
        *("--lora", 4, "--lora-target-modules", "q_proj,v_proj", "--epochs", 2, "--schedule", "linear"),
        *("--output-dir", tmp_path / "by-flags"),
    )
    for name in ("adapter_model.safetensors", "chat_template.jinja"):
        assert (tmp_path / "by-file/latest" / name).read_bytes() == (
            tmp_path / "by-flags/latest" / name
        ).read_bytes()
    assert (tmp_path / "by-file/latest/chat_template.jinja").read_text() == template.read_text()

    train("--config", config, "--steps", 3, "--output-dir", tmp_path / "flags-win")
    assert definition(tmp_path / "flags-win")["steps"] == 3
    config.write_text("preset: tiny\n")
    assert "job.yaml:1: preset" in refusal(
        "train", "--config", config, "--model", bf16_export, "--data", data, "--output-dir", tmp_path / "no"
    )


def test_two_models_are_compared_as_transformers_would(tmp_path: Path) -> None:
    reference = oracle.random_model()
    reference.save_pretrained(tmp_path / "reference")
    model = oracle.load(tmp_path / "reference")
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * torch.randn_like(weight)
        model.save_pretrained(tmp_path / "model")
        texts = oracle.random_documents([200, 2, 131])
        ours, theirs = (oracle.logits(one, texts).log_softmax(-1) for one in (model, reference))
    flags = ("--data", oracle.write_ids(tmp_path / "ids.jsonl", texts), "--dtype", "f32", "--json")
    result = json.loads(tonic("eval", tmp_path / "model", "--against", tmp_path / "reference", *flags))
    assert result["kl"] == pytest.approx((theirs.exp() * (theirs - ours)).sum(-1).mean().item(), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx(
        (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item()
    )
    for name, scores in (("model", result), ("reference", result["against"])):
        assert scores["loss"] == pytest.approx(
            json.loads(tonic("eval", tmp_path / name, *flags))["loss"], rel=1e-12
        )


@pytest.mark.parametrize("mode", [(), ("--chat",)])
def test_a_file_of_prompts_gets_the_replies_that_each_gets_alone(
    mode: tuple[str, ...], bf16_export: Path, tmp_path: Path
) -> None:
    prompts = [f"The meaning of {word} is" + " not" * n for n, word in enumerate(["life", "a cat", "é"] * 30)]
    (lines := tmp_path / "prompts.txt").write_text("\r\n".join(prompts))
    flags = (*mode, "--max-tokens", 8, "--seed", 1)
    replies = parse_lines(tonic("generate", bf16_export, "--prompts", lines, *flags))
    assert [reply["prompt"] for reply in replies] == prompts
    for reply in replies[::29]:
        assert reply["completion"] + "\n" == tonic(
            "generate", bf16_export, "--prompt", reply["prompt"], *flags
        )

    key = "question" if mode else "prompt"
    records = write_jsonl(
        tmp_path / "prompts.jsonl", ({key: text, "completion": "unused"} for text in prompts)
    )
    again = parse_lines(tonic("generate", bf16_export, "--prompts", records, *flags))
    assert [reply["completion"] for reply in again] == [reply["completion"] for reply in replies]


def test_a_prompt_that_is_too_long_is_named_before_any_is_answered(bf16_export: Path, tmp_path: Path) -> None:
    (lines := tmp_path / "prompts.txt").write_text("Short\n" + "Long " * 600)
    assert "prompts.txt, line 2" in refusal("generate", bf16_export, "--prompts", lines)


def test_an_unquoted_glob_is_the_quoted_one(bf16_export: Path, tmp_path: Path) -> None:
    for number in range(1000):
        (tmp_path / f"{number}.txt").write_text(f"Note {number} of many.")

    def rows(*words: object) -> str:
        return subprocess.run(
            command("data", *words, "--rows", 9, "--seq-len", 64, "--json"),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20)),
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    expanded = list(tmp_path.iterdir())
    assert rows(bf16_export, "--data", *expanded) == rows("--data", tmp_path / "*.txt", bf16_export)
