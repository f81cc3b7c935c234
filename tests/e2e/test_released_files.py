"""What the first release stored opens whole. released_files.py tells how tests/released was made."""

import json
import shutil
from pathlib import Path

import pytest

from harness import ROOT, attempt, export, refusal, tonic
from released_files import MODELS, RUNS, curve, scores, training

RELEASED = ROOT / "tests/released"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())

# Devices round differently. The pretraining is in bf16, and the rest in f32.
LOSS_TOLERANCE = {"pretraining": 2e-2, "full": 1e-4, "lora": 1e-4}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released", symlinks=True))


def assert_scores_as_released(model: str, expected: str) -> None:
    for ours, theirs in zip(scores(model), EXPECTED["scores"][expected], strict=True):
        assert ours["ids"] == theirs["ids"]
        assert ours["logprobs"][1:] == pytest.approx(theirs["logprobs"][1:], abs=1e-4)


@pytest.mark.parametrize("kind", RUNS)
def test_an_unfinished_run_goes_on_with_the_same_rows(kind: str) -> None:
    result = attempt(*training(kind, f"unfinished-{kind}"))
    assert result.returncode == 0, result.stderr
    assert "Resuming after step" in result.stderr
    for ours, theirs in zip(curve(Path(f"unfinished-{kind}")), EXPECTED["curves"][kind], strict=True):
        assert ours.keys() == theirs.keys()
        for key in theirs:
            tolerance = LOSS_TOLERANCE[kind] if key.endswith("loss") else 1e-9
            assert ours[key] == pytest.approx(theirs[key], abs=tolerance), f"{key} at step {theirs['step']}"


@pytest.mark.parametrize("kind", ["pretraining", "lora"])
def test_a_finished_run_is_finished_and_can_be_extended(kind: str) -> None:
    run = Path(f"finished-{kind}")
    before = curve(run)
    assert f"Trained {len(before)} steps" in tonic(*training(kind, run.name))
    assert "holds a different run" in refusal(*training(kind, run.name), "--seed", 1)
    assert "Trained 100 steps" in tonic(*training(kind, run.name), "--steps", 100)
    assert curve(run)[: len(before)] == before


@pytest.mark.parametrize("model", MODELS)
def test_a_model_gives_the_same_log_probabilities(model: str) -> None:
    assert_scores_as_released(model, model)


def test_a_run_exports_the_same_weights() -> None:
    again = export(Path("finished-pretraining"), Path("again"))
    assert (again / "model.safetensors").read_bytes() == Path("export/model.safetensors").read_bytes()
    assert_scores_as_released("again", "export")


def test_an_adapter_still_knows_its_base() -> None:
    shutil.copy("unfinished-full/latest/model.safetensors", "export")
    assert "adapter" in refusal("eval", "adapter", "--data", "data/notes.jsonl")


def test_damage_that_shows_without_checksums_is_named() -> None:
    weights = Path("unfinished-pretraining/step-000020/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert str(weights) in refusal(*training("pretraining", "unfinished-pretraining"))
