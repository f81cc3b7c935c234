"""A run outlives damaged files, a lost terminal and a full disk, and can be made longer."""

import json
import math
import os
import pty
import random
import shlex
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Any

import pytest

from harness import ROOT, attempt, command, contents, export, metrics, refusal, skip_unless_ci, tonic
from serving import wait_until
from stopping import frozen_when, steps_logged

DATA = ROOT / "tests/released/data"
SHAPE = {"vocab_size": 320, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2}
STEPS = 40


def training(run: Path, *flags: object, steps: int | None = STEPS) -> tuple[object, ...]:
    """A checkpoint of this model takes about 160 kB."""
    config = run.parent / "model.yaml"
    config.write_text(
        json.dumps({"preset": "tiny", "model": SHAPE, "training": {"lr": 1e-2, "held_out": 0.1}})
    )
    return (
        *("train", "--config", config, "--data", DATA / "log", "--output-dir", run, "--seq-len", 32),
        *("--sample-tokens", 0, "--threads", 1, *flags),
        *(("--steps", steps) if steps else ()),
    )


def said_by(*arguments: object) -> str:
    result = attempt(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stderr


def kill_after(step: int, run: Path, arguments: tuple[object, ...]) -> None:
    with frozen_when(arguments, lambda: steps_logged(run) > step):
        pass


def checkpoints(run: Path) -> list[int]:
    return sorted(int(path.name[5:]) for path in run.glob("step-??????"))


def figures(run: Path, key: str) -> list[Any]:
    return [line[key] for line in metrics(run)]


def copy(run: Path, tmp_path: Path, name: str = "run") -> Path:
    return shutil.copytree(run, tmp_path / name, symlinks=True)


def zero_the_middle(file: Path) -> None:
    with file.open("r+b") as stream:
        stream.seek(file.stat().st_size // 2)
        stream.write(bytes(64))


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory: pytest.TempPathFactory) -> Path:
    run = tmp_path_factory.mktemp("unbroken") / "run"
    tonic(*training(run))
    return run


@pytest.fixture(scope="module")
def killed(tmp_path_factory: pytest.TempPathFactory) -> Path:
    run = tmp_path_factory.mktemp("killed") / "run"
    kill_after(21, run, training(run))
    assert checkpoints(run) == [10, 20]
    return run


@pytest.fixture(params=[1, 2])
def ranks(request: pytest.FixtureRequest) -> int:
    if request.param > 1 and shutil.which("mpirun") is None:
        skip_unless_ci("needs Open MPI: install Debian's openmpi-bin")
    return request.param


def test_fifty_damaged_files_change_no_bit(unbroken: Path, killed: Path, tmp_path: Path) -> None:
    """With two checkpoints, the loss of no one file has to be refused."""
    chance = random.Random(17)
    for trial in range(50):
        run = copy(chance.choice([killed, killed, unbroken]), tmp_path, f"run-{trial}")
        kinds: dict[str, list[Path]] = {}
        for path in sorted(run.rglob("*")):
            if path.is_symlink() or path.is_file():
                kinds.setdefault(path.name.split(".tfevents")[0], []).append(path)
        file = chance.choice(kinds[sorted(kinds)[trial % len(kinds)]])
        harm = "delete" if file.is_symlink() else chance.choice(["truncate", "zero", "delete"])
        if harm == "delete":
            file.unlink()
        else:
            data = file.read_bytes()
            at = chance.randrange(len(data))
            zeros = min(chance.choice([1, 100, len(data)]), len(data) - at)
            file.write_bytes(data[:at] + (bytes(zeros) + data[at + zeros :] if harm == "zero" else b""))

        case = f"{harm} {file}"
        result = attempt(*training(run))
        assert result.returncode == 0, f"{case}: {result.stderr}"
        ours, theirs = contents(run / "latest"), contents(unbroken / "latest")
        if (harm, file.name) == ("delete", "checksums.json"):  # Such a checkpoint is taken on trust.
            theirs = {name: data for name, data in theirs.items() if name in ours or name.name != file.name}
        assert ours == theirs, case
        assert json.loads((run / "run.json").read_text()) == json.loads((unbroken / "run.json").read_text())
        assert (run / "best").resolve().name == (unbroken / "best").resolve().name, case
        losses = [(line["step"], line["loss"]) for line in metrics(run)]
        whole = [(line["step"], line["loss"]) for line in metrics(unbroken)]
        assert losses == ([pair for pair in whole if pair in losses] if "metrics" in file.name else whole), (
            case
        )


def test_zeroed_weights_are_found_and_set_aside(ranks: int, tmp_path: Path) -> None:
    run = tmp_path / "run"
    arguments = training(run, "--devices", ranks, "--save-every", 2, steps=4)
    tonic(*arguments)
    sound = contents(run / "latest")
    zero_the_middle(run / "latest/model.safetensors")
    damaged = contents(run / "latest")

    said = said_by(*arguments)
    assert "step-000004/model.safetensors has changed since it was saved" in said
    assert "Resuming after step 2" in said
    assert contents(run / "latest") == sound
    assert contents(run / "step-000004.damaged") == damaged


def test_with_no_sound_checkpoint_nothing_is_touched(killed: Path, tmp_path: Path) -> None:
    run = copy(killed, tmp_path)
    for checkpoint in run.glob("step-*"):
        zero_the_middle(checkpoint / "training/optimizer.safetensors")
    before = contents(run)
    assert "step-000020/training/optimizer.safetensors has changed" in refusal(*training(run))
    assert contents(run) == before


def test_damaged_weights_are_no_model(unbroken: Path, tmp_path: Path) -> None:
    run = copy(unbroken, tmp_path)
    (run / "latest/chat_template.jinja").write_text("{{ messages[0].content }}")
    zero_the_middle(run / "latest/training/optimizer.safetensors")
    export(run, tmp_path / "edited")

    zero_the_middle(run / "latest/model.safetensors")
    for arguments in [
        ("export", "--checkpoint", run, "--output-dir", tmp_path / "out"),
        ("eval", run, "--data", DATA / "notes.jsonl"),
        ("train", "--model", run, "--data", DATA / "notes.jsonl", "--output-dir", tmp_path / "out"),
    ]:
        assert "model.safetensors has changed since it was saved" in refusal(*arguments)
    assert not (tmp_path / "out").exists()
    (run / "latest/training/checksums.json").unlink()
    export(run, tmp_path / "out")


def test_an_adapter_whose_base_has_moved_is_not_damaged(unbroken: Path, tmp_path: Path) -> None:
    base, run = export(unbroken, tmp_path / "base"), tmp_path / "run"
    flags = ("--lora", 2, "--data", DATA / "notes.jsonl", "--output-dir", run, "--seq-len", 32)
    tonic("train", "--model", base, *flags, "--steps", 2)
    moved, config = base.rename(tmp_path / "moved"), run / "latest/adapter_config.json"
    config.write_text(config.read_text().replace(str(base), str(moved)))
    assert "Resuming after step 2" in said_by("train", "--model", moved, *flags, "--steps", 3)
    (run / "latest/adapter_config.json").unlink()
    assert "step-000003.damaged" in said_by("train", "--model", moved, *flags, "--steps", 3)


def test_a_lost_terminal_saves_first(ranks: int, tmp_path: Path) -> None:
    """The kernel sends one SIGHUP and the shell another, and from then on nothing can be printed."""
    run = tmp_path / "run"
    arguments = command(*training(run, "--devices", ranks, "--eval-every", 10**6, steps=10**6))
    screen, terminal = pty.openpty()
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    with subprocess.Popen(["setsid", "--ctty", *arguments], **streams) as process:
        try:
            os.close(terminal)
            wait_until(lambda: steps_logged(run) > 0)
            os.close(screen)
            process.send_signal(signal.SIGHUP)
            assert process.wait(timeout=60) == 128 + signal.SIGHUP
        finally:
            process.kill()
    assert checkpoints(run) == [steps_logged(run)]
    assert "<b>Stopped</b>" in (run / "report.html").read_text()


def test_under_nohup_it_trains_on(ranks: int, tmp_path: Path) -> None:
    run = tmp_path / "run"
    with subprocess.Popen(["nohup", *command(*training(run, "--devices", ranks, steps=10**6))]) as process:
        try:
            wait_until(lambda: steps_logged(run) > 0)
            process.send_signal(signal.SIGHUP)
            before = steps_logged(run)
            wait_until(lambda: steps_logged(run) > before + 20)
            process.terminate()
            assert process.wait(timeout=60) == 128 + signal.SIGTERM
        finally:
            process.kill()


def on_a_disk_of(kibibytes: int, folder: Path, script: str) -> subprocess.CompletedProcess[str]:
    """The disk exists only for the script, in a namespace of its own."""
    folder.mkdir(exist_ok=True)
    mount = f"mount -t tmpfs -o size={kibibytes}k tmpfs {shlex.quote(str(folder))}"
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*private, mount], capture_output=True).returncode != 0:
        pytest.skip("needs user namespaces, to mount a small disk")
    return subprocess.run([*private, f"{mount} && {script}"], capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(("held_out", "needed"), [(0.1, 4), (0, 3)])
def test_a_disk_that_passes_the_check_is_enough(held_out: float, needed: int, tmp_path: Path) -> None:
    run = tmp_path / "run"
    script = shlex.join(command(*training(run, "--save-every", 3, "--keep", 3, "--held-out", held_out)))
    outcomes = set()
    for kibibytes in range(100, 1300, 50):
        result = on_a_disk_of(kibibytes, run, script)
        outcomes.add(result.returncode)
        if result.returncode != 0:
            assert f"the run needs room for {needed} checkpoints" in result.stderr
            assert "step 1" not in result.stderr
    assert outcomes == {0, 1}


def test_more_checkpoints_than_any_disk_holds_are_refused(tmp_path: Path) -> None:
    run = tmp_path / "run"
    assert "lower --keep" in refusal(*training(run, "--save-every", 1, "--keep", 10**9, steps=10**9))
    assert not run.exists()


def test_logs_that_cannot_be_written_end_no_run(unbroken: Path, killed: Path, tmp_path: Path) -> None:
    run = copy(killed, tmp_path)
    shutil.rmtree(run / "tensorboard")
    (run / "tensorboard").touch()
    (run / "report.html").unlink()
    (run / "report.html").mkdir()
    (run / "metrics.jsonl").unlink()
    (run / "metrics.jsonl").symlink_to("/dev/full")
    said = said_by(*training(run))
    for name in ("metrics.jsonl", "tensorboard", "report.html"):
        assert said.count(f"{name} falls behind") == 1
    assert contents(run / "latest") == contents(unbroken / "latest")


def test_metrics_catch_up_once_they_can_be_written(unbroken: Path, tmp_path: Path) -> None:
    run = tmp_path / "run"
    with frozen_when(training(run), (run / "run.json").exists):
        pass
    log = run / "metrics.jsonl"
    log.unlink(missing_ok=True)
    log.symlink_to("/dev/full")
    with frozen_when(training(run), (run / "step-000010").exists) as process:
        log.unlink()
        process.send_signal(signal.SIGCONT)
        assert "metrics.jsonl falls behind" in process.communicate()[1]
    assert figures(run, "loss") == figures(unbroken, "loss")


def test_resuming_prunes_before_its_first_step(tmp_path: Path) -> None:
    run = tmp_path / "run"
    kill_after(21, run, training(run, "--save-every", 5, "--keep", 9))
    assert checkpoints(run) == [5, 10, 15, 20]
    (run / "metrics.jsonl").unlink()
    kill_after(0, run, training(run, "--keep", 1))
    assert checkpoints(run) == [20]


def test_a_setting_newer_than_the_run_is_no_difference_while_neutral(killed: Path, tmp_path: Path) -> None:
    run = copy(killed, tmp_path)
    stored = json.loads((run / "run.json").read_text())
    for key in ("z_loss", "optimizer_state", "mlp_bias"):
        del stored["definition"][key]
    (run / "run.json").write_text(json.dumps(stored))
    assert "whose z_loss" in refusal(*training(run, "--z-loss", 1e-4))
    assert "Resuming after step 20" in said_by(*training(run))


@pytest.mark.parametrize(("schedule", "last"), [("linear", 0.1), ("constant", 1)])
def test_straight_schedules(schedule: str, last: float, tmp_path: Path) -> None:
    tonic(*training(tmp_path / "run", "--schedule", schedule, "--warmup-steps", 2, steps=6))
    shares = [0.5, *(1 + (last - 1) * step / 4 for step in range(5))]
    assert figures(tmp_path / "run", "lr") == pytest.approx([1e-2 * share for share in shares])


def test_a_finished_run_trains_for_longer(unbroken: Path, tmp_path: Path) -> None:
    run = copy(unbroken, tmp_path)
    assert "steps is 40 and not 30" in refusal(*training(run, steps=30))
    assert "Extended from 40 to 100 steps after step 40" in said_by(*training(run, "--keep", 1, steps=100))
    assert metrics(run)[:STEPS] == metrics(unbroken)

    rates = figures(run, "lr")
    cosine = [1e-2 * (0.1 + 0.45 * (1 + math.cos(math.pi * (step - 4) / 96))) for step in range(44, 101)]
    assert rates[39] < rates[40] < rates[41] < rates[42] < rates[43]
    assert rates[43:] == pytest.approx(cosine)
    assert checkpoints(run)[:2] == checkpoints(unbroken), "an adapter may need one of these"
    for steps in (None, STEPS, 100):
        assert "Trained 100 steps" in tonic(*training(run, steps=steps))


def test_an_extended_run_resumes_exactly_from_any_checkpoint(killed: Path, tmp_path: Path) -> None:
    whole, broken = copy(killed, tmp_path, "whole"), copy(killed, tmp_path, "broken")
    tonic(*training(whole, steps=70))

    with frozen_when(training(broken, steps=70), lambda: "extensions" in (broken / "run.json").read_text()):
        pass
    zero_the_middle(broken / "step-000020/model.safetensors")  # It goes back to before it was extended.
    kill_after(45, broken, training(broken, steps=None))
    (broken / "run.json").unlink()
    assert "run.json is restored" in said_by(*training(broken, steps=None))
    assert figures(broken, "lr") == figures(whole, "lr")
    assert contents(broken / "latest") == contents(whole / "latest")


def test_extending_a_stable_rate_is_as_planning_the_longer_run(tmp_path: Path) -> None:
    flags = ("--schedule", "wsd", "--warmup-steps", 4)
    planned, extended = tmp_path / "planned", tmp_path / "extended"
    tonic(*training(planned, *flags, steps=60))
    kill_after(21, extended, training(extended, *flags))
    tonic(*training(extended, *flags, steps=60))
    assert figures(extended, "loss") == figures(planned, "loss")


def test_only_a_checkpoint_that_will_stay_can_be_an_adapters_base(unbroken: Path, tmp_path: Path) -> None:
    run = copy(unbroken, tmp_path)
    kill_after(70, run, training(run, "--save-every", 10, steps=1000))
    flags = ("--lora", 2, "--data", DATA / "notes.jsonl", "--output-dir", tmp_path / "lora", "--steps", 1)
    assert "may yet remove" in refusal("train", "--model", run, *flags)
    tonic("train", "--model", run / f"step-{STEPS:06}", *flags)
