"""Each objective's loss and gradients beside TRL's, on the same replies.

With no momentum and an epsilon of one, Adam moves a weight by lr * g / (|g| + 1). So the weights' changes are
their gradients, and a second step sees a model that has moved well away from its reference.
"""

from statistics import fmean

import pytest
import torch
from datasets import Dataset
from peft import PeftModel
from transformers import AutoTokenizer
from trl import DistillationConfig, DistillationTrainer, DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from harness import metrics, tonic, write_jsonl
from oracle import load, logits, relative_error
from test_families import VARIANTS
from tiny_policy import (
    MAX_TOKENS,
    PROMPTS,
    RECORDS,
    REWARD_PROGRAM,
    logged_replies,
    python_command,
    reward_of,
    save_policy,
)

STEPS = 2
GROUP = 4
LR = 0.05
TOLERANCE = 1e-3


def train(model, data, run, *flags, steps=STEPS, lr=LR):
    plain_descent = ("--beta1", 0, "--beta2", 0, "--adam-eps", 1, "--clip", 0, "--schedule", "constant")
    tonic(
        "train", "--model", model, "--data", data, "--output-dir", run, "--dtype", "f32", "--steps", steps,
        "--lr", lr, "--warmup-steps", 0, "--sample-tokens", 0, "--micro-batch", 1, *plain_descent, *flags,
    )  # fmt: skip
    return run


def trl_options(folder, batch, steps=STEPS):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "per_device_train_batch_size": batch,
        "max_steps": steps,
        "learning_rate": LR,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch",
        "adam_beta1": 0.0,
        "adam_beta2": 0.0,
        "adam_epsilon": 1.0,
        "max_grad_norm": 0.0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def replay(trainer, log, wrap):
    """Has TRL take Tonic's replies in place of its own."""
    waiting = logged_replies(log)

    def next_reply(prompt_ids):
        prompt = trainer.processing_class.decode(prompt_ids)
        reply = next(reply for reply in waiting if reply["prompt"] == prompt)
        waiting.remove(reply)
        return reply["completion_ids"]

    trainer._generate_single_turn = lambda prompts, *_: wrap([next_reply(ids) for ids in prompts])


def weights_of(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if ".ref." not in name}


def assert_same_training(trainer, run, load_ours=load, iterations=1):
    """Returns TRL's log, with the updates of each of Tonic's steps averaged."""
    before = weights_of(trainer.model)
    trainer.train()
    theirs, ours = weights_of(trainer.model), weights_of(load_ours(run / "latest"))
    moved = [name for name in before if not torch.equal(theirs[name], before[name])]
    assert moved
    for name in before:
        if name in moved:
            assert relative_error(ours[name] - before[name], theirs[name] - before[name]) < TOLERANCE, name
        else:
            assert torch.equal(ours[name], before[name]), name

    updates = [line for line in trainer.state.log_history if "loss" in line]
    steps = [updates[first : first + iterations] for first in range(0, len(updates), iterations)]
    log = [{key: fmean(update[key] for update in step if key in update) for key in step[0]} for step in steps]
    for our_step, their_step in zip(metrics(run), log, strict=True):
        assert our_step["loss"] == pytest.approx(their_step["loss"], rel=TOLERANCE, abs=1e-6)
    return log


GRPO_VARIANTS = {
    "default": {},
    "grpo_with_kl": {"loss_type": "grpo", "beta": 0.5, "temperature": 0.7, "num_iterations": 2},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "num_iterations": 2, "epsilon": 0.05},
    "dapo": {"mask_truncated_completions": True, "epsilon": 0.1, "epsilon_high": 0.28, "num_iterations": 2},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.2, "scale_rewards": "batch", "num_iterations": 2},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 3},
}


@pytest.mark.parametrize("variant", GRPO_VARIANTS)
def test_grpo(policy, prompts, tmp_path, variant):
    settings, log, batch = GRPO_VARIANTS[variant], tmp_path / "replies", GROUP * len(PROMPTS)
    flags = [
        word for key, value in settings.items() for word in ("--" + key.replace("_", "-"), str(value).lower())
    ]
    run = train(
        policy, prompts, tmp_path / "run", "--objective", "grpo", "--group-size", GROUP, *flags,
        "--batch-size", batch, "--max-tokens", MAX_TOKENS,
        "--reward-command", python_command(REWARD_PROGRAM, log),
    )  # fmt: skip

    def reward(completion_ids, number, **_):
        return list(map(reward_of, completion_ids, number))

    iterations = settings.get("num_iterations", 1)
    options = trl_options(tmp_path, batch, STEPS * iterations) | settings
    config = GRPOConfig(num_generations=GROUP, max_completion_length=MAX_TOKENS, **options)
    trainer = GRPOTrainer(load(policy), reward, config, Dataset.from_list(RECORDS))
    replay(trainer, log, lambda replies: (replies, None, None))
    theirs = assert_same_training(trainer, run, iterations=iterations)

    for ours, step in zip(metrics(run), theirs, strict=True):
        assert ours["logprob_mismatch"] == 0
        assert 0 < ours["truncated"] < 1
        assert ours.get("clipped", 1) > 0
        assert ours.get("kl", 0) == pytest.approx(step.get("kl", 0), rel=TOLERANCE)
        assert ours["reward"] == pytest.approx(step["reward"])
        assert ours["reply_tokens"] == pytest.approx(step["completions/mean_length"])


def said(role, text):
    return [{"role": role, "content": text}]


ANSWERS = [(" is a number", " is not"), (" make four", " make five, or so"), (" 3", " 33"), ("yes", "no")]
PAIRS = {
    "text": lambda prompt, better, worse: {"prompt": prompt, "chosen": better, "rejected": worse},
    "whole_texts": lambda prompt, better, worse: {"chosen": prompt + better, "rejected": prompt + worse},
    "chat": lambda prompt, better, worse: {
        "prompt": said("user", prompt),
        "chosen": said("assistant", better),
        "rejected": said("assistant", worse),
    },
    "whole_chats": lambda prompt, better, worse: {
        "chosen": said("user", prompt) + said("assistant", better),
        "rejected": said("user", prompt) + said("assistant", worse),
    },
}


def dpo_trainer(model, policy, records, folder):
    config = DPOConfig(**trl_options(folder, len(records)))
    tokenizer = AutoTokenizer.from_pretrained(policy)
    return DPOTrainer(
        model, args=config, train_dataset=Dataset.from_list(records), processing_class=tokenizer
    )


def pairs_in(form):
    return [PAIRS[form](prompt, *answers) for prompt, answers in zip(PROMPTS, ANSWERS, strict=True)]


@pytest.mark.parametrize("form", PAIRS)
def test_dpo(policy, tmp_path, form):
    data = write_jsonl(tmp_path / "pairs.jsonl", pairs_in(form))
    run = train(policy, data, tmp_path / "run", "--objective", "dpo", "--batch-size", len(PROMPTS))
    theirs = assert_same_training(dpo_trainer(load(policy), policy, pairs_in(form), tmp_path), run)
    assert metrics(run)[0]["margin"] == 0
    assert metrics(run)[1]["margin"] == pytest.approx(theirs[1]["rewards/margins"], rel=TOLERANCE)
    assert metrics(run)[1]["accuracy"] == theirs[1]["rewards/accuracies"]


def test_an_adapter_that_is_trained_further_is_its_own_reference(policy, tmp_path):
    def with_adapter(folder):
        return PeftModel.from_pretrained(load(policy), folder, is_trainable=True)

    data = write_jsonl(tmp_path / "pairs.jsonl", pairs_in("text"))
    flags = ("--objective", "dpo", "--batch-size", len(PROMPTS), "--lora", 4)
    first = train(policy, data, tmp_path / "first", *flags)
    run = train(first, data, tmp_path / "run", *flags)
    trainer = dpo_trainer(with_adapter(first / "latest"), policy, pairs_in("text"), tmp_path)
    assert_same_training(trainer, run, with_adapter)


@pytest.mark.parametrize(("beta", "temperature"), [(1, 1), (0, 1), (0.3, 2)])
def test_distillation_on_replies(policy, teacher, prompts, tmp_path, beta, temperature):
    log = tmp_path / "replies"
    run = train(
        policy, prompts, tmp_path / "run", "--objective", "distill", "--teacher", teacher, "--beta", beta,
        "--temperature", temperature, "--batch-size", len(PROMPTS), "--max-tokens", MAX_TOKENS,
        "--reward-command", python_command(REWARD_PROGRAM, log),
    )  # fmt: skip
    options = trl_options(tmp_path, len(PROMPTS))
    config = DistillationConfig(
        beta=beta, temperature=temperature, max_completion_length=MAX_TOKENS, **options
    )
    trainer = DistillationTrainer(load(policy), load(teacher), config, Dataset.from_list(RECORDS))
    replay(trainer, log, lambda replies: replies)
    assert_same_training(trainer, run)
    assert [step["logprob_mismatch"] for step in metrics(run)] == [0] * STEPS


def test_distillation_on_documents(tmp_path):
    """TRL has no such trainer, so this is PyTorch's KL divergence. Both models cap their logits."""
    family = "gemma4_unified_text"
    policy, teacher = (
        save_policy(tmp_path / name, family, **VARIANTS[family] | {"final_logit_softcapping": cap})
        for name, cap in [("policy", 1.0), ("teacher", 5.0)]
    )
    documents = torch.randint(256, (3, 17), generator=torch.Generator().manual_seed(0)).tolist()
    data = write_jsonl(tmp_path / "ids.jsonl", ({"input_ids": ids} for ids in documents))
    flags = ("--objective", "distill", "--teacher", teacher, "--beta", 0, "--batch-size", 3, "--seq-len", 16)
    lr = 10  # At less, a gain's change would be lost in the rounding of the gain itself.
    run = train(policy, data, tmp_path / "run", *flags, steps=1, lr=lr)

    student = load(policy)
    ours, theirs = (logits(model, documents).log_softmax(-1) for model in (student, load(teacher)))
    loss = torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")
    loss.backward()
    assert metrics(run)[0]["loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    trained = weights_of(load(run / "latest"))
    for name, weight in student.named_parameters():
        assert (
            relative_error(weight - trained[name], lr * weight.grad / (weight.grad.abs() + 1)) < TOLERANCE
        ), name
