"""The prefix cache, sliding windows, the FP8 cache and penalties, through the server."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
from peft import LoraConfig, get_peft_model

import oracle
from serving import Server, serving

LONG = {"max_position_embeddings": 1024}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
(PROMPT,) = oracle.random_documents([700])


def saved(model: Any, folder: Path, tokenizer_from: Path) -> Path:
    model.save_pretrained(folder)
    shutil.copy(tokenizer_from / "tokenizer.json", folder)
    return folder


def ask(server: Server, prompt: list[int], **settings: object) -> tuple[list[int], list[float], int]:
    """The reply's tokens, their log-probabilities, and how much of the prompt was cached."""
    body = {
        "prompt": prompt,
        "max_tokens": 12,
        "seed": 1,
        "logprobs": 0,
        "ignore_eos": True,
        "return_token_ids": True,
    }
    status, reply = server.call("/v1/completions", body | settings)
    assert status == 200, reply
    choice, cached = reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"], cached


def test_a_warm_reply_equals_a_cold_one(bf16_export: Path) -> None:
    prompts = [PROMPT[:200], PROMPT[:200], PROMPT[:100] + PROMPT[300:400]]
    with serving(bf16_export) as server:
        warm = [ask(server, prompt) for prompt in prompts]
    with serving(bf16_export, "--no-enable-prefix-caching") as server:
        cold = [ask(server, prompt) for prompt in prompts]
    assert [reply[:2] for reply in warm] == [reply[:2] for reply in cold]
    assert [reply[2] for reply in warm + cold] == [0, 192, 96, 0, 0, 0]


def test_adapters_of_one_name_do_not_share_a_cache(bf16_export: Path, tmp_path: Path) -> None:
    replies = []
    for seed in range(2):
        torch.manual_seed(seed)
        config = LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
        get_peft_model(oracle.load(bf16_export), config).save_pretrained(tmp_path / "adapter")
        with serving(tmp_path / "adapter") as server:
            cold, warm = ask(server, PROMPT[:200]), ask(server, PROMPT[:200])
        assert (cold[:2], cold[2], warm[2]) == (warm[:2], 0, 192)
        replies.append(cold)
    assert replies[0] != replies[1]


@pytest.mark.parametrize(
    ("family", "fields", "cache_tokens"),
    [("mistral", {}, 256), ("gpt_oss", EXPERTS, 640), ("olmo3", {"num_hidden_layers": 4}, 448)],
)
def test_windows_let_a_sequence_outgrow_the_cache(
    family: str, fields: dict[str, Any], cache_tokens: int, bf16_export: Path, tmp_path: Path
) -> None:
    model = oracle.random_model(family, sliding_window=40, **LONG, **fields)
    folder = saved(model, tmp_path / "model", bf16_export)
    prompts = [PROMPT, PROMPT[:500], PROMPT[250:]]
    flags = ("--dtype", "f32", "--kv-cache-tokens", cache_tokens, "--max-num-batched-tokens", 50)
    with serving(folder, *flags) as server, ThreadPoolExecutor(len(prompts)) as clients:
        replies = list(clients.map(lambda prompt: ask(server, prompt, max_tokens=150), prompts))

    for prompt, (tokens, logprobs, _) in zip(prompts, replies, strict=True):
        trainer = oracle.our_logprobs(folder, [prompt + tokens], "--dtype", "f32")[-150:]
        assert torch.equal(torch.tensor(logprobs), trainer)
        assert oracle.relative_error(trainer, oracle.logprobs(model, [prompt + tokens])[-150:]) < 1e-4


def test_an_fp8_cache_costs_little(bf16_export: Path, passages: list[str]) -> None:
    def loss(*flags: str) -> float:
        with serving(bf16_export, *flags) as server:
            choice = server.complete(
                prompt="\n".join(passages[:30])[:900], max_tokens=0, echo=True, logprobs=0
            )
        return -float(torch.tensor(choice["logprobs"]["token_logprobs"][1:]).mean())

    exact, rounded = loss(), loss("--kv-cache-dtype", "fp8")
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.01)


def test_repetition_penalty_and_bias_choose_as_transformers_does(bf16_export: Path) -> None:
    model, prompt = oracle.load(bf16_export), PROMPT[:40]

    def theirs(**settings: object) -> list[int]:
        ids = model.generate(
            torch.tensor([prompt]), max_new_tokens=40, do_sample=False, eos_token_id=None, **settings
        )
        return ids[0, len(prompt) :].tolist()

    with serving(bf16_export, "--dtype", "f32") as server:
        plain, penalised, biased = (
            ask(server, prompt, temperature=0, max_tokens=40, **settings)[0]
            for settings in (
                {},
                {"repetition_penalty": 3.0},
                {"logit_bias": {"300": 6, str(theirs()[0]): -2}},
            )
        )
    assert plain != penalised == theirs(repetition_penalty=3.0)
    assert plain != biased == theirs(sequence_bias=[[[300], 6.0], [[plain[0]], -2.0]])
