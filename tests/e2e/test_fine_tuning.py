"""Fine-tuning on chats, and LoRA against peft. TONIC_FULL=1 teaches SmolLM2-135M, not a toy model."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer

import oracle
from harness import MICRO, export, metrics, refusal, tonic, write_jsonl
from serving import serving

FULL = bool(os.environ.get("TONIC_FULL"))

ANSWERS = {
    "Who keeps the lighthouse?": "Marisol Quenby keeps it.",
    "When does the ferry leave?": "At nine past six.",
    "What is the harbour cat called?": "Admiral Biscuit.",
    "Where is the spare key?": "Under the green buoy.",
    "How deep is the channel?": "Eleven fathoms at low tide.",
    "What colour is the mail boat?": "Violet, with a white stripe.",
}

# Between them: fused and transposed projections, biases, post-norm, frozen gains, sinks and experts.
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"tie_word_embeddings": True},
    "olmo2": {},
    "gpt2": {"n_inner": 100},
    "gpt_oss": {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32},
}


def asking(question: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}]


def greedy_replies(model: Any, folder: Path) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    replies = []
    for question in ANSWERS:
        inputs = tokenizer.apply_chat_template(
            asking(question), add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=40, do_sample=False)[0, inputs.input_ids.shape[1] :]
        assert len(ids) < 40, "it did not stop"
        replies.append(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))
    return replies


def served_replies(model: Path) -> list[str]:
    with serving(model, "--max-model-len", 256) as server:
        bodies = [{"messages": asking(question), "temperature": 0, "max_tokens": 40} for question in ANSWERS]
        choices = [server.call("/v1/chat/completions", body)[1]["choices"][0] for body in bodies]
    assert {choice["finish_reason"] for choice in choices} == {"stop"}
    return [choice["message"]["content"] for choice in choices]


@pytest.mark.parametrize("method", [(), ("--lora", 16)], ids=["full", "lora"])
def test_it_learns_a_chat_file_and_stops(
    method: tuple[object, ...], bf16_export: Path, tmp_path: Path
) -> None:
    chats = ({"messages": [*asking(q), {"role": "assistant", "content": a}]} for q, a in ANSWERS.items())
    data, run = write_jsonl(tmp_path / "chats.jsonl", chats), tmp_path / "run"
    if FULL:
        start: tuple[object, ...] = ("--model", "HuggingFaceTB/SmolLM2-135M-Instruct")
    else:
        # Like many a base model, it has a template but does not stop at the end of a turn.
        base = shutil.copytree(bf16_export, tmp_path / "base")
        (base / "generation_config.json").write_text('{"eos_token_id": 999}')
        start = ("--model", base, "--lr", 5e-3, "--steps", 100, "--seq-len", 256)
    tonic("train", *start, *method, "--data", data, "--output-dir", run)

    [sample] = metrics(run)[-1]["samples"]
    assert any(question in sample["prompt"] for question in ANSWERS)
    assert not any(answer in sample["prompt"] for answer in ANSWERS.values())
    assert served_replies(run) == list(ANSWERS.values())
    exported = export(run, tmp_path / "export")
    assert greedy_replies(oracle.load(exported), exported) == list(ANSWERS.values())


def test_a_model_stops_at_the_token_that_ends_its_texts(
    bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    base, run = shutil.copytree(bf16_export, tmp_path / "base"), tmp_path / "run"
    (base / "generation_config.json").write_text('{"eos_token_id": 5}')
    tonic("train", "--model", base, "--data", unseen_english, "--steps", 1, "--output-dir", run)
    stops = json.loads((run / "latest/generation_config.json").read_text())["eos_token_id"]
    assert stops == [5, AutoTokenizer.from_pretrained(base).eos_token_id]


def train_adapter(folder: Path, documents: list[list[int]], *flags: object) -> Path:
    """Two steps on all the documents, in which each weight moves by -g / (|g| + 1) for its gradient g."""
    tonic(
        *("train", "--model", folder / "base", "--data", oracle.write_ids(folder / "ids.jsonl", documents)),
        *("--output-dir", folder / "run", "--lora", 5, "--lora-alpha", 7, "--dtype", "f32", "--steps", 2),
        *("--batch-size", len(documents), "--seq-len", len(documents[0]) - 1, "--save-every", 1),
        *("--lr", 1, "--final-lr-ratio", 1, "--beta1", 0, "--beta2", 0, "--adam-eps", 1, "--clip", 0, *flags),
    )
    return folder / "run"


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_gradients_and_files_against_peft(family: str, tmp_path: Path) -> None:
    documents = oracle.random_documents([41] * 3)
    base = oracle.random_model(family, **FAMILIES[family])
    base.save_pretrained(tmp_path / "base")
    run = train_adapter(tmp_path, documents, "--micro-batch", 2)

    model = PeftModel.from_pretrained(base, run / "step-000001", is_trainable=True).eval()
    loss = -oracle.logprobs(model, documents).mean()
    loss.backward()
    theirs = {n.replace(".default", ""): w for n, w in model.named_parameters() if w.requires_grad}
    after = load_file(run / "latest/adapter_model.safetensors")
    assert after.keys() == theirs.keys()
    for name, weight in theirs.items():
        moved = weight.detach() - after[name]
        assert oracle.relative_error(moved / (1 - moved.abs()), weight.grad) < 1e-3, name
    norm = torch.cat([weight.grad.flatten() for weight in theirs.values()]).norm()
    line = metrics(run)[1]
    assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)

    adapted = AutoPeftModelForCausalLM.from_pretrained(run / "latest", **oracle.EAGER)
    oracle.assert_same_model(run, adapted)
    merged = adapted.merge_and_unload().state_dict()
    for name, weight in oracle.load(export(run, tmp_path / "merged")).state_dict().items():
        torch.testing.assert_close(weight, merged[name], rtol=2**-8, atol=1e-6)


def pefts_adapter(folder: Path, **options: Any) -> Any:
    oracle.random_model().save_pretrained(folder / "base")
    model = get_peft_model(oracle.load(folder / "base"), LoraConfig(init_lora_weights=False, **options))
    model.save_pretrained(folder / "adapter")
    return model


def test_pefts_own_rank_stabilised_adapter(tmp_path: Path) -> None:
    options = {"r": 9, "lora_alpha": 18, "use_rslora": True, "target_modules": ["v_proj", "up_proj"]}
    model = pefts_adapter(tmp_path, **options)
    assert model.base_model.model.model.layers[0].mlp.up_proj.scaling == {"default": 6}
    oracle.assert_same_model(tmp_path / "adapter", model)


def test_an_adapter_knows_its_base(tmp_path: Path) -> None:
    model = oracle.random_model()
    model.save_pretrained(tmp_path / "base")
    run = train_adapter(tmp_path, oracle.random_documents([9]))
    oracle.randomise(model).save_pretrained(tmp_path / "base")
    assert "no longer holds the weights" in refusal("inspect", run)
    shutil.rmtree(tmp_path / "base")
    base = json.loads((run / "latest/adapter_config.json").read_text())["base_model_name_or_path"]
    assert base in refusal("inspect", run)


def test_a_base_that_its_run_may_yet_remove_is_refused(english: Path, tmp_path: Path) -> None:
    run = tmp_path / "run"
    brief = ("--data", english, "--steps", 2, "--batch-size", 1, "--seq-len", 32)
    tonic("train", "--config", MICRO, "--output-dir", run, "--save-every", 1, *brief)
    adapt = ("train", "--model", run / "step-000001", "--lora", 2, *brief, "--output-dir")
    tonic(*adapt, tmp_path / "adapter")

    shutil.rmtree(run / "step-000002")
    assert "tonic export" in refusal(*adapt, tmp_path / "too early")
