"""The built-in rewards, and what a reward command reads and may get wrong."""

import json
import os
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from harness import attempt, contents, metrics, refusal, tonic, write_jsonl
from tiny_policy import MAX_TOKENS, RECORDS, REWARD_PROGRAM, STOPS, logged_replies, python_command, reward_of


def grpo(policy, data, run, *flags, steps=1):
    sizes = ("--group-size", 4, "--batch-size", 8, "--max-tokens", MAX_TOKENS, "--steps", steps)
    return (
        "train",
        "--model",
        policy,
        "--data",
        data,
        "--output-dir",
        run,
        "--objective",
        "grpo",
        *sizes,
        *flags,
    )


def test_a_command_reads_the_record_and_the_reply(policy, tmp_path):
    question = [{"role": "user", "content": '$(touch ran) "; `touch ran`\n\u2028<|end|>'}]
    records = [
        {"prompt": "plain", "number": 1, "extra": {"list": [1, None]}},
        {"prompt": question, "number": 2, "answer": "4"},
    ]
    data, log = write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "replies"
    flags = ("--reward", "length=3", "--reward-command", python_command(REWARD_PROGRAM, log))
    result = attempt(*grpo(policy, data, tmp_path / "run", *flags, "--reward-weights", "0.5,2"), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "ran").exists()

    tokenizer, rewards = AutoTokenizer.from_pretrained(policy), []
    for reply in logged_replies(log):
        ids, completion = reply.pop("completion_ids"), reply.pop("completion")
        assert reply in records
        text = tokenizer.decode(ids[:-1] if ids[-1] in STOPS else ids, skip_special_tokens=True)
        assert completion == (
            text if reply["prompt"] == "plain" else [{"role": "assistant", "content": text}]
        )
        rewards.append(-0.5 * abs(len(ids) - 3) / MAX_TOKENS + 2 * reward_of(ids, reply["number"]))
    assert len(rewards) == 8
    assert metrics(tmp_path / "run")[0]["reward"] == pytest.approx(sum(rewards) / 8)


def test_a_table_keeps_the_columns_that_only_a_reward_reads(policy, tmp_path):
    pq.write_table(pa.table({"q": ["a", "b"], "number": [1, 2]}), tmp_path / "data.parquet")
    flags = ("--columns", "question=q", "--reward-command", python_command(REWARD_PROGRAM, tmp_path / "log"))
    tonic(*grpo(policy, tmp_path / "data.parquet", tmp_path / "run", *flags))
    asked = {(reply["prompt"][0]["content"], reply["number"]) for reply in logged_replies(tmp_path / "log")}
    assert asked == {("a", 1), ("b", 2)}


def test_a_chat_is_prompted_as_the_server_would(policy, tmp_path):
    """Like ChatML, this template writes something after each turn's end."""
    template = tmp_path / "template.jinja"
    template.write_text((policy / "chat_template.jinja").read_text().replace("<|end|>", "<|end|>{{ '\\n' }}"))
    messages = [{"role": role, "content": role} for role in ("user", "assistant") * 2]
    data = write_jsonl(tmp_path / "data.jsonl", [{"messages": messages}])
    tonic(*grpo(policy, data, tmp_path / "run", "--reward", "exact", "--chat-template", template))
    expected = AutoTokenizer.from_pretrained(policy).apply_chat_template(
        messages[:-1], chat_template=template.read_text(), add_generation_prompt=True, tokenize=False
    )
    assert metrics(tmp_path / "run")[0]["samples"][0]["prompt"] == expected


def test_a_rewarded_pattern_becomes_common_and_the_report_shows_it(policy, tmp_path):
    records = [{"prompt": f"<b>{number}</b>"} for number in range(80)]
    data, run = write_jsonl(tmp_path / "data.jsonl", records), tmp_path / "run"
    flags = (
        "--objective",
        "grpo",
        "--reward",
        "pattern=^[a-z]",
        "--max-tokens",
        2,
        "--lr",
        3e-3,
        "--steps",
        20,
    )
    output = tonic("train", "--model", policy, "--data", data, "--output-dir", run, *flags)
    first, *_, last = metrics(run)
    assert first["reward"] < 0.3
    assert last["reward"] > 0.8
    assert f"Held-out reward 1.000, from {first['initial_held_out_reward']:.3f}" in output
    assert all(re.match("[a-z]", sample["text"]) and sample["reward"] == 1 for sample in last["samples"])
    report = (run / "report.html").read_text()
    for shown in ("Held-out reward", "Tokens in a reply", "<b>Reward 1</b>", "&#60;b&#62;"):
        assert shown in report


# It answers the first two steps, and then does as it is told.
FAILING = """
import os, sys, time
open(sys.argv[1], "w").write(str(os.getpid()))
for count, line in enumerate(sys.stdin):
    if count == 19:
        {}
    print(count % 3, flush=True)
"""
FAILURES = {
    "sys.exit(3)": "exited with status 3",
    "time.sleep(600)": "gave no answer for 1.5 s",
    "print('great\\x1b[0m')": r'answered "great\x1b[0m", which is not a finite number',
    "print('nan')": 'answered "nan"',
    "print(end='1' * 100_000)": "which is not a finite number",
    "print('1\\n' * 20, end='')": "wrote more lines than it has read",
}


def is_running(pid):
    status = Path(f"/proc/{pid}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.parametrize("failure", FAILURES)
def test_a_failed_command_stops_the_run_with_nothing_lost(policy, prompts, tmp_path, failure):
    def train(run, command):
        return attempt(*grpo(policy, prompts, run, "--reward-command", command, *timeout, steps=4))

    timeout = ("--reward-timeout", 1.5) if "sleep" in failure else ()
    run, pid = tmp_path / "run", tmp_path / "pid"
    result = train(run, python_command(FAILING.format(failure), pid))
    assert result.returncode == 1
    assert FAILURES[failure] in result.stderr
    assert result.stderr.endswith("(the run is saved after step 2)\n")
    assert os.readlink(run / "latest") == "step-000002"
    assert "Failed" in (run / "report.html").read_text()
    assert not is_running(pid.read_text())

    timeout = ()
    assert train(run, python_command(REWARD_PROGRAM)).returncode == 0
    assert [step["step"] for step in metrics(run)] == [1, 2, 3, 4]


def test_a_command_that_never_reads_cannot_block_the_run(policy, tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [record | {"notes": "x" * 100_000} for record in RECORDS])
    flags = ("--reward-command", "sleep 600", "--reward-timeout", 0.1)
    result = attempt(*grpo(policy, data, tmp_path / "run", *flags))
    assert result.stderr.splitlines()[-1].startswith("tonic: the reward command `sleep 600` gave no answer")


def test_another_reward_is_another_run(policy, prompts, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text(json.dumps({"type": "integer"}))
    tonic(*grpo(policy, prompts, tmp_path / "run", "--reward", f"json={schema}"))
    before = contents(tmp_path / "run")
    assert str(tmp_path) not in (tmp_path / "run/latest/training/run.json").read_text()
    schema.write_text(json.dumps({"type": "string"}))
    assert "rewards is" in refusal(*grpo(policy, prompts, tmp_path / "run", "--reward", f"json={schema}"))
    assert contents(tmp_path / "run") == before
