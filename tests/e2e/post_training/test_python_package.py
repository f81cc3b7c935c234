"""The package tonic_lm, as the build folder has it. TONIC_FULL=1 also builds and installs its wheel."""

import importlib
import math
import os
import random
import runpy
import signal
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from transformers import AutoTokenizer

from harness import DEVICE, ROOT, TONIC, contents, metrics, skip_unless_ci, tonic
from oracle import load, logprobs, relative_error
from tiny_policy import MAX_TOKENS, RECORDS, REWARD_PROGRAM, STOPS, python_command, reward_of

CHAT = [{"role": "user", "content": "Hello"}]
GRPO = {
    "objective": "grpo",
    "group_size": 4,
    "batch_size": 8,
    "max_tokens": MAX_TOKENS,
    "lr": 1e-3,
    "steps": 3,
}


@pytest.fixture(scope="module")
def lm():
    folder = TONIC.parents[1] / "python"
    if not (folder / "tonic_lm/lib/libtonic_lm.so").exists():
        skip_unless_ci("needs the build's python_package target")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("tonic_lm")


def test_a_model_encodes_samples_and_scores(lm, policy):
    tokenizer = AutoTokenizer.from_pretrained(policy)
    with lm.Model(policy, device=DEVICE, dtype="f32") as model:
        assert model.decode(model.encode("é <|end|>"), skip_special_tokens=True) == "é <|end|>"
        prompts = ["Hello", CHAT, torch.tensor([1, 2, 3])]
        replies = model.generate(prompts, n=2, max_tokens=MAX_TOKENS, seed=1)
        assert replies == model.generate(prompts, n=2, max_tokens=MAX_TOKENS, seed=1)
        scores = model.score([reply.sequence for reply in replies])

    chat_ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert [reply.prompt_ids for reply in replies[::2]] == [tokenizer.encode("Hello"), chat_ids, [1, 2, 3]]
    assert replies[0].ids != replies[1].ids
    for reply, scored in zip(replies, scores, strict=True):
        assert reply.truncated == (reply.ids[-1] not in STOPS)
        assert scored[-len(reply.ids) :] == reply.logprobs
    expected = logprobs(load(policy), [reply.sequence for reply in replies])
    assert relative_error(torch.tensor(sum(scores, [])), expected) < 1e-5
    with pytest.raises(lm.TonicError, match="closed"):
        model.encode("a")


def test_weighted_gradients_are_pytorchs(lm, policy, tmp_path):
    generator = torch.Generator().manual_seed(0)
    sequences = [torch.randint(256, (length,), generator=generator).tolist() for length in (30, 2, 17, 32)]
    weights = [torch.randn(len(ids) - 1, generator=generator) / 50 for ids in sequences]
    descent = {"beta1": 0, "beta2": 0, "adam_eps": 1, "clip": 0}
    with lm.Trainer(policy, device=DEVICE, dtype="f32", seq_len=32, micro_batch=1, **descent) as trainer:
        assert trainer.accumulate(sequences[:1], weights[:1]) == trainer.score(sequences[:1])
        trainer.accumulate(sequences[1:], weights[1:])
        norm = trainer.step(lr=0.1)
        trainer.save(tmp_path / "saved")

    model, trained = load(policy), dict(load(tmp_path / "saved").named_parameters())
    (-logprobs(model, sequences) @ torch.cat(weights)).backward()
    assert norm == pytest.approx(math.hypot(*(weight.grad.norm() for weight in model.parameters())), rel=1e-4)
    for name, weight in model.named_parameters():
        assert relative_error(weight - trained[name], 0.1 * weight.grad / (weight.grad.abs() + 1)) < 1e-3, (
            name
        )


@pytest.mark.parametrize("lora", [None, 4])
def test_a_saved_trainer_goes_on_with_the_same_bits(lm, policy, tmp_path, lora):
    def take_step(trainer, seed, folder):
        replies = trainer.generate(["one", CHAT], n=2, max_tokens=MAX_TOKENS, seed=seed)
        trained = trainer.accumulate(
            [reply.sequence for reply in replies], [reply.weights(0.1) for reply in replies]
        )
        assert all(
            scored[-len(reply.ids) :] == reply.logprobs
            for reply, scored in zip(replies, trained, strict=True)
        )
        assert trainer.step() > 0
        trainer.save(tmp_path / folder)

    options = {"device": DEVICE, "lora": lora, "lr": 1e-3, "seq_len": 64}
    with lm.Trainer(policy, **options) as trainer:
        take_step(trainer, 1, "first")
        take_step(trainer, 2, "second")
    with lm.Trainer(policy, checkpoint=tmp_path / "first", **options) as trainer:
        take_step(trainer, 2, "resumed")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "second") != contents(tmp_path / "first")
    tonic("generate", tmp_path / "resumed", "--prompt", "one", "--max-tokens", 1)


def test_bad_calls_are_refused_and_change_nothing(lm, policy, tmp_path):
    with lm.Trainer(policy, device=DEVICE, seq_len=8) as trainer:
        refused = {
            "holds token 999": lambda: trainer.accumulate([[1, 2], [1, 999]], [[1], [1]]),
            "1 tokens after its first, but 2 weights": lambda: trainer.accumulate(
                [[1, 2]] * 2, [[1], [1, 1]]
            ),
            "weights for 0": lambda: trainer.accumulate([[1, 2]], []),
            "a weight of inf": lambda: trainer.accumulate([[1, 2]], [[1e300]]),
            "has 9 tokens": lambda: trainer.score([[1] * 9]),
            "the prompt is empty": lambda: trainer.generate([[]]),
            "no room for a reply": lambda: trainer.generate([[1] * 8]),
            "'top_p'": lambda: trainer.generate(["a"], top_p=2),
            "'lr'": lambda: trainer.step(lr=-1),
            "nothing to save": lambda: trainer.save(tmp_path / "saved"),
            "'dtype'": lambda: lm.Model(policy, dtype="f8"),
            "tpu": lambda: lm.Model(policy, device="tpu"),
            "no setting named rate": lambda: lm.train(policy, data="data", output_dir=tmp_path, rate=1),
        }
        for cause, call in refused.items():
            with pytest.raises(lm.TonicError, match=cause):
                call()
        assert trainer.step() == 0
        assert len(trainer.generate([[1] * 6], stop_ids=[])[0].ids) == 2


def test_a_reward_function_trains_as_a_command_does(lm, policy, tmp_path):
    def reward(prompts, completions, completion_ids, number):
        assert len(prompts) == len(completions) == 8
        return list(map(reward_of, completion_ids, number))

    data = tmp_path / "prompts.parquet"
    pq.write_table(pa.Table.from_pylist(RECORDS), data)
    rewards = {"rewards": [reward, "length"], "reward_weights": [2, 0.5]}
    outcome = lm.train(policy, data=data, output_dir=tmp_path / "ours", device=DEVICE, **rewards, **GRPO)
    tonic(
        "train", "--model", policy, "--data", data, "--output-dir", tmp_path / "run", "--reward", "length",
        "--reward-command", python_command(REWARD_PROGRAM), "--reward-weights", "0.5,2",
        *(word for name, value in GRPO.items() for word in ("--" + name.replace("_", "-"), value)),
    )  # fmt: skip
    assert outcome.steps == 3
    saved = [folder / "model.safetensors" for folder in (outcome.checkpoint, tmp_path / "run/latest")]
    assert saved[0].read_bytes() == saved[1].read_bytes()


def test_a_run_saves_before_an_exception_or_an_interrupt_ends_it(lm, policy, prompts, tmp_path):
    troubles = [lambda: None, lambda: 1 / 0, lambda: signal.raise_signal(signal.SIGINT), lambda: None]

    def reward(completions, **_):
        troubles.pop(0)()
        return [len(text) or None for text in completions]

    def train():
        return lm.train(policy, data=prompts, output_dir=tmp_path, device=DEVICE, rewards=[reward], **GRPO)

    with pytest.raises(lm.TonicError, match="saved after step 1") as failure:
        train()
    assert isinstance(failure.value.__cause__, ZeroDivisionError)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
    with pytest.raises(KeyboardInterrupt):
        train()
    assert signal.signal(signal.SIGINT, earlier) is signal.default_int_handler
    assert os.readlink(tmp_path / "latest") == "step-000002"
    assert train().steps == len(metrics(tmp_path)) == 3


def test_other_threads_run_during_a_call(lm, policy, tmp_path):
    """The reward command waits for a Python thread, which a held GIL would keep from answering."""
    asked, answered = tmp_path / "asked", tmp_path / "answered"
    for fifo in (asked, answered):
        os.mkfifo(fifo)
    job = tmp_path / "job.yaml"
    job.write_text(
        f"reward_command: 'read _; echo >{asked}; cat {answered}; echo 0; while read _; do echo 1; done'"
    )
    data = tmp_path / "prompts.txt"
    data.write_text("one\ntwo\n")
    helper = threading.Thread(target=lambda: (asked.read_text(), answered.write_text("")), daemon=True)
    helper.start()
    assert (
        lm.train(policy, config=job, data=data, output_dir=tmp_path / "run", device=DEVICE, **GRPO).steps == 3
    )


def test_the_example_rewards_the_turns_that_led_to_an_answer(lm, policy):
    example = runpy.run_path(ROOT / "bindings/python/examples/calculator.py")
    group = [example["Episode"](list(CHAT), 12 * 34) for _ in range(2)]
    with lm.Trainer(policy, device=DEVICE, lora=4, lr=1e-3) as trainer:

        class Scripted:
            """A random model would never call the tool."""

            turns = [["12 * 34", "400"], ["It is 408"]]

            def generate(self, chats, **_):
                return [
                    lm.Reply(trainer.encode_chat(chat), trainer.encode(text), [], text, True)
                    for chat, text in zip(chats, self.turns.pop(0) if chats else [], strict=True)
                ]

        def likelihoods():
            turns = [turn for episode in group for turn in episode.turns]
            scores = trainer.score([turn.sequence for turn in turns])
            return [sum(scored[-len(turn.ids) :]) for turn, scored in zip(turns, scores, strict=True)]

        example["play"](Scripted(), group, random.Random(0))
        assert [episode.reward for episode in group] == [1, 0]
        assert "The calculator says 408." in trainer.decode(group[0].turns[1].prompt_ids)
        before = likelihoods()
        example["learn"](trainer, [group])
        assert [now > then for now, then in zip(likelihoods(), before, strict=True)] == [True, True, False]

        sampled = example["new_group"](random.Random(0))
        example["play"](trainer, sampled, random.Random(0))
        assert all(episode.turns for episode in sampled)


@pytest.mark.skipif(not os.environ.get("TONIC_FULL"), reason="builds everything again: set TONIC_FULL=1")
def test_the_wheel_needs_nothing_else(policy, tmp_path):
    def run(*words):
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, cwd=tmp_path).stdout

    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", ROOT / "bindings/python")
    assert run("env/bin/tonic", "--version") == tonic("--version")
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "prompts.parquet")
    arguments = f"{str(policy)!r}, data='prompts.parquet', output_dir='run', rewards=['length'], **{GRPO}"
    assert run("env/bin/python", "-c", f"import tonic_lm; print(tonic_lm.train({arguments}).steps)") == "3\n"
