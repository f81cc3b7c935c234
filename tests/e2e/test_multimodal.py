"""A multimodal checkpoint runs as its text model, and keeps the rest."""

import json
from pathlib import Path
from typing import Any

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

import oracle
from harness import attempt, export, tonic
from oracle import DOCUMENTS
from test_families import VARIANTS

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 120}

# Each family's text model, and its vision tower.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_5": ("qwen3_5_text/yarn", QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN_TOWER),
    "gemma3": ("gemma3_text", TOWER),
    "gemma4": (
        "gemma4_text",
        TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "mistral3": ("ministral3", TOWER | {"model_type": "pixtral"}),
}


def saved_family(family: str, folder: Path) -> Any:
    variant, tower = FAMILIES[family]
    text = oracle.SHAPE | VARIANTS[variant] | {"model_type": variant.split("/")[0]}
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        family, **json.loads(json.dumps({"text_config": text, "vision_config": tower}))
    )
    model = oracle.randomise(AutoModelForImageTextToText.from_config(config, **oracle.EAGER))
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 14}')
    return model


def load_whole(folder: Path, dtype: Any = torch.float32) -> Any:
    return oracle.load(folder, dtype, AutoModelForImageTextToText)


def other_tensors(folder: Path) -> dict[str, Any]:
    tensors = load_file(folder / "model.safetensors")
    return {
        name: tensor
        for name, tensor in tensors.items()
        if "language_model" not in name and "lm_head" not in name
    }


def assert_same_others(folder: Path, original: Path) -> None:
    kept, before = other_tensors(folder), other_tensors(original)
    assert before
    assert kept.keys() == before.keys()
    assert all(torch.equal(kept[name], tensor) for name, tensor in before.items())
    assert (folder / "preprocessor_config.json").read_text() == '{"patch_size": 14}'


@pytest.mark.parametrize("family", FAMILIES)
def test_it_runs_and_exports_whole(family: str, tmp_path: Path) -> None:
    model = saved_family(family, tmp_path / "model")
    oracle.assert_same_model(tmp_path / "model", model)
    assert (
        "text model alone" in attempt("eval", tmp_path / "model", "--data", tmp_path / "scored.jsonl").stderr
    )

    exported = export(tmp_path / "model", tmp_path / "bf16")
    assert_same_others(exported, tmp_path / "model")
    assert torch.equal(oracle.logits(load_whole(exported), DOCUMENTS), oracle.logits(model, DOCUMENTS))
    oracle.assert_same_model(exported, model)


@pytest.mark.parametrize("method", [(), ("--lora", 4)], ids=["full", "lora"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_fine_tune_keeps_the_rest(family: str, method: tuple[object, ...], tmp_path: Path) -> None:
    base = saved_family(family, tmp_path / "model")
    data = oracle.write_ids(tmp_path / "ids.jsonl", DOCUMENTS)
    flags = ("--steps", 2, "--lr", 0.01, "--seq-len", 64, "--batch-size", 2, "--dtype", "f32", *method)
    tonic("train", "--model", tmp_path / "model", "--data", data, "--output-dir", tmp_path / "run", *flags)
    latest = tmp_path / "run/latest"
    oracle.assert_same_model(
        tmp_path / "run", PeftModel.from_pretrained(base, latest) if method else load_whole(latest)
    )
    assert_same_others(export(tmp_path / "run", tmp_path / "bf16"), tmp_path / "model")


def test_an_fp8_export_leaves_the_tower_alone(tmp_path: Path) -> None:
    oracle.need_compressed_tensors()
    saved_family("qwen3_5", tmp_path / "model")
    exported = export(tmp_path / "model", tmp_path / "fp8", "--quantize", "fp8")
    assert_same_others(exported, tmp_path / "model")
    loaded = load_whole(exported, "auto")
    loaded(torch.tensor([[0]]))  # The first call widens the weights.
    theirs = loaded.state_dict()
    for name, weight in load_whole(export(exported, tmp_path / "widened")).state_dict().items():
        assert oracle.relative_error(theirs[name].float(), weight) < 2**-7, name  # They round the scales too.


def test_an_adapter_of_the_text_model_alone(tmp_path: Path) -> None:
    """AutoModelForCausalLM, and so TRL, loads only that."""
    saved_family("qwen3_5", tmp_path / "model")
    text = oracle.AutoModelForCausalLM.from_pretrained(tmp_path / "model", **oracle.EAGER)
    adapted = get_peft_model(text, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    oracle.assert_same_model(tmp_path / "adapter", adapted.eval())
    assert type(oracle.load(export(tmp_path / "adapter", tmp_path / "bf16"))) is type(text)
