"""The command line: its reports, and one clear error for each kind of bad input."""

import json
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import DEVICE, MICRO, ROOT, TONIC, refusal, tonic

# About 2.5 trillion parameters.
TOO_LARGE = {"hidden_size": 16384, "intermediate_size": 65536, "num_hidden_layers": 600}


def test_version_and_help() -> None:
    assert re.fullmatch(r"tonic \d+\.\d+\.\d+\n", tonic("--version"))
    assert "tonic train --config tiny" in tonic("--help")
    assert "--batch-size" in tonic("train", "--help")


@pytest.mark.parametrize(("step", "op"), [("prefill", "attention"), ("decode", "sample"), ("train", "adamw")])
def test_inspect_plans_a_model_without_loading_it(step: str, op: str) -> None:
    report = tonic("inspect", "llama-8b", "--pass", step)
    assert "8030261248" in report
    assert re.search(r"weights in memory +15\.0 GiB", report)
    assert re.search(rf"^{op} +\d+x\d+", report, re.MULTILINE)


def test_inspect_counts_mxfp4_experts_at_four_bits() -> None:
    assert re.search(r"weights in memory +1[23]\.\d GiB in bf16 with MXFP4", tonic("inspect", "gpt-oss-20b"))


def test_inspect_takes_the_precision_from_the_checkpoint(fp8_export: Path) -> None:
    assert " in fp8" in tonic("inspect", fp8_export)
    assert " in bf16" in tonic("inspect", fp8_export, "--dtype", "bf16")


def test_a_configuration_stands_for_a_model(tmp_path: Path) -> None:
    assert re.search(r"parameters +423552", tonic("inspect", shutil.copy(MICRO, tmp_path / "MICRO.YAML")))


def test_bench_train() -> None:
    size = ("--batch", 2, "--seq", 64, "--steps", 1)
    result = json.loads(tonic("bench", "train", "tiny", *size, "--json"))
    assert [result[key] for key in ("bench", "model", "batch", "seq")] == ["train", "tiny", 2, 64]
    flops_per_token = 6 * (4 * (2 * 256 * 32 * 12 + 3 * 256 * 512) + 256 * 1000) + 6 * 4 * 256 * 64
    assert result["tflops"] == pytest.approx(flops_per_token * result["tokens_s"] / 1e12, abs=1e-3)
    assert result["peak_gib"] > 18 * 2.6e6 / 2**30
    profile = tonic("bench", "train", "tiny", *size, "--profile")
    assert re.search(r"^linear_weight_grad +128x1024x256 +\S.* 4 ", profile, re.MULTILINE)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("missing.txt", None, "missing.txt"),
        ("empty.txt", b"", "empty.txt"),
        ("broken.jsonl", b'{"text": "fine"}\n{"text": \n', r"broken.jsonl.*\b2\b"),
        ("latin1.txt", b"caf\xe9 au lait", "latin1.txt.*UTF-8"),
        ("range.jsonl", b'{"input_ids": [1, 1000]}\n', "range.jsonl.*1000"),
        ("no-targets.jsonl", b'{"input_ids": [1]}\n{"input_ids": [2]}\n', "no-targets.jsonl"),
        ("chat.jsonl", b'{"messages": [{"role": "user", "content": "Hi"}]}\n', "chat.jsonl"),
    ],
)
def test_bad_data(name: str, contents: bytes | None, message: str, tmp_path: Path) -> None:
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    error = refusal("train", "--config", MICRO, "--data", tmp_path / name, "--output-dir", tmp_path / "run")
    assert re.search(message, error)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--config"),
        ("--config huge", "huge is neither a file nor a preset"),
        ("--config tiny --model other", "--model"),
        ("--config tiny --arch gpt5", '--arch is "gpt5"'),
        ("--config tiny --steps 0", "--steps must be a whole number"),
        ("--config tiny --lr fast", "--lr must be a number"),
        ("--config tiny --seq-len 513", "context of 512"),
        ("--config tiny --device tpu", "--device"),
        ("--config tiny --dtype fp8 --device cpu", "--dtype fp8 trains only on a GPU"),
        ("--config tiny --dtype f32 --optimizer-state bf16", "does not go with --dtype f32"),
        ("--config tiny --optimizer sgd", '--optimizer: "sgd" is not supported'),
        ("--config tiny --weights 1,2", "--weights"),
        ("--config tiny --lora 8", "--lora adapts trained weights"),
        ("--config tiny --lora-alpha 8", "--lora-alpha needs --lora"),
        (
            "--config tiny --device cpu --threads 2 --max-memory 0.047 --optimizer adamw",
            "it would fit with --seq-len",
        ),
        ("--config tiny --max-memory 0.03", "it would fit with --optimizer-state bf16"),
        ("--config tiny --epochs 3 --steps 5", "--epochs rules out --steps"),
        ("--config tiny --rounds 3", "--rounds"),
    ],
)
def test_bad_flags(flags: str, message: str, unseen_english: Path, tmp_path: Path) -> None:
    assert message in refusal(
        "train", *flags.split(), "--data", unseen_english, "--output-dir", tmp_path / "run"
    )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [({"num_key_value_heads": 3}, "run.yaml: 8 attention heads"), (TOO_LARGE, r"needs [\d.]+ TiB of memory")],
)
def test_impossible_models(model: dict[str, int], message: str, unseen_english: Path, tmp_path: Path) -> None:
    config = tmp_path / "run.yaml"
    config.write_text(json.dumps({"preset": "tiny", "model": model}))
    error = refusal("train", "--config", config, "--data", unseen_english, "--output-dir", tmp_path / "run")
    assert re.search(message, error)
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_too_large_to_load(tmp_path: Path) -> None:
    """Its weights are a hole in a sparse file: 1 TiB that takes no space."""
    vocabulary, hidden = 2**24, 2**15
    layer = "model.layers.0."
    shapes = {"model.embed_tokens": [vocabulary, hidden], "model.norm": [hidden]}
    shapes |= {layer + name: [hidden] for name in ("input_layernorm", "post_attention_layernorm")}
    shapes |= {layer + name: [hidden, 2] for name in ("self_attn.o_proj", "mlp.down_proj")}
    shapes |= {layer + f"self_attn.{name}_proj": [2, hidden] for name in "qkv"}
    shapes |= {layer + f"mlp.{name}_proj": [2, hidden] for name in ("gate", "up")}
    header, end = {}, 0
    for name, shape in shapes.items():
        begin, end = end, end + 2 * math.prod(shape)
        header[name + ".weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [begin, end]}
    text = json.dumps(header).encode()
    (tmp_path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(tmp_path / "model.safetensors", 8 + len(text) + end)
    config = {"model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "head_dim": 2}
    config |= {"intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [1, 2]}\n')

    error = refusal("eval", tmp_path, "--data", tmp_path / "ids.jsonl")
    (tmp_path / "model.safetensors").unlink()
    assert "in bf16 needs 1.0 TiB of memory" in error


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_damaged_models(
    name: str, kept: float, bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    folder = shutil.copytree(bf16_export, tmp_path / "model")
    os.truncate(folder / name, int(kept * (folder / name).stat().st_size))
    assert str(folder / name) in refusal("eval", folder, "--data", unseen_english)
    assert str(folder / name) in refusal("export", "--checkpoint", folder, "--output-dir", tmp_path / "out")
    assert os.listdir(tmp_path) == ["model"]


def test_missing_models(tmp_path: Path) -> None:
    assert "absent" in refusal("inspect", tmp_path / "absent")
    assert "config.json: No such file" in refusal("inspect", tmp_path)
    assert "neither a model folder nor a preset" in refusal("inspect", "smal")


def test_pickles_are_never_opened(bf16_export: Path, tmp_path: Path) -> None:
    shutil.copy(bf16_export / "config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(b"PK")
    for model in (tmp_path, tmp_path / "pytorch_model.bin"):
        assert re.search(r"pytorch_model.bin is a PyTorch pickle.*save_pretrained", refusal("inspect", model))


def test_other_files_are_never_overwritten(trained_run: Path, unseen_english: Path, tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text("mine")
    assert "not an empty folder" in refusal("export", "--checkpoint", trained_run, "--output-dir", tmp_path)
    assert "not empty" in refusal(
        "train", "--config", MICRO, "--data", unseen_english, "--output-dir", tmp_path
    )
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


def test_the_pipeline_never_serves_an_earlier_runs_export(unseen_english: Path, tmp_path: Path) -> None:
    def pipeline(seed: str) -> subprocess.CompletedProcess[str]:
        words = [ROOT / "tools/pipeline.sh", "--config", MICRO, "--data", unseen_english, "--steps", "1"]
        words += ["--seed", seed, "--output-dir", tmp_path, "--device", DEVICE]
        return subprocess.run(words, env=os.environ | {"TONIC": str(TONIC)}, capture_output=True, text=True)

    assert pipeline("0").returncode == 0
    shutil.rmtree(tmp_path / "run")
    assert "fp8 already exists" in pipeline("1").stderr
