"""`train --objective draft`."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoTokenizer

from drafters import BlockDrafter
from harness import export, metrics, refusal, tonic, write_jsonl
from serving import serving

BLOCK, REPLY = 4, 14
PROMPTS = ["one and two", "far past the window. " * 14]


def train(model, data, folder, *flags):
    return ["train", "--model", model, "--objective", "draft", "--data", data, "--output-dir", folder, *flags]


def load_drafter(folder, target):
    fields = json.loads((folder / "config.json").read_text())
    assert fields["architectures"] == ["Qwen3DSparkModel"]
    weights = {name: value.float() for name, value in load_file(folder / "model.safetensors").items()}
    for name, own in {"embed_tokens": target.model.embed_tokens, "lm_head": target.lm_head}.items():
        assert torch.equal(weights.pop(f"{name}.weight"), own.weight.bfloat16().float())
    return BlockDrafter(
        target,
        {name: value.requires_grad_() for name, value in weights.items()},
        [layer + 1 for layer in fields["target_layer_ids"]],
        head_dim=fields["head_dim"],
        theta=fields["rope_theta"],
        block=fields["block_size"],
        mask_token=fields["mask_token_id"],
        anchor_drafts=True,
        windows=[fields["sliding_window"]] * fields["num_hidden_layers"],
    )


def divergences(drafter, prompt, offset):
    """For each block of the greedy reply, as serving would draft it."""
    with torch.no_grad():
        text = drafter.target.generate(torch.tensor([prompt]), max_new_tokens=REPLY, do_sample=False)[
            0, :-1
        ].tolist()
        truth = drafter.target(torch.tensor([text])).logits[0].log_softmax(-1)
    for anchor in range(len(prompt) - 1 + offset, len(text), BLOCK):
        previous = text[anchor : anchor + BLOCK]
        logits = drafter.block_logits(text[: anchor + 1])[: len(previous)] + drafter.markov_term(previous)
        yield F.kl_div(
            logits.log_softmax(-1), truth[anchor : anchor + BLOCK], log_target=True, reduction="none"
        ).sum(-1)


@pytest.mark.parametrize("target", ["llama", "hybrid"])
def test_the_loss_and_its_gradient_are_those_of_the_drafter_that_is_served(target_named, tmp_path, target):
    folder, model, _ = target_named(target)
    data = write_jsonl(tmp_path / "prompts.jsonl", ({"prompt": prompt} for prompt in PROMPTS))
    flags = [
        "--steps",
        4,
        "--batch-size",
        2,
        "--held-out",
        0,
        "--top-k",
        1,
        "--max-tokens",
        REPLY,
        "--dtype",
        "f32",
    ]
    flags += [
        "--num-iterations",
        1,
        "--draft-tokens",
        BLOCK,
        "--draft-layers",
        2,
        "--lr",
        0.05,
        "--save-every",
        1,
    ]
    tonic(*train(folder, data, tmp_path / "run", *flags))

    (third,) = (tmp_path / "run").glob("**/step-*3")
    drafter = load_drafter(third, model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    blocks = [
        block for prompt in PROMPTS for block in divergences(drafter, tokenizer.encode(prompt), offset=3)
    ]
    losses = torch.cat(blocks)
    weights = torch.cat([torch.exp(-torch.arange(len(block)) / 4) for block in blocks])
    gradients = torch.autograd.grad(losses @ weights / weights.sum(), list(drafter.weights.values()))
    last = metrics(tmp_path / "run")[-1]
    assert last["loss"] == pytest.approx(losses.mean().item(), rel=1e-4)
    assert last["grad_norm"] == pytest.approx(math.hypot(*(one.norm() for one in gradients)), rel=1e-3)


def accepted_share(model, drafter, prompts):
    with serving(model, "--draft", drafter, "--draft-tokens", 2) as server:
        for seed, prompt in enumerate(prompts):
            server.complete(prompt=prompt, max_tokens=40, seed=seed, ignore_eos=True)
        return server.metric("vllm:spec_decode_num_accepted_tokens_total") / server.metric(
            "vllm:spec_decode_num_draft_tokens_total"
        )


def test_a_trained_drafter_is_accepted_and_its_run_resumes(bf16_export, passages, tmp_path):
    prompts = [passage[:40] for passage in passages[:420]]
    data = write_jsonl(tmp_path / "prompts.jsonl", ({"prompt": prompt} for prompt in prompts[20:]))
    flags = [
        "--batch-size",
        16,
        "--max-tokens",
        32,
        "--schedule",
        "constant",
        "--warmup-steps",
        0,
        "--eval-every",
        40,
    ]
    tonic(*train(bf16_export, data, tmp_path / "whole", *flags, "--steps", 40))
    tonic(*train(bf16_export, data, tmp_path / "resumed", *flags, "--steps", 1))
    at_first = accepted_share(bf16_export, tmp_path / "resumed", prompts[:20])
    tonic(*train(bf16_export, data, tmp_path / "resumed", *flags, "--steps", 40))
    weights = [(tmp_path / run / "latest/model.safetensors").read_bytes() for run in ("whole", "resumed")]
    assert weights[0] == weights[1]
    exported = export(tmp_path / "whole", tmp_path / "exported")
    assert "--draft-dtype" in refusal(
        "export", "--checkpoint", exported, "--output-dir", tmp_path / "x", "--quantize", "fp8"
    )
    assert accepted_share(bf16_export, exported, prompts[:20]) > max(2 * at_first, 0.4)


def test_what_does_not_go_with_it_is_refused(target_named, tmp_path):
    data = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": "one"}])
    command = train(target_named("llama")[0], data, tmp_path / "run")
    assert "--lora" in refusal(*command, "--lora", 4)
    assert "reward" in refusal(*command, "--reward", "length")
    assert "fp8" in refusal(*command, "--dtype", "fp8")
    assert not (tmp_path / "run").exists()
