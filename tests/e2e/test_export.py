"""Shards, FP8 in blocks, and the report of what an export costs."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config

import oracle
from harness import attempt, command, export, refusal, tonic

WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}


def saved(folder: Path, family: str = "llama", **fields: object) -> Path:
    oracle.random_model(family, **fields).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("flags", [(), ("--quantize", "fp8")])
def test_shards_hold_the_same_tensors(flags: tuple[str, ...], tmp_path: Path) -> None:
    limit = 60_000
    model = saved(tmp_path / "model")
    whole = export(model, tmp_path / "whole", *flags)
    folder = export(model, tmp_path / "shards", "--max-shard-size", "60kB", *flags)
    shards = {file.name: load_file(file) for file in folder.glob("*.safetensors")}
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    places = index["weight_map"]
    assert places == {name: file for file, tensors in shards.items() for name in tensors}
    for tensors in shards.values():
        assert len(tensors) == 1 or sum(tensor.nbytes for tensor in tensors.values()) <= limit

    expected = load_file(whole / "model.safetensors")
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in expected.values())
    for name, tensor in expected.items():
        assert torch.equal(shards[places[name]][name].float(), tensor.float())
        assert places[name] == places[name.removesuffix("_scale")]
    ours = oracle.our_logprobs(folder, oracle.DOCUMENTS)
    assert torch.equal(ours, oracle.our_logprobs(whole, oracle.DOCUMENTS))
    if not flags:
        oracle.assert_same_model(folder, oracle.load(folder))


@pytest.mark.parametrize(
    ("family", "fields", "left"),
    [
        ("llama", {}, ()),
        ("llama", {"num_key_value_heads": 1}, ("q_proj", "k_proj", "v_proj")),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}, ()),
    ],
)
def test_transformers_loads_fp8_blocks(
    family: str, fields: dict[str, int], left: tuple[str, ...], tmp_path: Path
) -> None:
    model = saved(tmp_path / "model", family, **WHOLE_BLOCKS, **fields)
    folder = tmp_path / "blocks"
    result = attempt("export", "--checkpoint", model, "--output-dir", folder, "--quantize", "fp8-block")
    assert ("stay in bf16" in result.stderr) == bool(left)
    ignored = json.loads((folder / "config.json").read_text())["quantization_config"][
        "modules_to_not_convert"
    ]
    stored = load_file(folder / "model.safetensors")
    for name, weight in load_file(model / "model.safetensors").items():
        if "_proj" not in name or name.split(".")[-2] in left:
            assert torch.equal(stored[name], weight.bfloat16())
            assert (name.removesuffix(".weight") in ignored) == (weight.ndim == 2 and "embed" not in name)
            continue
        blocks = weight.view(-1, 128, weight.shape[1] // 128, 128)
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        assert torch.equal(stored[name + "_scale_inv"], scales[:, 0, :, 0])
        assert torch.equal(
            stored[name].float(), (blocks / scales).to(torch.float8_e4m3fn).float().view_as(weight)
        )
    # Beside a GPU, transformers would otherwise download a kernel that also rounds the activations.
    widened = FineGrainedFP8Config(dequantize=True)
    oracle.assert_same_model(folder, oracle.load(folder, quantization_config=widened))


def test_blocks_that_fit_nothing_are_refused(tmp_path: Path) -> None:
    flags = ("--output-dir", tmp_path / "out", "--quantize", "fp8-block")
    assert "use --quantize fp8" in refusal("export", "--checkpoint", saved(tmp_path / "dense"), *flags)
    routed = saved(tmp_path / "routed", "mixtral", **WHOLE_BLOCKS | {"intermediate_size": 72})
    assert "cannot hold the experts" in refusal("export", "--checkpoint", routed, *flags)
    assert not (tmp_path / "out").exists()


def test_the_report_agrees_with_eval(trained_run: Path, unseen_english: Path, tmp_path: Path) -> None:
    folder = tmp_path / "fp8"
    scoring = ("--data", unseen_english, "--limit", 50)
    report = tonic(
        "export", "--checkpoint", trained_run, "--output-dir", folder, "--quantize", "fp8", *scoring
    )
    rows = {row[0]: row[1:] for row in map(str.split, report.splitlines())}
    models = (trained_run / "latest", folder)
    perplexities = [
        f"{json.loads(tonic('eval', model, *scoring, '--json'))['perplexity']:.3f}" for model in models
    ]
    assert rows["perplexity"][:2] == perplexities
    before, after = ((model / "model.safetensors").stat().st_size for model in models)
    assert rows["size"][-1] == f"{after / before - 1:+.1%}"
    card = (folder / "README.md").read_text()
    assert all(text in card for text in (*perplexities, "`unseen.jsonl`", "`english.jsonl`"))
    assert str(trained_run.parent) not in card


def test_the_size_before_leaves_out_files_that_are_not_read(
    bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    """Mistral's repositories hold their weights a second time, under this name."""
    model = shutil.copytree(bf16_export, tmp_path / "model")
    shutil.copy(model / "model.safetensors", model / "consolidated.safetensors")
    scoring = ("--data", unseen_english, "--limit", 1)
    report = tonic("export", "--checkpoint", model, "--output-dir", tmp_path / "out", *scoring)
    assert next(row for row in report.splitlines() if row.startswith("size")).endswith("+0.0%")


def test_bad_data_leaves_no_export(trained_run: Path, tmp_path: Path) -> None:
    flags = ("--checkpoint", trained_run, "--output-dir", tmp_path / "out")
    assert "absent.txt" in refusal("export", *flags, "--data", tmp_path / "absent.txt")
    assert "--max-shard-size" in refusal("export", *flags, "--max-shard-size", "0")
    assert not any(tmp_path.iterdir())


def test_a_mount_point_is_refused(bf16_export: Path, tmp_path: Path) -> None:
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(tmp_path)]
    if subprocess.run([*mounted, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("this user may not mount in a namespace")
    words = command("export", "--checkpoint", bf16_export, "--output-dir", tmp_path)
    result = subprocess.run([*mounted, *words], capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "a mount point" in result.stderr


def test_a_folder_that_cannot_be_written_or_replaced_is_refused(bf16_export: Path, tmp_path: Path) -> None:
    here = attempt("export", "--checkpoint", bf16_export, "--output-dir", ".", cwd=tmp_path)
    assert "is the current folder" in here.stderr
    (tmp_path / "file").touch()
    error = refusal("export", "--checkpoint", bf16_export, "--output-dir", tmp_path / "file/out")
    assert f"cannot create {tmp_path}/file: " in error


def test_a_missing_tokenizer_is_reported(tmp_path: Path) -> None:
    result = attempt("export", "--checkpoint", saved(tmp_path / "model"), "--output-dir", tmp_path / "out")
    assert result.returncode == 0
    assert "has no tokenizer.json" in result.stderr
