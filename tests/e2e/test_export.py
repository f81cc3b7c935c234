"""Shards, FP8 in blocks, and the report of what an export costs."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import FineGrainedFP8Config

import oracle
from harness import attempt, command, export, metrics, refusal, tonic, write_jsonl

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


def test_a_finished_run_gives_its_best_checkpoint(
    bf16_export: Path, passages: list[str], tmp_path: Path
) -> None:
    data, run = (
        write_jsonl(tmp_path / "few.jsonl", ({"text": text} for text in passages[:40])),
        tmp_path / "run",
    )
    overfit = ("--held-out", 0.3, "--steps", 60, "--lr", 5e-3, "--seq-len", 128, "--batch-size", 4)
    saves = ("--eval-every", 10, "--save-every", 10)
    tonic("train", "--model", bf16_export, "--data", data, *overfit, *saves, "--output-dir", run)
    losses = {line["step"]: line["held_out_loss"] for line in metrics(run) if "held_out_loss" in line}
    best = min((step for step in losses if step > 0), key=losses.get)
    assert best < 50

    def assert_exports(source: Path, step: int) -> str:
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        report = tonic("export", "--checkpoint", source, "--output-dir", tmp_path / "out")
        exported = load_file(tmp_path / "out/model.safetensors")
        for name, weight in load_file(run / f"step-{step:06}/model.safetensors").items():
            assert torch.equal(exported[name], weight.bfloat16())
        return report

    assert f"best checkpoint, with a held-out loss of {losses[best]:.3f} after step {best}" in assert_exports(
        run, best
    )
    assert "best checkpoint" not in assert_exports(run / "latest", 60)

    shutil.rmtree(run / "step-000060")
    (run / "latest").unlink()
    (run / "latest").symlink_to("step-000050")
    assert "best checkpoint" not in assert_exports(run, 50)


@pytest.mark.parametrize("damage", ["shrinks", "changes", "is removed"])
def test_a_source_that_changes_meanwhile_leaves_no_export(damage: str, tmp_path: Path) -> None:
    weights = saved(tmp_path / "model", vocab_size=40_000) / "model.safetensors"
    expected = (export(weights.parent, tmp_path / "expected") / weights.name).read_bytes()
    words = command("export", "--checkpoint", weights.parent, "--output-dir", tmp_path / "out")

    # The export runs a moment at a time, until it has begun to write.
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while not (begun := list(tmp_path.glob(".out.partial-*"))) and not (tmp_path / "out").exists():
            process.send_signal(signal.SIGCONT)
            time.sleep(1e-4)
            process.send_signal(signal.SIGSTOP)
            assert process.poll() is None
        too_late = not begun or any(begun[0].glob("*.json"))
        if damage == "shrinks":
            os.truncate(weights, 8192)
        elif damage == "changes":
            with weights.open("r+b") as file:
                file.seek(-4, os.SEEK_END)
                file.write(bytes(4))
        else:
            weights.unlink()
        process.send_signal(signal.SIGCONT)
        error = process.communicate()[1]
    if damage == "is removed" or (too_late and process.returncode == 0):
        assert (tmp_path / "out" / weights.name).read_bytes() == expected
    else:
        assert (process.returncode, error) == (1, f"tonic: {weights} changed while it was being read\n")
        assert {path.name for path in tmp_path.iterdir()} == {"model", "expected"}


def test_unknown_keys_of_the_configuration_are_carried(tmp_path: Path) -> None:
    model, run = saved(tmp_path / "model"), tmp_path / "run"
    kept = {"our_lab": {"trial": [1, 2]}, "initializer_range": 0.5, "use_cache": False}
    stale = {"_name_or_path": str(tmp_path), "auto_map": {"AutoModel": "code.Model"}, "dtype": "float16"}
    oracle.edit_config(model, **kept, **stale)
    data = oracle.write_ids(tmp_path / "ids.jsonl", oracle.DOCUMENTS)
    tonic("train", "--model", model, "--data", data, "--steps", 1, "--output-dir", run)
    for folder in (run / "latest", export(run, tmp_path / "export")):
        config = json.loads((folder / "config.json").read_text())
        assert kept.items() <= config.items()
        assert not stale.keys() & config.keys()
        assert oracle.load(folder).config.our_lab == kept["our_lab"]

    oracle.edit_config(model, is_causal=False)
    assert "is_causal" in refusal("inspect", model)


def test_rounding_spares_a_table_whose_rows_share_an_offset(tmp_path: Path) -> None:
    """GPT-2's has such columns, which bf16 would flatten."""
    model = oracle.random_model("gpt2")
    with torch.no_grad():
        model.transformer.wte.weight[:, :4] += 50
        model.transformer.wpe.weight[:, :4] -= 50
    model.save_pretrained(tmp_path / "model")
    exported = oracle.load(export(tmp_path / "model", tmp_path / "out"))
    ours, expected = (oracle.logprobs(each, oracle.DOCUMENTS) for each in (exported, model))
    assert oracle.relative_error(ours, expected) < 2**-8
