"""Integer weights in safetensors: as others write them, as Tonic exports them, and under an adapter."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file, save_file

import oracle
from harness import DEVICE, LOCAL_MPI, attempt, contents, export, metrics, refusal, tonic
from oracle import DOCUMENTS, our_logprobs
from serving import serving

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
MOE = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
SCHEMES: dict[str, dict[str, Any]] = {
    "int4": {"weights": INT4},
    "int4/zero points": {"weights": INT4 | {"group_size": 32, "symmetric": False}},
    "int4/rows": {"weights": INT4 | {"strategy": "channel", "group_size": None}},
    "int8": {"weights": INT4 | {"num_bits": 8, "group_size": 64, "symmetric": False}},
    "int8/activations": {
        "weights": {"num_bits": 8, "type": "int", "strategy": "channel"},
        "input_activations": {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True},
    },
    "nvfp4": {
        "weights": {
            "num_bits": 4,
            "type": "float",
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": torch.float8_e4m3fn,
        }
    },
}


def save_compressed(folder: Path, scheme: dict[str, Any]) -> Any:
    """Has compressed-tensors write every linear layer and the head. Returns the model that they stand for."""
    oracle.need_compressed_tensors()
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, expected = oracle.random_model(**SHAPE), oracle.random_model(**SHAPE)
    config = quantization.QuantizationConfig(config_groups={"all": scheme | {"targets": ["Linear"]}})
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if not hasattr(module, "weight_scale"):
            continue
        args, weight = module.quantization_scheme.weights, module.weight.data
        overall = generate_gparam(weight.min(), weight.max()) if args.type == "float" else None
        scale, zero = calculate_qparams(
            *weight.view(*module.weight_scale.shape, -1).aminmax(dim=-1), args, overall
        )
        for suffix, value in {"scale": scale, "zero_point": zero, "global_scale": overall}.items():
            if hasattr(module, f"weight_{suffix}"):
                getattr(module, f"weight_{suffix}").data = value
        expected.get_submodule(name).weight.data = quantization.fake_quantize(
            weight, scale, zero, args, global_scale=overall
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return expected


def assert_runs_as_stored(folder: Path, model: Any, name: str) -> None:
    assert f"in {name}\n" in tonic("inspect", folder, "--device", "cpu")
    oracle.assert_same_model(folder, model)
    assert oracle.relative_error(our_logprobs(folder, DOCUMENTS), oracle.logprobs(model, DOCUMENTS)) < 0.02


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors(scheme: str, tmp_path: Path) -> None:
    model = save_compressed(tmp_path / "model", SCHEMES[scheme])
    assert_runs_as_stored(tmp_path / "model", model, scheme.split("/")[0])


def test_modelopt_multiplies_by_its_second_scale(tmp_path: Path) -> None:
    folder = tmp_path / "model"
    model = save_compressed(folder, SCHEMES["nvfp4"])
    tensors = {
        "model.layers.0.self_attn.k_proj.k_scale": torch.ones(()),
        "lm_head.input_scale": torch.ones(()),
    }
    for name, tensor in load_file(folder / "model.safetensors").items():
        renamed = name.replace("weight_packed", "weight").replace("global_scale", "scale_2")
        tensors[renamed] = 1 / tensor[0] if "global" in name else tensor
    save_file(tensors, folder / "model.safetensors")
    oracle.edit_config(folder, quantization_config={"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert_runs_as_stored(folder, model, "nvfp4")


def pack(codes: Any, bits: int, order: list[int] | None = None) -> Any:
    """Along the last axis, from each word's low bits up."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).int().contiguous()


def save_with_zero_points(folder: Path, config: dict[str, Any], family: str = "llama") -> Any:
    """Writes GPTQ's layout or AWQ's, with random codes. Returns the model that the files stand for."""
    oracle.random_model(family, **SHAPE | (MOE if "moe" in family else {})).save_pretrained(folder)
    plain, bits = load_file(folder / "model.safetensors"), config["bits"]
    tensors = dict(plain)
    for name in (name for name in plain if name.endswith("_proj.weight")):
        rows, cols = tensors.pop(name).shape
        groups = torch.arange(cols) // (config["group_size"] if config["group_size"] > 0 else cols)
        codes = torch.randint(2**bits, (cols, rows))
        zeros = 2 ** (bits - 1) + torch.randint(-2, 3, (groups[-1] + 1, rows)) * (not config.get("sym"))
        scales = ((torch.rand(zeros.shape) + 1) / 2 ** (bits + 3)).half()
        plain[name] = ((codes - zeros[groups]) * scales[groups].float()).T.contiguous()
        if config["quant_method"] == "awq":
            order = [0, 2, 4, 6, 1, 3, 5, 7]
            stored = {"qweight": pack(codes, bits, order), "qzeros": pack(zeros, bits, order)}
        else:
            zeros -= int(config.get("checkpoint_format") != "gptq_v2")
            stored = {"qweight": pack(codes.T, bits).T.contiguous(), "qzeros": pack(zeros, bits)}
            stored |= {"g_idx": groups.int(), "bias": torch.zeros(rows)}
        tensors |= {
            name.removesuffix("weight") + key: value for key, value in (stored | {"scales": scales}).items()
        }
    save_file(plain, folder / "model.safetensors", {"format": "pt"})
    model = oracle.load(folder, disable_mmap=True)
    save_file(tensors, folder / "model.safetensors")
    oracle.edit_config(folder, quantization_config=config)
    return model


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}


@pytest.mark.parametrize(
    ("config", "family"),
    [
        (GPTQ | {"sym": True}, "llama"),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, "qwen3_moe"),
        (GPTQ | {"bits": 8, "group_size": -1, "desc_act": True}, "llama"),
        (AWQ, "qwen3_moe"),
    ],
)
def test_gptq_and_awq(config: dict[str, Any], family: str, tmp_path: Path) -> None:
    model = save_with_zero_points(tmp_path / "model", config, family)
    assert_runs_as_stored(tmp_path / "model", model, f"int{config['bits']}")


def test_compressed_tensors_reads_that_awq_layout_alike(tmp_path: Path) -> None:
    oracle.need_compressed_tensors()
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    folder = tmp_path / "model"
    model = save_with_zero_points(folder, AWQ)
    converted = AutoAWQConverter().process(load_file(folder / "model.safetensors"))
    save_file({name: tensor.contiguous() for name, tensor in converted.items()}, folder / "model.safetensors")
    groups = {"all": {"targets": ["Linear"], "weights": INT4}}
    oracle.edit_config(
        folder, quantization_config={"quant_method": "compressed-tensors", "config_groups": groups}
    )
    oracle.assert_same_model(folder, model)


def test_other_layouts_are_refused_by_name(tmp_path: Path) -> None:
    save_with_zero_points(tmp_path, GPTQ)
    for config, field in [
        (GPTQ | {"bits": 3}, "bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (AWQ | {"version": "gemv"}, "version"),
    ]:
        oracle.edit_config(tmp_path, quantization_config=config)
        assert f"quantization_config.{field}" in refusal("inspect", tmp_path)
    oracle.edit_config(tmp_path, quantization_config=GPTQ)
    tensors = load_file(tmp_path / "model.safetensors")
    scattered = "model.layers.1.mlp.up_proj.g_idx"
    save_file(tensors | {scattered: tensors[scattered].flip(0)}, tmp_path / "model.safetensors")
    assert re.search(f"{scattered}.*desc_act", refusal("inspect", tmp_path))


def test_tensor_parallel_ranks_cut_groups(
    bf16_export: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for name, value in LOCAL_MPI.items():
        monkeypatch.setenv(name, value)
    model = save_with_zero_points(tmp_path, AWQ)
    shutil.copy(bf16_export / "tokenizer.json", tmp_path)
    with serving(tmp_path, "--threads", 1, "--tensor-parallel-size", 2) as server:
        choice = server.complete(prompt=DOCUMENTS[1], max_tokens=0, echo=True, logprobs=0)
    ours = torch.tensor(choice["logprobs"]["token_logprobs"][1:])
    assert oracle.relative_error(ours, oracle.logprobs(model, DOCUMENTS[1:2])) < 0.02


def divergence(model: Path, original: Path, data: Path) -> float:
    return json.loads(tonic("eval", model, "--against", original, "--data", data, "--json"))["kl"]


@pytest.mark.parametrize(("family", "bits"), [("llama", 4), ("llama", 8), ("qwen3_moe", 4)])
def test_an_export_runs_in_transformers(family: str, bits: int, tmp_path: Path) -> None:
    oracle.need_compressed_tensors()
    oracle.random_model(family, **SHAPE | (MOE if "moe" in family else {})).save_pretrained(
        tmp_path / "model"
    )
    folder = export(
        tmp_path / "model", tmp_path / "small", "--quantize", f"int{bits}", "--max-shard-size", "100kB"
    )
    assert f"in int{bits}\n" in tonic("inspect", folder, "--device", "cpu")
    if family == "llama":
        oracle.assert_same_model(folder, oracle.load(folder))
    else:  # It widens experts to the dtype of their scales.
        theirs = oracle.logprobs(oracle.load(folder, torch.bfloat16), DOCUMENTS)
        assert oracle.relative_error(our_logprobs(folder, DOCUMENTS, "--dtype", "f32"), theirs) < 0.02


def test_calibration_beats_rounding_and_is_reported(
    bf16_export: Path, english: Path, unseen_english: Path, tmp_path: Path
) -> None:
    flags = ("--checkpoint", bf16_export, "--quantize", "int4")
    report = tonic(
        "export",
        *flags,
        "--output-dir",
        tmp_path / "given",
        "--calibration",
        english,
        "--data",
        unseen_english,
    )
    given = divergence(tmp_path / "given", bf16_export, unseen_english)
    assert f"KL {given:.5f}, top-1 agreement" in report
    assert "held-out text: KL" in tonic("export", *flags, "--output-dir", tmp_path / "own")
    assert contents(export(bf16_export, tmp_path / "again", "--quantize", "int4")) == contents(
        tmp_path / "own"
    )

    # The same groups with each weight at its nearest level.
    model = oracle.load(bf16_export)
    size = json.loads((tmp_path / "own/config.json").read_text())["quantization_config"]["config_groups"][
        "group_0"
    ]["weights"]["group_size"]
    for groups in (
        weight.data.view(-1, size) for name, weight in model.named_parameters() if "_proj" in name
    ):
        scales = groups.abs().amax(1, keepdim=True) / 7.5
        groups.copy_((groups / scales).round().clamp(-8, 7) * scales)
    model.save_pretrained(export(bf16_export, tmp_path / "nearest"))
    nearest = divergence(tmp_path / "nearest", bf16_export, unseen_english)
    assert max(given, divergence(tmp_path / "own", bf16_export, unseen_english)) < nearest / 2


def test_export_refusals(bf16_export: Path, english: Path, tmp_path: Path) -> None:
    flags = ("export", "--checkpoint", bf16_export, "--output-dir", tmp_path / "out")
    (tmp_path / "short.txt").write_text("Too short.")
    assert "--format safetensors has no --quantize q4_k_m" in refusal(*flags, "--quantize", "q4_k_m")
    assert "--format gguf has no --quantize fp8" in refusal(*flags, "--format", "gguf", "--quantize", "fp8")
    assert "--calibration" in refusal(*flags, "--quantize", "fp8", "--calibration", english)
    assert "too short" in refusal(*flags, "--quantize", "int4", "--calibration", tmp_path / "short.txt")
    assert [path.name for path in tmp_path.iterdir()] == ["short.txt"]


def test_an_adapter_trains_on_frozen_integers_as_on_their_values(tmp_path: Path) -> None:
    save_compressed(tmp_path / "base", SCHEMES["int4/zero points"])
    data = oracle.write_ids(tmp_path / "ids.jsonl", oracle.random_documents([33] * 8) * 20)
    flags = (
        "--model",
        tmp_path / "base",
        "--data",
        data,
        "--lora",
        8,
        "--steps",
        12,
        "--lr",
        0.003,
        "--batch-size",
        4,
        "--seq-len",
        64,
    )
    frozen = attempt("train", *flags, "--output-dir", tmp_path / "frozen")
    assert "in bf16 on int4" in frozen.stdout + frozen.stderr
    tonic("train", *flags, "--output-dir", tmp_path / "wide", "--dtype", "f32")
    ours, exact = (
        [line["loss"] for line in metrics(tmp_path / run) if "loss" in line] for run in ("frozen", "wide")
    )
    assert ours == pytest.approx(exact, rel=0.01)
    assert ours[-1] < 0.9 * ours[0]
    served = [our_logprobs(tmp_path / run, DOCUMENTS) for run in ("frozen", "wide")]
    assert oracle.relative_error(*served) < 0.03
    assert "dtype" in refusal("train", *flags, "--output-dir", tmp_path / "frozen", "--dtype", "bf16")


def test_quantizing_on_load(bf16_export: Path, english: Path, tmp_path: Path) -> None:
    # A briefly trained model leans so little on its projections that bf16 alone is half of int8's error.
    random = tmp_path / "random"
    oracle.random_model(**SHAPE).save_pretrained(random)
    exact, *rounded = (our_logprobs(random, DOCUMENTS, "--dtype", dtype) for dtype in ("f32", "int8", "int4"))
    errors = [oracle.relative_error(logprobs, exact) for logprobs in rounded]
    assert errors[0] < errors[1] / 4 < 0.02

    flags = (
        "train",
        "--model",
        bf16_export,
        "--data",
        english,
        "--dtype",
        "int4",
        "--steps",
        2,
        "--output-dir",
        tmp_path / "run",
    )
    assert "needs --lora" in refusal(*flags)
    tonic(*flags, "--lora", 4)
    exact = our_logprobs(bf16_export, DOCUMENTS, "--dtype", "f32")
    assert oracle.relative_error(our_logprobs(tmp_path / "run", DOCUMENTS), exact) < 0.05
    # Beside a GPU's workspaces, tiny's weights are nothing.
    preset = "tiny" if DEVICE == "cpu" else "llama-1b"
    bench = ("bench", "train", preset, "--lora", 4, "--steps", 1, "--batch", 1, "--seq", 16, "--json")
    small, wide = (json.loads(tonic(*bench, "--dtype", dtype))["peak_gib"] for dtype in ("int4", "bf16"))
    assert small < 0.7 * wide
