"""A tiny model trains and decodes on the HIP back end as on the CPU. Small enough for the emulation."""

import subprocess
from pathlib import Path

import pytest

from harness import (
    DEVICE,
    LOCAL_MPI,
    MICRO,
    TONIC,
    attempt,
    command,
    export,
    metrics,
    parse_lines,
    tonic,
    write_jsonl,
)
from serving import serving

pytestmark = pytest.mark.skipif(DEVICE != "hip", reason="needs TONIC_DEVICE=hip")

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it goes home to sleep."
PROMPT = "The quick brown"

MOCKS = TONIC.parents[1] / "mock"
ROCM_7_0, ROCM_7_2 = "70051831", "70253211"  # As hipRuntimeGetVersion gives them.


@pytest.fixture(scope="module")
def runs(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    folder = tmp_path_factory.mktemp("hip")
    data = write_jsonl(folder / "data.jsonl", [{"text": SENTENCE}] * 2000)
    for device in ("cpu", "hip"):
        tonic(
            *("train", "--config", MICRO, "--data", data, "--output-dir", folder / device),
            *("--steps", 16, "--batch-size", 1, "--seq-len", 80, "--dtype", "bf16", "--device", device),
        )
    return {device: folder / device for device in ("cpu", "hip")}


def test_training_follows_the_cpu(runs: dict[str, Path]) -> None:
    cpu, hip = ([step["loss"] for step in metrics(run) if "loss" in step] for run in runs.values())
    assert hip == pytest.approx(cpu, rel=2**-6)
    assert hip[-1] < hip[0] / 2


@pytest.mark.parametrize("flags", [[], ["--quantize", "fp8"]], ids=["bf16", "fp8"])
def test_the_model_recites_its_text_with_the_trainers_bits(
    runs: dict[str, Path], flags: list[str], tmp_path: Path
) -> None:
    model = export(runs["hip"], tmp_path / "model", *flags)
    with serving(model, "--max-num-seqs", 2, "--kv-cache-tokens", 512) as server:
        choice = server.complete(
            prompt=PROMPT, max_tokens=8, temperature=0, logprobs=0, return_token_ids=True
        )
    assert len(choice["token_ids"]) == 8
    assert SENTENCE.startswith(PROMPT + choice["text"])

    data = write_jsonl(
        tmp_path / "served.jsonl", [{"input_ids": choice["prompt_token_ids"] + choice["token_ids"]}]
    )
    (scored,) = parse_lines(tonic("eval", model, "--data", data, "--logprobs"))
    assert choice["logprobs"]["token_logprobs"] == scored["logprobs"][-8:]


def test_an_export_is_calibrated_and_runs_here(runs: dict[str, Path], tmp_path: Path) -> None:
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": SENTENCE}] * 4)
    flags = ("--format", "gguf", "--quantize", "q4_k_m", "--calibration", str(text))
    model = export(runs["hip"], tmp_path / "model", *flags)
    assert "in bf16\n" not in tonic("inspect", model)
    (ours,), (exact,) = (
        parse_lines(tonic("eval", model, "--data", text, "--limit", 1, "--json", *choice))
        for choice in ([], ["--device", "cpu", "--dtype", "f32"])
    )
    assert ours["loss"] == pytest.approx(exact["loss"], rel=2**-6)


def test_two_ranks_that_share_the_gpu_recite_it_too(runs: dict[str, Path]) -> None:
    """Unlike a CPU's, their exchanges pass through the host, and each step starts before the last ends."""
    flags = ("--max-num-seqs", 2, "--kv-cache-tokens", 512, "--tensor-parallel-size", 2)
    with serving(runs["hip"], *flags) as server:
        choice = server.complete(prompt=PROMPT, max_tokens=8, temperature=0, return_token_ids=True)
    assert len(choice["token_ids"]) == 8
    assert SENTENCE.startswith(PROMPT + choice["text"])


@pytest.fixture
def emulated_gpus(monkeypatch: pytest.MonkeyPatch) -> None:
    """Three of them, which a mock of RCCL joins."""
    if not (MOCKS / "librccl.so.1").exists():
        pytest.skip("needs the emulation, and its target mock_rccl")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(MOCKS))
    monkeypatch.setenv("TONIC_EMULATED_GPUS", "3")
    for name, value in LOCAL_MPI.items():
        monkeypatch.setenv(name, value)
    for name in ("NCCL_ALGO", "HSA_NO_SCRATCH_RECLAIM"):
        monkeypatch.delenv(name, raising=False)


def tuning(runs: dict[str, Path], run: Path, *flags: object) -> tuple[object, ...]:
    return (
        *("train", "--model", runs["cpu"], "--data", runs["cpu"].parent / "data.jsonl", "--output-dir", run),
        *("--steps", 3, "--batch-size", 4, "--micro-batch", 1, "--seq-len", 8, "--lr", 1e-3),
        *("--held-out", 0, "--sample-tokens", 0, *flags),
    )


def tuned(runs: dict[str, Path], run: Path, *flags: object) -> tuple[list[float], str]:
    """Each step's loss and gradient norm, and the log."""
    result = attempt(*tuning(runs, run, *flags))
    assert result.returncode == 0, result.stderr
    return [step[figure] for step in metrics(run) for figure in ("loss", "grad_norm")], result.stderr


@pytest.mark.usefixtures("emulated_gpus")
@pytest.mark.parametrize(("ranks", "zero"), [(2, 0), (2, 2), (3, 3)])
def test_rccl_sums_as_mpi_does(ranks: int, zero: int, runs: dict[str, Path], tmp_path: Path) -> None:
    """Three ranks have unequal shares, for which RCCL has no single call."""
    flags = ("--devices", ranks, "--zero", zero)
    figures, log = tuned(runs, tmp_path / "rccl", *flags)
    assert "joined by RCCL" in log
    assert log.count("NCCL_ALGO=^NVLS,NVLSTree\n") == ranks
    assert figures == pytest.approx(
        tuned(runs, tmp_path / "mpi", *flags, "--collectives", "mpi")[0], rel=2**-8
    )


@pytest.mark.usefixtures("emulated_gpus")
def test_rccl_serves_with_the_users_settings_though_one_rank_has_no_graphs(
    runs: dict[str, Path], monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    words = ("generate", runs["hip"], "--prompt", PROMPT, "--max-tokens", 6, "--temperature", 0)
    rank = ["-n", "1", *command(*words, "--tensor-parallel-size", 2)]
    faulty = ["-x", f"TONIC_EMULATED_HIP_VERSION={ROCM_7_2}", *rank]
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", *rank, ":", *faulty]
    result = subprocess.run(mpirun, capture_output=True, text=True, timeout=600)
    assert result.stdout == tonic(*words), result.stderr
    assert "without graphs" in result.stderr
    assert "NCCL_ALGO=Ring\n" in result.stderr


@pytest.mark.usefixtures("emulated_gpus")
def test_faulty_releases_of_rocm_give_the_same_bits(
    runs: dict[str, Path], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    """In a graph, 7.0 leaves stale bytes where a memset should clear ZeRO's gradients, and 7.2 goes wrong."""
    flags = ("--devices", 2, "--zero", 2)
    expected, log = tuned(runs, tmp_path / "eager", *flags, "--enforce-eager")
    assert "without graphs" in log
    for version in (ROCM_7_0, ROCM_7_2):
        monkeypatch.setenv("TONIC_EMULATED_HIP_VERSION", version)
        figures, log = tuned(runs, tmp_path / version, *flags)
        assert figures == expected
        assert ("without graphs" in log) == (version == ROCM_7_2)


@pytest.mark.usefixtures("emulated_gpus")
@pytest.mark.parametrize(
    ("fault", "message"), [("error", "rank 1: rccl failed: remote process"), ("hang", "no progress for 9 s")]
)
def test_an_exchange_that_never_ends_ends_the_job(
    fault: str, message: str, runs: dict[str, Path], tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("MOCK_RCCL_FAULT", str(tmp_path / fault))
    (tmp_path / fault).touch()
    result = attempt(*tuning(runs, tmp_path / "run", "--devices", 2, "--rank-timeout", 9))
    assert result.returncode == 1
    assert message in result.stderr
