"""Each published format gives the drafts of its paper's model, and what does not suit is refused."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from drafters import LAYOUTS, save_drafter
from harness import DEVICE, TONIC, attempt, parse_lines, refusal, tonic
from oracle import edit_config, random_documents


def assert_same_drafts(folder, drafter, drafts_after):
    (prompt,) = random_documents([61])
    command = [TONIC.with_name("dump_drafts"), DEVICE, folder, drafter, *map(str, prompt)]
    rounds = parse_lines(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)
    assert len(rounds) > 10
    assert len({token for one in rounds for token in one["drafts"]}) > 8
    for one in rounds:
        assert one["drafts"] == drafts_after(one["tokens"], len(one["drafts"])), len(one["tokens"])


@pytest.mark.parametrize(
    ("target", "layout"),
    [
        *(("llama", layout) for layout in LAYOUTS),
        ("windows", "dspark"),
        ("hybrid", "dflash"),
        ("hybrid", "eagle3"),
    ],
)
def test_a_published_drafter(target_named, tmp_path, target, layout):
    folder, model, _ = target_named(target)
    assert_same_drafts(folder, tmp_path, save_drafter(tmp_path, model, layout).drafts)


@pytest.mark.parametrize("target", ["hybrid", "hybrid experts"])
def test_a_checkpoints_own_head(target_named, target):
    folder, _, head = target_named(target)
    assert_same_drafts(folder, "auto", head.drafts)


@pytest.mark.parametrize(
    ("target", "smaller"), [("windows", "llama"), ("llama", "hybrid"), ("hybrid experts", "hybrid")]
)
def test_a_smaller_model(target_named, target, smaller):
    folder, model, _ = target_named(smaller)

    @torch.no_grad()
    def greedy(tokens, count):
        for _ in range(count):
            tokens = [*tokens, int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax())]
        return tokens[-count:]

    assert_same_drafts(target_named(target)[0], folder, greedy)


def generate(folder, *flags):
    return ["generate", folder, "--prompt", "one two one two", "--max-tokens", 20, "--seed", 1, *flags]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"target_layer_ids": [0, 9]}, "layers of at least 10"),
        ({"mask_token_id": 260}, "mask token 260"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"dflash_config": {"conv_kernel_size": 2}}, "conv_kernel_size"),
        ({"architectures": ["DFlash2DraftModel"]}, "architectures"),
        ({"draft_vocab_size": 100}, "d2t"),
        ({"num_hidden_layers": 1}, "layers.1"),
    ],
)
def test_a_drafter_that_does_not_suit_is_refused(target_named, tmp_path, fields, cause):
    folder, model, _ = target_named("llama")
    save_drafter(tmp_path, model, "dspark")
    edit_config(tmp_path, **fields)
    assert cause in refusal(*generate(folder, "--draft", tmp_path))


def test_other_mistakes_are_refused(target_named, bf16_export, tmp_path):
    folder, model, _ = target_named("llama")
    save_drafter(tmp_path, model, "eagle3")
    assert "give it to --draft" in refusal(*generate(tmp_path))
    assert "made for another model" in refusal(*generate(bf16_export, "--draft", tmp_path))
    assert "same tokenizer" in refusal(*generate(bf16_export, "--draft", folder))
    assert "auto, none, ngram or a model" in refusal(*generate(folder, "--draft", "eagle"))
    assert "--draft-tokens" in refusal(*generate(folder, "--draft", "none", "--draft-tokens", 3))
    weights = load_file(tmp_path / "model.safetensors")
    save_file(weights | {"d2t": weights["d2t"] + 200}, tmp_path / "model.safetensors")
    assert "outside the vocabulary" in refusal(*generate(folder, "--draft", tmp_path))


def test_a_model_runs_without_a_head_that_it_cannot_use(target_named, tmp_path):
    folder, _, _ = target_named("hybrid")
    copy = tmp_path / "copy"
    tonic("export", "--checkpoint", folder, "--output-dir", copy)
    expected = tonic(*generate(copy))
    weights = {name: value.clone() for name, value in load_file(copy / "model.safetensors").items()}
    del weights["mtp.norm.weight"]
    save_file(weights, copy / "model.safetensors")
    result = attempt(*generate(copy))
    assert (result.returncode, result.stdout) == (0, expected)
    assert "MTP head is not used" in result.stderr


def test_the_benchmark_times_a_round():
    flags = ["bench", "decode", "tiny", "--context", 64, "--json"]
    assert "draft_tokens" not in json.loads(tonic(*flags))
    assert json.loads(tonic(*flags, "--draft", "block", "--batch", 3, "--profile"))["draft_tokens"] == 7
