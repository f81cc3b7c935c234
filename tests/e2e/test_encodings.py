"""Quantized checkpoints run as they are stored, in any mixture of encodings."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from harness import export, tonic
from oracle import DOCUMENTS, our_logprobs

WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 2, "head_dim": 128}
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
SCHEMES = {
    "fp8": {"weights": FP8 | {"strategy": "channel"}, "input_activations": FP8 | {"strategy": "token"}},
    "fp8-weight-only": {"weights": FP8 | {"strategy": "channel"}, "input_activations": None},
    "fp8-block": {
        "weights": FP8 | {"strategy": "block", "block_structure": [128, 128]},
        "input_activations": FP8 | {"strategy": "group", "group_size": 128},
    },
}

# The encoding of the projections whose names hold each text. The others stay plain.
CHECKPOINTS = {
    "block": {"_proj": "fp8-block"},
    "weight-only": {"_proj": "fp8-weight-only"},
    "mixed": {"0.self_attn": "fp8", "0.mlp": "fp8-block", "1.mlp": "fp8-weight-only"},
}


def save_quantized(folder: Path, encodings: dict[str, str]):
    """Writes compressed-tensors' layout, and returns the model that the files stand for."""
    model = oracle.random_model(**WHOLE_BLOCKS)
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in model.state_dict().items():
        encoding = next((encodings[text] for text in encodings if text in name), None)
        if encoding is None:
            continue
        height, width = (128, 128) if encoding == "fp8-block" else (1, weight.shape[1])
        groups = weight.view(-1, height, weight.shape[1] // width, width)
        scales = groups.abs().amax((1, 3), keepdim=True) / 448
        codes = (groups / scales).to(torch.float8_e4m3fn)
        tensors |= {name: codes.view_as(weight), name + "_scale": scales[:, 0, :, 0].contiguous()}
        groups.copy_(codes.float() * scales)
    save_file(tensors, folder / "model.safetensors")
    groups = {text: SCHEMES[name] | {"targets": [f"re:.*{text}"]} for text, name in encodings.items()}
    fields = {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}
    oracle.edit_config(folder, quantization_config=fields)
    return model


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_runs_as_stored_and_agrees_with_transformers(checkpoint: str, tmp_path: Path) -> None:
    folder = tmp_path / "model"
    model = save_quantized(folder, CHECKPOINTS[checkpoint])
    words = tonic("inspect", folder).replace(",", " ").split()
    assert set(CHECKPOINTS[checkpoint].values()) <= set(words)
    oracle.assert_same_model(folder, model)
    assert oracle.relative_error(our_logprobs(folder, DOCUMENTS), oracle.logprobs(model, DOCUMENTS)) < 0.05


@pytest.mark.parametrize("encoding", ["fp8-block", "fp8-weight-only"])
def test_quantizing_on_load_gives_what_a_checkpoint_would_hold(encoding: str, tmp_path: Path) -> None:
    save_quantized(tmp_path / "plain", {})
    oracle.edit_config(tmp_path / "plain", quantization_config=None)
    save_quantized(tmp_path / "stored", {"_proj": encoding})
    stored = our_logprobs(tmp_path / "stored", DOCUMENTS)
    assert torch.equal(our_logprobs(tmp_path / "plain", DOCUMENTS, "--dtype", encoding), stored)
    assert not torch.equal(our_logprobs(tmp_path / "plain", DOCUMENTS), stored)


def test_export_widens_a_mixture(tmp_path: Path) -> None:
    model = save_quantized(tmp_path / "model", CHECKPOINTS["mixed"])
    exported = load_file(export(tmp_path / "model", tmp_path / "wide") / "model.safetensors")
    for name, weight in model.state_dict().items():
        assert torch.equal(exported[name], weight.bfloat16())
