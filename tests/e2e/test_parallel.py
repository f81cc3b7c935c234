"""Several ranks, under Open MPI on this machine, against one."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import oracle
from harness import (
    DEVICE,
    LOCAL_MPI,
    MICRO,
    attempt,
    command,
    export,
    metrics,
    refusal,
    skip_unless_ci,
    tonic,
    write_jsonl,
)
from serving import serving, wait_until
from test_adapters import pefts_adapter, train_on_chats, with_untrained_marks
from test_families import VARIANTS, give_mxfp4_experts

STEPS = 4
ONE_THREAD = ("--threads", 1)


@pytest.fixture(scope="module", autouse=True)
def local_mpi() -> Iterator[None]:
    if shutil.which("mpirun") is None:
        skip_unless_ci("needs Open MPI: install Debian's openmpi-bin")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOCAL_MPI.items():
            patch.setenv(name, value)
        yield


def mpirun(ranks: int, *words: object) -> str:
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", ranks]
    result = subprocess.run(
        ["mpirun", *map(str, [*options, *words])], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def text(passages: list[str], tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_jsonl(tmp_path_factory.mktemp("ranks") / "text.jsonl", ({"text": t} for t in passages[:150]))


def pretraining(text: Path, run: Path, *flags: object, steps: int = STEPS) -> tuple[object, ...]:
    """Seven sequences fall unevenly on two or four ranks, and those of two take two passes."""
    return (
        *("train", "--config", MICRO, "--data", text, "--output-dir", run, "--dtype", "f32", *ONE_THREAD),
        *("--steps", steps, "--batch-size", 7, "--micro-batch", 2, "--seq-len", 32, "--lr", 1e-3),
        *("--adam-eps", 1e-5, "--clip", 0.5, "--sample-tokens", 2, "--held-out", 0.04, *flags),
    )


@pytest.fixture(scope="module")
def alone(text: Path) -> Path:
    tonic(*pretraining(text, text.parent / "alone"))
    return text.parent / "alone"


def assert_same_run(run: Path, expected: Path, tolerance: float = 1e-5) -> None:
    """The same figures at each step, and the same tensors at the end, the optimizer's included."""
    for ours, theirs in zip(metrics(run), metrics(expected), strict=True):
        for figure in ("step", "tokens", "loss", "grad_norm", "held_out_loss"):
            assert ours.get(figure, 0) == pytest.approx(theirs.get(figure, 0), rel=tolerance), figure
    files = [file.relative_to(expected) for file in expected.glob("latest/**/*.safetensors")]
    assert len(files) == 2
    for file in files:
        ours, theirs = load_file(run / file), load_file(expected / file)
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            error = (ours[name].float() - tensor.float()).norm()
            assert error <= 10 * tolerance * tensor.float().norm(), name


@pytest.mark.parametrize("zero", range(4))
@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_train_as_one_does(ranks: int, zero: int, text: Path, alone: Path, tmp_path: Path) -> None:
    output = mpirun(ranks, *command(*pretraining(text, tmp_path, "--zero", zero)))
    assert output.count("Trained") == 1
    assert_same_run(tmp_path, alone)
    assert metrics(tmp_path)[-1]["samples"] == metrics(alone)[-1]["samples"]


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize("zero", range(4))
def test_nccl_with_one_rank(zero: int, text: Path, alone: Path, tmp_path: Path) -> None:
    tonic(*pretraining(text, tmp_path, "--collectives", "nccl", "--zero", zero))
    assert_same_run(tmp_path, alone)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_graphs_change_no_bit(text: Path, alone: Path, tmp_path: Path) -> None:
    assert "without graphs" in attempt(*pretraining(text, tmp_path, "--enforce-eager")).stderr
    assert_same_run(tmp_path, alone, tolerance=0)
    assert metrics(tmp_path)[-1]["samples"] == metrics(alone)[-1]["samples"]


# Three ranks divide few tensors evenly, and a batch of two leaves one of them with nothing to do.
METHODS = {
    "experts": ("olmoe", 2, 3, ["--recompute", "full"]),
    "experts in one pass": ("gpt_oss", 2, 1, ["--micro-batch", 4]),
    "muon": ("mixtral", 3, 1, ["--optimizer", "muon"]),
    "muon with sharded weights": ("llama/biases", 4, 3, ["--optimizer", "muon"]),
    "lora": ("llama", 2, 1, ["--lora", 4]),
    "lora with sharded weights": ("qwen3", 3, 3, ["--lora", 4]),
    "recurrent layers": ("qwen3_next", 3, 3, ["--optimizer", "muon"]),
    "layers' own inputs": ("gemma4_text", 2, 3, []),
    "an idle rank": ("gpt2", 3, 2, ["--batch-size", 2]),
}


def saved_model(variant: str, folder: Path, **fields: object) -> torch.nn.Module:
    model = oracle.random_model(variant.split("/")[0], **VARIANTS[variant] | fields)
    model.save_pretrained(folder)
    return model


def fine_tuning(folder: Path, run: str, *flags: object) -> tuple[object, ...]:
    data = oracle.write_ids(folder / "ids.jsonl", oracle.random_documents([20, 45, 9, 70] * 8))
    settings = {"--dtype": "f32", "--batch-size": 5, "--micro-batch": 1, "--lr": 1e-3, "--adam-eps": 1e-5}
    settings |= {"--steps": 3, "--seq-len": 32} | dict(zip(flags[::2], flags[1::2], strict=True))
    return (
        *("train", "--model", folder / "base", "--data", data, "--output-dir", folder / run, *ONE_THREAD),
        *(word for setting in settings.items() for word in setting),
    )


@pytest.mark.parametrize("method", METHODS)
def test_every_method_shards(method: str, tmp_path: Path) -> None:
    variant, ranks, zero, flags = METHODS[method]
    # These norm small vectors, so that at random weights each step would magnify the last one's roundings.
    damping = {"rms_norm_eps": 0.1} if variant in ("qwen3_next", "gemma4_text") else {}
    saved_model(variant, tmp_path / "base", **damping)
    tonic(*fine_tuning(tmp_path, "alone", *flags))
    tonic(*fine_tuning(tmp_path, "run", *flags, "--devices", ranks, "--zero", zero))
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(("tied", "zero"), [(True, 0), (False, 1), (False, 2), (True, 3), (False, 3)])
def test_token_rows_and_saved_modules_shard(tied: bool, zero: int, tmp_path: Path) -> None:
    """The run of tokens from 68 to 73 lies across two ranks' rows."""
    tokens = [200, 3, *range(68, 74)]
    pefts_adapter(tmp_path, tied, trainable_token_indices=tokens, modules_to_save=["norm", "down_proj"])
    for run, ranks in {"alone": (), "run": ("--devices", 3, "--zero", zero)}.items():
        words = fine_tuning(tmp_path, run, "--lora", 4, *ranks)
        tonic(*(tmp_path / "adapter" if word == tmp_path / "base" else word for word in words))
    assert_same_run(tmp_path / "run", tmp_path / "alone")


def test_ranks_learn_which_chat_tokens_are_untrained(bf16_export: Path, tmp_path: Path) -> None:
    with_untrained_marks(bf16_export, tmp_path / "base", tied=False)
    flags = ("--steps", 3, "--batch-size", 2, "--dtype", "f32", "--adam-eps", 1e-5, *ONE_THREAD)
    tonic(*train_on_chats(tmp_path / "base", tmp_path / "alone", *flags))
    tonic(*train_on_chats(tmp_path / "base", tmp_path / "run", *flags, "--devices", 2, "--zero", 3))
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    assert "trainable_token_indices" in (tmp_path / "run/latest/adapter_config.json").read_text()


@pytest.mark.parametrize(("state", "zero"), [("f32", 1), ("bf16", 3)])
def test_bf16_shards(state: str, zero: int, tmp_path: Path) -> None:
    saved_model("llama", tmp_path / "base")
    flags = ("--dtype", "bf16", "--optimizer-state", state)
    tonic(*fine_tuning(tmp_path, "alone", *flags))
    tonic(*fine_tuning(tmp_path, "run", *flags, "--devices", 2, "--zero", zero))
    for ours, theirs in zip(metrics(tmp_path / "run"), metrics(tmp_path / "alone"), strict=True):
        for figure in ("loss", "grad_norm"):
            assert ours[figure] == pytest.approx(theirs[figure], rel=2**-8)


def test_a_run_resumes_on_any_number_of_ranks(text: Path, alone: Path, tmp_path: Path) -> None:
    unbroken = tmp_path / "unbroken"
    tonic(*pretraining(text, unbroken, "--devices", 2, "--zero", 2, "--save-every", STEPS // 2))
    for ranks, zero in [(1, 0), (4, 3), (2, 2)]:
        run = shutil.copytree(unbroken, tmp_path / f"on-{ranks}", symlinks=True)
        shutil.rmtree((run / "latest").resolve())
        tonic(*pretraining(text, run, "--devices", ranks, "--zero", zero))
        assert_same_run(run, alone)
    assert_same_run(tmp_path / "on-2", unbroken, tolerance=0)


# One write, since the ranks share their output.
PEAK_OF_COMMAND = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
sys.stdout.write(f"{resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024} ")
"""


@pytest.mark.skipif(DEVICE != "cpu", reason="measures the host's memory")
def test_memory_falls_as_inspect_says(tmp_path: Path) -> None:
    """A rank holds a fixed amount beside what is planned, so it is the savings that are compared."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 16}
    saved_model("llama", tmp_path / "base", **shape)
    table = tonic("inspect", tmp_path / "base", "--devices", 4, "--seq", 32)
    planned = [float(size) for size in re.findall(r"^\d +\S+ MiB +(\S+) MiB", table, re.MULTILINE)]

    peaks = []
    for zero in range(4):
        arguments = fine_tuning(
            tmp_path, "run", "--dtype", "bf16", "--batch-size", 4, "--steps", 1, "--zero", zero
        )
        peaks.append(
            max(map(float, mpirun(4, sys.executable, "-c", PEAK_OF_COMMAND, *command(*arguments)).split()))
        )
        shutil.rmtree(tmp_path / "run")
    assert peaks == sorted(peaks, reverse=True)
    for peak, size in zip(peaks[1:], planned[1:], strict=True):
        assert peaks[0] - peak == pytest.approx(planned[0] - size, rel=0.1)


def children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for file in lists for child in file.read_text().split()]


def ranks_of(launcher: subprocess.Popen[str]) -> list[int]:
    (mpirun_pid,) = children(launcher.pid)
    return children(mpirun_pid)


def is_running(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@contextmanager
def endless_run(text: Path, run: Path, *flags: object) -> Iterator[subprocess.Popen[str]]:
    """Yields once it has saved a new checkpoint, and then checks that no rank outlives it."""
    arguments = command(
        *pretraining(text, run, "--devices", 2, "--zero", 3, "--save-every", 1, *flags, steps=10**6)
    )
    earlier = (run / "latest").resolve()
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as launcher:
        try:
            wait_until(lambda: (run / "latest").resolve() != earlier)
            ranks = ranks_of(launcher)
            yield launcher
            wait_until(lambda: not any(map(is_running, ranks)))
        finally:
            launcher.kill()


def test_a_job_ends_with_any_of_its_processes(text: Path, tmp_path: Path) -> None:
    for victim in range(2):
        with endless_run(text, tmp_path) as launcher:
            os.kill(ranks_of(launcher)[victim], signal.SIGKILL)
            assert "got signal 9" in launcher.communicate(timeout=30)[1]
            assert launcher.returncode != 0
    with endless_run(text, tmp_path) as launcher:
        launcher.kill()

    with endless_run(text, tmp_path) as launcher:
        launcher.send_signal(signal.SIGINT)
        log = launcher.communicate(timeout=30)[1]
        assert launcher.returncode == 128 + signal.SIGINT
    steps = [line["step"] for line in metrics(tmp_path)]
    assert steps == list(range(1, len(steps) + 1))
    assert "Resuming after step" in log
    assert f"Stopped and saved after step {steps[-1]}." in log


@pytest.mark.parametrize("victim", range(2))
def test_a_frozen_rank_is_named_and_ends_the_job(victim: int, text: Path, tmp_path: Path) -> None:
    with endless_run(text, tmp_path, "--rank-timeout", 9) as launcher:
        os.kill(ranks_of(launcher)[victim], signal.SIGSTOP)
        assert f"rank {victim} has been silent for 3 s" in launcher.communicate(timeout=60)[1]
        assert launcher.returncode == 1


def test_neither_an_idle_server_nor_a_suspended_one_has_hung(alone: Path) -> None:
    with serving(alone, *ONE_THREAD, "--tensor-parallel-size", 2, "--rank-timeout", 6) as server:
        ranks = ranks_of(server.process)
        time.sleep(7)
        for rank in ranks:
            os.kill(rank, signal.SIGSTOP)
        time.sleep(3)
        for rank in ranks:
            os.kill(rank, signal.SIGCONT)
        time.sleep(1)
        assert server.complete(prompt="The", max_tokens=2)["finish_reason"]


def test_a_local_job_listens_only_on_loopback(text: Path, tmp_path: Path) -> None:
    with endless_run(text, tmp_path) as launcher:
        job = [*children(launcher.pid), *ranks_of(launcher)]
        sockets = subprocess.run(["ss", "-Hltnp"], capture_output=True, text=True, check=True).stdout
        launcher.kill()
    ours = [line for line in sockets.splitlines() if any(f"pid={pid}," in line for pid in job)]
    hosts = {line.split()[3].rpartition(":")[0] for line in ours}
    assert hosts
    assert hosts <= {"127.0.0.1", "[::1]"}


def test_bad_input_gets_one_message(text: Path, alone: Path, tmp_path: Path) -> None:
    assert "missing.txt" in refusal(*pretraining(tmp_path / "missing.txt", tmp_path / "run", "--devices", 2))
    assert "each of 2 ranks" in refusal(
        *pretraining(text, tmp_path / "run", "--devices", 2, "--max-memory", 0.001)
    )
    assert "a GPU for each rank" in refusal(
        *pretraining(text, tmp_path / "run", "--devices", 2, "--collectives", "nccl", "--device", "cpu")
    )
    assert "4 heads" in refusal("serve", alone, "--port", 0, "--tensor-parallel-size", 3)
    assert not (tmp_path / "run").exists()


def test_inspect_plans_for_several_devices(tmp_path: Path) -> None:
    config = tmp_path / "adamw.yaml"
    config.write_text("version: 1\npreset: xlarge\ntraining: {optimizer: adamw}\n")
    report = tonic("inspect", config, "--devices", 8)
    parameters = int(re.search(r"^parameters +(\d+)", report, re.MULTILINE)[1])
    rows = re.findall(r"^\d +(\S+) GiB +\S+ GiB +\S+ GiB +(\S+) GiB", report, re.MULTILINE)
    held = [2 + 4 + 12, 2 + 4 + 12 / 8, 2 + (4 + 12) / 8, (2 + 4 + 12) / 8]
    tables = 2 * 50304 * 5120 / parameters  # The backward pass does not gather these again.
    sent = [4 + 4, 4 + 2, 4 + 2, 4 + 2 + 2 * (1 - tables)]
    for (state, traffic), bytes_held, bytes_sent in zip(rows, held, sent, strict=True):
        assert float(state) == pytest.approx(parameters * bytes_held / 2**30, rel=0.01)
        assert float(traffic) == pytest.approx(parameters * bytes_sent * 7 / 8 / 2**30, rel=0.01)

    # The preset's own optimizer is Muon, which leaves only the tables their second moments.
    unshared = re.search(r"^0 +(\S+) GiB", tonic("inspect", "xlarge", "--devices", 8), re.MULTILINE)[1]
    assert float(unshared) == pytest.approx(parameters * (14 + 4 * tables) / 2**30, rel=0.01)


# All but GPT-2 have two KV heads. Most of the feed-forward widths do not come out equal.
SERVED = {
    "llama/biases": (2, {}),
    "qwen3": (6, {}),
    "olmo2": (4, {"num_attention_heads": 4}),
    "gpt2": (3, {}),
    "olmoe": (2, {}),
    "gpt_oss": (4, {"intermediate_size": 160}),
    "qwen3_5_moe_text": (2, {}),
    "qwen3_next": (2, {}),
    "gemma4_text/experts": (2, {}),
}


def served_logprobs(model: Path, documents: list[list[int]], *flags: object) -> torch.Tensor:
    with serving(model, *ONE_THREAD, *flags) as server, ThreadPoolExecutor(len(documents)) as clients:
        choices = clients.map(
            lambda ids: server.complete(prompt=ids, max_tokens=0, echo=True, logprobs=0), documents
        )
        return torch.tensor(
            [value for choice in choices for value in choice["logprobs"]["token_logprobs"][1:]]
        )


@pytest.mark.parametrize("variant", SERVED)
def test_tensor_parallel_logits(variant: str, alone: Path, tmp_path: Path) -> None:
    ranks, fields = SERVED[variant]
    model = saved_model(variant, tmp_path, vocab_size=1000, **fields)
    shutil.copy(alone / "latest/tokenizer.json", tmp_path)
    if variant == "gpt_oss":
        give_mxfp4_experts(tmp_path, model)
    ours = served_logprobs(tmp_path, oracle.DOCUMENTS, "--dtype", "f32", "--tensor-parallel-size", ranks)
    assert oracle.relative_error(ours, oracle.logprobs(model, oracle.DOCUMENTS)) < 1e-5


@pytest.mark.parametrize("encoding", ["fp8", "fp8-block"])
def test_tensor_parallel_keeps_the_contract(encoding: str, alone: Path, tmp_path: Path) -> None:
    """A long prompt's sums take another way round the ranks than a single token's, and give the same bits."""
    fp8 = export(alone, tmp_path / "fp8", "--quantize", encoding)
    request = {"logprobs": 0, "ignore_eos": True, "return_token_ids": True, "echo": True}
    (prompt,) = oracle.random_documents([300])
    with serving(fp8, *ONE_THREAD, "--tensor-parallel-size", 4, "--no-enable-prefix-caching") as server:
        drawn = server.complete(prompt=prompt, max_tokens=8, seed=1, repetition_penalty=1.3, **request)
        ids = prompt + drawn["token_ids"]
        scored = server.complete(prompt=ids, max_tokens=0, **request)
    assert drawn["logprobs"]["token_logprobs"] == scored["logprobs"]["token_logprobs"]
    ours = torch.tensor(scored["logprobs"]["token_logprobs"][1:])
    assert oracle.relative_error(ours, oracle.our_logprobs(fp8, [ids])) < 2**-8


def test_tensor_parallel_generates(alone: Path) -> None:
    """The prompt is a word that means something to mpirun."""
    arguments = ("generate", alone, "--prompt", ":", "--max-tokens", 6, "--seed", 3, "--dtype", "f32")
    assert tonic(*arguments, *ONE_THREAD, "--tensor-parallel-size", 2) == tonic(*arguments)
