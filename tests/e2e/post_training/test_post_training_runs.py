"""Post-training as a run: exact sampling, resuming, ranks, and what is refused."""

import json
import shutil
import signal
import subprocess

import pytest
import torch
from safetensors.torch import load_file

from harness import LOCAL_MPI, command, contents, metrics, refusal, skip_unless_ci, tonic, write_jsonl
from oracle import relative_error
from test_families import VARIANTS
from tiny_policy import MAX_TOKENS, REWARD_PROGRAM, python_command, save_policy

STEPS = 4
SAMPLING = ("--max-tokens", MAX_TOKENS, "--batch-size", 8)
GRPO = ("--objective", "grpo", "--group-size", 4, *SAMPLING)
REWARD = ("--reward-command", python_command(REWARD_PROGRAM))


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """They serve as prompts and as preferences, and two are held out."""
    rows = ({"prompt": "ab" * n, "number": n, "chosen": " yes", "rejected": " no"} for n in range(1, 41))
    return write_jsonl(tmp_path_factory.mktemp("records") / "records.jsonl", rows)


@pytest.fixture
def objectives(teacher):
    return {
        "grpo": (*GRPO, *REWARD, "--beta", 0.1),
        "dpo": ("--objective", "dpo", "--batch-size", 5),
        "distill": ("--objective", "distill", "--teacher", teacher, *SAMPLING),
    }


def training(model, data, run, *flags):
    return (
        "train",
        "--model",
        model,
        "--data",
        data,
        "--output-dir",
        run,
        "--steps",
        STEPS,
        "--lr",
        1e-3,
        *flags,
    )


def results(run):
    """All that must not depend on the clock."""
    return [{key: step[key] for key in step.keys() - {"time", "tokens_s"}} for step in metrics(run)]


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", ()),
        ("llama", ("--lora", 4, "--temperature", 0.8, "--top-p", 0.9)),
        ("llama", ("--lora", 4, "--dtype", "int4", "--recompute", "full")),
        ("mixtral", ("--optimizer-state", "bf16")),
        ("qwen3_5_text", ("--lora", 4)),
    ],
)
def test_the_sampler_has_the_trainers_bits(records, tmp_path, family, flags):
    model = save_policy(tmp_path / "model", family, **VARIANTS.get(family, {}))
    tonic(*training(model, records, tmp_path / "run", *GRPO, *REWARD, "--beta", 0.1, *flags))
    steps = metrics(tmp_path / "run")
    assert [step["logprob_mismatch"] for step in steps] == [0] * STEPS
    assert steps[0]["kl"] == 0
    assert all(step["kl"] > 0 for step in steps[1:])


# The third reply of the third step to end is the last that it sees.
KILLER = """
import os, signal, sys
def lines():
    for count, line in enumerate(sys.__stdin__):
        if count == 2 + 2 * 8 + 2:
            os.kill(os.getppid(), signal.{})
        yield line
sys.stdin = lines()
"""


@pytest.mark.parametrize(("lora", "stop"), [((), signal.SIGKILL), (("--lora", 4), signal.SIGINT)])
def test_a_run_stopped_during_sampling_resumes_to_the_same_bits(policy, records, tmp_path, lora, stop):
    def arguments(run, program):
        flags = (
            "--beta",
            0.1,
            "--save-every",
            1,
            "--reward-command",
            "exec " + python_command(program),
            *lora,
        )
        return training(policy, records, tmp_path / run, *GRPO, *flags)

    stopped = subprocess.run(
        command(*arguments("run", KILLER.format(stop.name) + REWARD_PROGRAM)), timeout=600
    )
    assert stopped.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
    assert len(metrics(tmp_path / "run")) == (2 if stop == signal.SIGKILL else 3)
    for run in ("run", "unbroken"):
        tonic(*arguments(run, REWARD_PROGRAM))
    assert results(tmp_path / "run") == results(tmp_path / "unbroken")
    assert contents(tmp_path / "run/latest") == contents(tmp_path / "unbroken/latest")


@pytest.mark.parametrize("objective", ["dpo", "distill"])
def test_resuming_gives_the_same_bits_and_a_lower_held_out_loss(
    policy, records, objectives, tmp_path, objective
):
    run, unbroken = tmp_path / "run", tmp_path / "unbroken"
    flags = (*objectives[objective], "--save-every", 2)
    tonic(*training(policy, records, unbroken, *flags))
    shutil.copytree(unbroken, run, symlinks=True)
    shutil.rmtree(run / f"step-{STEPS:06}")
    tonic(*training(policy, records, run, *flags))
    assert results(run) == results(unbroken)
    assert contents(run / "latest") == contents(unbroken / "latest")
    assert metrics(run)[-1]["held_out_loss"] < metrics(run)[0]["initial_held_out_loss"]


@pytest.mark.parametrize(("objective", "zero"), [("grpo", 1), ("grpo", 3), ("dpo", 2), ("distill", 0)])
def test_two_ranks_train_as_one_does(policy, records, objectives, tmp_path, monkeypatch, objective, zero):
    if shutil.which("mpirun") is None:
        skip_unless_ci("needs Open MPI: install Debian's openmpi-bin")
    for name, value in LOCAL_MPI.items():
        monkeypatch.setenv(name, value)
    flags = (*objectives[objective], "--dtype", "f32", "--adam-eps", 1e-3, "--micro-batch", 1, "--threads", 1)
    tonic(*training(policy, records, tmp_path / "one", *flags))
    tonic(*training(policy, records, tmp_path / "two", *flags, "--devices", 2, "--zero", zero))

    for one, two in zip(metrics(tmp_path / "one"), metrics(tmp_path / "two"), strict=True):
        assert two.get("logprob_mismatch", 0) == 0
        for key in ("tokens", "reward", "loss", "grad_norm", "held_out_loss", "held_out_reward"):
            assert two.get(key, 0) == pytest.approx(one.get(key, 0), rel=1e-3), key
    start, one, two = (
        torch.cat([weight.flatten() for _, weight in sorted(load_file(folder / "model.safetensors").items())])
        for folder in (policy, tmp_path / "one/latest", tmp_path / "two/latest")
    )
    assert relative_error(two - start, one - start) < 1e-3


def test_the_usual_shapes_of_preferences_train_alike(policy, tmp_path):
    asked, better, worse = (
        [{"role": role, "content": text}]
        for role, text in [("user", "Q"), ("assistant", "A"), ("assistant", "B")]
    )
    shapes = {
        "lists": {"prompt": asked, "chosen": better, "rejected": worse},
        "repeated": {
            "prompt": "Q",
            "chosen": asked + better,
            "rejected": asked + worse,
            "messages": asked + better,
        },
        "question": {"question": "Q", "chosen": "A", "rejected": "B"},
        "sharegpt": {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": better[0],
            "rejected": worse[0],
        },
        "renamed": {"question": "Q", "good": "A", "bad": "B"},
    }
    for name, record in shapes.items():
        columns = ("--columns", "chosen=good,rejected=bad") if name == "renamed" else ()
        data = write_jsonl(tmp_path / f"{name}.jsonl", [record])
        tonic(*training(policy, data, tmp_path / name, "--objective", "dpo", *columns))
        assert results(tmp_path / name) == results(tmp_path / "lists"), name


def test_a_yaml_file_holds_the_whole_job(policy, records, tmp_path):
    job = {
        "model": str(policy),
        "data": str(records),
        "output_dir": str(tmp_path / "run"),
        "reward": ["length"],
    }
    settings = {"group_size": 2, "objective": "grpo", "max_tokens": 4, "steps": 1}
    (tmp_path / "job.yaml").write_text(json.dumps(job | {"training": settings}))
    tonic("train", "--config", tmp_path / "job.yaml")
    definition = json.loads((tmp_path / "run/run.json").read_text())["definition"]
    assert (
        settings | {"lr": 1e-6, "beta": 0, "batch_size": 64, "loss_type": "dapo"}
    ).items() <= definition.items()
    step = metrics(tmp_path / "run")[0]
    assert step["reward"] == pytest.approx(-step["reply_tokens"] / 4)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--objective", "ppo"), '"ppo" is not supported'),
        (("--objective", "grpo"), "needs --reward or --reward-command"),
        (("--reward", "exact"), "a reward needs replies"),
        (("--objective", "dpo", "--group-size", 4), "--group-size is for --objective grpo"),
        (("--objective", "dpo"), 'preferences need the fields "chosen" and "rejected"'),
        (("--objective", "distill"), "and --teacher go together"),
        ((*GRPO, "--reward", "best"), "--reward best: there is no such reward"),
        ((*GRPO, "--reward", "pattern=("), "--reward pattern=(: "),
        ((*GRPO, "--reward", "number"), "--columns answer=FIELD"),
        ((*GRPO, "--reward", "json", "--reward-weights", "1,2"), "2 weights for 1 rewards"),
        ((*GRPO, "--reward", "json", "--seq-len", 3), "has no prompt with room for an answer in 3 tokens"),
        (("--objective", "grpo", "--reward", "json", "--batch-size", 12), "a multiple of --group-size"),
    ],
)
def test_refusals(policy, prompts, tmp_path, flags, cause):
    assert cause in refusal(*training(policy, prompts, tmp_path / "run", *flags))
    assert not (tmp_path / "run").exists()


def test_a_teacher_must_share_the_tokenizer(policy, prompts, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "teacher")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    message = refusal(
        *training(policy, prompts, tmp_path / "run", "--objective", "distill", "--teacher", other)
    )
    assert f"they differ at token {ids['b']}" in message


def test_the_benchmark(policy):
    sizes = ("--batch", 4, "--group-size", 2, "--seq", 40, "--max-tokens", 8)
    result = json.loads(tonic("bench", "rl", policy, *sizes, "--json"))
    assert 0 < result["sampling_s"] < result["step_s"]
    assert result["logprob_mismatch"] == 0
