"""Training runs: that they learn, and that they survive being stopped."""

import html
import json
import math
import os
import pty
import random
import re
import resource
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import (
    DEVICE,
    MICRO,
    attempt,
    command,
    contents,
    metrics,
    parse_lines,
    refusal,
    tonic,
    write_jsonl,
)
from stopping import frozen_when

STEPS = 40


def score(model: Path, data: Path) -> dict[str, Any]:
    return json.loads(tonic("eval", model, "--data", data, "--json"))


def short_run(data: Path, run: Path, *flags: object) -> tuple[object, ...]:
    return (
        *("train", "--config", MICRO, "--data", data, "--output-dir", run),
        *("--steps", STEPS, "--batch-size", 2, "--seq-len", 64, *flags),
    )


def stop_after_first_step(data: Path, run: Path, stop: signal.Signals = signal.SIGINT) -> None:
    log = run / "metrics.jsonl"
    with frozen_when(short_run(data, run), lambda: log.exists() and log.stat().st_size > 0) as process:
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        assert re.search("Saving after this step.*Stopped and saved", process.communicate()[1], re.DOTALL)
        assert process.returncode == 128 + stop


def untimed(run: Path) -> list[dict[str, Any]]:
    return [line | dict.fromkeys(["tokens_s", "data_wait_s", "time"]) for line in metrics(run)]


def assert_resumes_exactly(data: Path, run: Path, unbroken: Path, *flags: object) -> None:
    result = attempt(*short_run(data, run, *flags))
    assert result.returncode == 0, result.stderr
    assert "Resuming after step" in result.stderr
    assert contents(run / "latest") == contents(unbroken / "latest")
    assert untimed(run) == untimed(unbroken)
    assert not list(run.glob(".*"))


@pytest.fixture(scope="module")
def unbroken(unseen_english: Path, tmp_path_factory: pytest.TempPathFactory) -> Path:
    run = tmp_path_factory.mktemp("unbroken") / "run"
    tonic(*short_run(unseen_english, run))
    return run


def test_it_learns_far_more_than_token_frequencies(trained_run: Path, unseen_english: Path) -> None:
    entropy = json.loads((trained_run / "run.json").read_text())["unigram_entropy"]
    lines = metrics(trained_run)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    assert all(line["tokens_s"] > 0 for line in lines)
    assert lines[0]["loss"] == pytest.approx(math.log(1000), abs=0.1)
    assert lines[-1]["held_out_loss"] < entropy - 1
    assert score(trained_run, unseen_english)["loss"] < entropy - 1


def test_eval_figures_agree_with_its_logprobs(bf16_export: Path, unseen_english: Path) -> None:
    lines = parse_lines(tonic("eval", bf16_export, "--data", unseen_english, "--logprobs"))
    logprobs = [value for line in lines for value in line["logprobs"][1:]]
    text_bytes = sum(len(record["text"].encode()) for record in parse_lines(unseen_english.read_text()))
    loss = -sum(logprobs) / len(logprobs)
    assert score(bf16_export, unseen_english) == pytest.approx(
        {
            "tokens": len(logprobs),
            "loss": loss,
            "perplexity": math.exp(loss),
            "bits_per_byte": -sum(logprobs) / math.log(2) / text_bytes,
        }
    )


def test_what_exports_cost(
    trained_run: Path, bf16_export: Path, fp8_export: Path, unseen_english: Path
) -> None:
    trained, bf16, fp8 = (score(model, unseen_english) for model in (trained_run, bf16_export, fp8_export))
    assert bf16 == trained
    assert fp8 != trained
    assert fp8["perplexity"] < 1.02 * trained["perplexity"]


def test_packed_documents_do_not_see_each_other(bf16_export: Path, tmp_path: Path) -> None:
    def riddle_after(recipe: str) -> Any:
        texts = [recipe, "What has keys but opens no door?"]
        data = write_jsonl(tmp_path / "pair.jsonl", ({"text": text} for text in texts))
        return parse_lines(tonic("eval", bf16_export, "--data", data, "--logprobs"))[1]

    assert riddle_after("Boil two eggs.") == riddle_after("Whisk the flour into the milk, then let it rest.")


def test_it_learns_to_stop(tmp_path: Path) -> None:
    words = ["red", "blue", "green", "black", "white", "brown", "pink", "grey", "gold", "teal"]
    data = write_jsonl(
        tmp_path / "answers.jsonl", ({"text": f"Colour {i}: {w}"} for i, w in enumerate(words))
    )
    run = tmp_path / "run"
    tonic("train", "--config", MICRO, "--data", data, "--output-dir", run, "--seq-len", 32)

    eos = json.loads((run / "latest/generation_config.json").read_text())["eos_token_id"]
    for line in parse_lines(tonic("eval", run, "--data", data, "--logprobs")):
        assert line["ids"][-1] in eos
        assert math.exp(line["logprobs"][-1]) > 0.9


def test_a_given_tokenizer_sets_the_vocabulary(
    bf16_export: Path, unseen_english: Path, tmp_path: Path
) -> None:
    tonic(*short_run(unseen_english, tmp_path, "--tokenizer", bf16_export, "--arch", "olmo2"))
    config = json.loads((tmp_path / "latest/config.json").read_text())
    assert (config["model_type"], config["vocab_size"]) == ("olmo2", 1024)
    assert (tmp_path / "latest/tokenizer.json").read_bytes() == (bf16_export / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_saves_first(
    stop: signal.Signals, unseen_english: Path, unbroken: Path, tmp_path: Path
) -> None:
    stop_after_first_step(unseen_english, tmp_path, stop)
    assert (tmp_path / "latest").resolve().name == f"step-{len(metrics(tmp_path)):06}"
    assert_resumes_exactly(unseen_english, tmp_path, unbroken, "--threads", 1, "--recompute", "full")


def test_ctrl_c_saves_though_it_ends_the_reader_of_the_log(unseen_english: Path, tmp_path: Path) -> None:
    """As in `tonic train 2>&1 | tee`. Each step evaluates, and so has something to say."""
    arguments = short_run(unseen_english, tmp_path, "--eval-every", 1)
    with frozen_when(arguments, (tmp_path / "latest").exists) as process:
        assert process.stderr
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        process.wait()
    assert "<b>Stopped</b>" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "latest").resolve().name == f"step-{len(metrics(tmp_path)):06}"


def test_a_run_within_its_data_folder_resumes(unseen_english: Path, unbroken: Path, tmp_path: Path) -> None:
    shutil.copy(unseen_english, tmp_path)
    stop_after_first_step(tmp_path, tmp_path / "run")
    assert_resumes_exactly(tmp_path, tmp_path / "run", unbroken)


METHODS = {
    "adamw": ("--optimizer", "adamw"),
    "lora": ("--lora", 4),
    "muon": ("--optimizer", "muon", "--schedule", "wsd", "--z-loss", 1e-4),
    "narrow": ("--optimizer-state", "bf16", "--dtype", "bf16" if DEVICE == "cpu" else "fp8"),
}


@pytest.mark.parametrize("method", METHODS)
def test_ten_kills_change_no_bit(
    method: str, passages: list[str], unseen_english: Path, bf16_export: Path, tmp_path: Path
) -> None:
    """Every other kill waits for a save. The second source is so small that it goes through many epochs."""
    few = write_jsonl(tmp_path / "few.jsonl", ({"text": text} for text in passages[300:310]))
    start = ("--model", bf16_export) if method == "lora" else ("--config", MICRO)

    def arguments(run: Path) -> tuple[object, ...]:
        return (
            *("train", *start, "--data", unseen_english, "--data", few, "--weights", "1,1"),
            *("--steps", 100, "--batch-size", 2, "--seq-len", 64, "--save-every", 7, "--output-dir", run),
            *METHODS[method],
        )

    unbroken, run = tmp_path / "unbroken", tmp_path / "run"
    tonic(*arguments(unbroken))
    log = run / "metrics.jsonl"
    chance = random.Random(method)
    for kill, step in enumerate(sorted(chance.sample(range(60), 10))):
        stale = set(run.glob(".step-*/*"))
        delays = iter(range(chance.randrange(20)))

        def is_time(kill: int = kill, step: int = step, stale: Any = stale, delays: Any = delays) -> bool:
            if not log.exists() or log.read_bytes().count(b"\n") < step:
                return False
            return bool(set(run.glob(".step-*/*")) - stale) if kill % 2 else next(delays, None) is None

        with frozen_when(arguments(run), is_time) as process:
            process.kill()

    assert "Resuming after step" in attempt(*arguments(run)).stderr
    for link in ("latest", "best"):
        assert contents(run / link) == contents(unbroken / link)
    assert untimed(run) == untimed(unbroken)
    assert sorted(os.listdir(run)) == sorted(os.listdir(unbroken))


def test_the_best_checkpoint_outlives_newer_ones(passages: list[str], tmp_path: Path) -> None:
    """The text is so short that the model soon knows it by heart, and does worse on what is held out."""
    data = write_jsonl(tmp_path / "few.jsonl", ({"text": text[:200]} for text in passages[:30]))
    run = tmp_path / "run"
    said = tonic(
        *("train", "--config", MICRO, "--data", data, "--output-dir", run, "--held-out", 0.3),
        *("--steps", 120, "--seq-len", 32, "--eval-every", 10, "--save-every", 40, "--keep", 1),
    )
    best = min(metrics(run), key=lambda line: line.get("held_out_loss", math.inf))["step"]
    assert best < 80
    assert f"after step {best}: {run}/best" in said
    assert (run / "best").resolve().name == f"step-{best:06}"
    assert sorted(path.name for path in run.glob("step-*")) == [f"step-{best:06}", "step-000120"]


def test_the_memory_estimate(unseen_english: Path, bf16_export: Path, tmp_path: Path) -> None:
    config, run = tmp_path / "wide.yaml", tmp_path / "run"
    config.write_text(json.dumps({"preset": "tiny", "model": {"vocab_size": 32_000}}))
    arguments = (
        *("train", "--config", config, "--tokenizer", bf16_export, "--data", unseen_english),
        *("--output-dir", run, "--batch-size", 1, "--device", "cpu"),
    )
    log = run / "metrics.jsonl"
    with frozen_when(arguments, lambda: log.exists() and log.stat().st_size > 0) as process:
        peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
        process.kill()
        estimate = re.search(r"([\d.]+) MiB of memory", process.communicate()[1])
    assert peak
    assert estimate
    assert float(estimate[1]) == pytest.approx(int(peak[1]) / 1024, rel=0.05)


def test_a_failed_save_keeps_the_old_checkpoint(unseen_english: Path, unbroken: Path, tmp_path: Path) -> None:
    stop_after_first_step(unseen_english, tmp_path)
    before = contents(tmp_path / "latest")
    result = attempt(
        *short_run(unseen_english, tmp_path, "--keep", 1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert result.returncode == 1
    assert "model.safetensors: File too large" in result.stderr
    assert contents(tmp_path / "latest") == before
    assert not list(tmp_path.glob(".*"))
    assert_resumes_exactly(unseen_english, tmp_path, unbroken)


def test_a_broken_record_far_into_the_data_saves_first(bf16_export: Path, tmp_path: Path) -> None:
    """With sixteen sources, each is read a mebibyte at a time."""
    chance = random.Random(0)
    records = [{"input_ids": chance.choices(range(900), k=513)} for _ in range(700)]
    long, short = (
        write_jsonl(tmp_path / "long.jsonl", records),
        write_jsonl(tmp_path / "s.jsonl", records[:1]),
    )
    long.write_text(long.read_text() + "{broken\n")
    config, run = tmp_path / "narrow.yaml", tmp_path / "run"
    model = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config.write_text(json.dumps({"preset": "tiny", "model": model}))
    arguments = (
        *("train", "--config", config, "--tokenizer", bf16_export, "--data", long),
        *("--data", short) * 15,
        *("--output-dir", run, "--seq-len", 32, "--batch-size", 64, "--held-out", 0, "--steps", 200),
    )
    result = attempt(*arguments)
    steps = len(metrics(run))
    assert result.returncode == 1
    assert re.search(rf"long.jsonl\D+701\b.*saved after step {steps}\)", result.stderr)
    assert (run / "latest").resolve().name == f"step-{steps:06}"
    assert "Trained 200 steps" in tonic(*arguments, "--skip-bad-records")


def test_two_processes_cannot_share_a_run(unseen_english: Path, tmp_path: Path) -> None:
    with frozen_when(short_run(unseen_english, tmp_path), (tmp_path / "run.json").exists):
        assert "another process is training" in refusal(*short_run(unseen_english, tmp_path))


def test_only_the_same_command_touches_a_run(
    unseen_english: Path, unbroken: Path, bf16_export: Path, tmp_path: Path
) -> None:
    before = contents(unbroken)
    edited = tmp_path / "edited.jsonl"
    edited.write_text(unseen_english.read_text().replace(" the ", " a ", 1))
    assert "whose data or tokenizer differs:" in refusal(*short_run(edited, unbroken))
    assert "lr is 0.005 and not 0.001" in refusal(*short_run(unseen_english, unbroken, "--lr", 0.001))
    for flags in [("--seed", 1), ("--arch", "olmo2"), ("--dtype", "f32"), ("--tokenizer", bf16_export)]:
        assert "holds a different run" in refusal(*short_run(unseen_english, unbroken, *flags))
    assert f"Trained {STEPS} steps" in tonic(*short_run(unseen_english, unbroken))
    assert contents(unbroken) == before


def test_a_diverging_run_stops(unseen_english: Path, tmp_path: Path) -> None:
    flags = ("--lr", 100, "--weight-decay", 100, "--eval-every", STEPS)  # A best loss would be saved.
    result = attempt(*short_run(unseen_english, tmp_path, *flags))
    assert result.returncode == 1
    assert "not finite in 10 steps in a row" in result.stderr
    assert all(line["skipped"] for line in metrics(tmp_path)[-10:])
    assert "not finite in 10 steps in a row" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "latest").exists()


def test_tensorboard_shows_each_step_once(unseen_english: Path, english: Path, tmp_path: Path) -> None:
    """The steps between a checkpoint and a kill are taken twice."""
    arguments = short_run(unseen_english, tmp_path, "--data", english, "--weights", "1,1", "--eval-every", 20)
    log = tmp_path / "metrics.jsonl"
    with frozen_when(arguments, lambda: log.exists() and log.read_bytes().count(b"\n") > 22) as process:
        process.kill()
    tonic(*arguments)

    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    lines = metrics(tmp_path)
    for key in ("loss", "lr", "grad_norm"):
        assert [event.step for event in events.Scalars(f"train/{key}")] == list(range(1, STEPS + 1))
        assert [event.value for event in events.Scalars(f"train/{key}")] == pytest.approx(
            [line[key] for line in lines]
        )
    last = lines[-1]
    assert events.Scalars("held_out/loss")[-1].value == pytest.approx(sum(last["source_losses"]) / 2)
    assert events.Scalars(f"held_out/2: {english}")[-1].value == pytest.approx(last["source_losses"][1])
    [shown] = events.Tensors("samples/2")[-1].tensor_proto.string_val
    assert shown.decode().split() == "".join(last["samples"][1].values()).split()


def test_samples_change_nothing_and_stay_text(unseen_english: Path, unbroken: Path, tmp_path: Path) -> None:
    prompt = "</pre><script>alert('&')</script>"
    tonic(*short_run(unseen_english, tmp_path, "--sample-prompt", prompt, "--sample-tokens", 5))
    assert contents(tmp_path / "latest") == contents(unbroken / "latest")
    assert [sample["prompt"] for sample in metrics(tmp_path)[-1]["samples"]] == [prompt]
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert prompt in html.unescape(page)
    assert f"<b>Finished</b> at step {STEPS} of {STEPS}" in page


def test_progress_is_a_bar_only_on_a_terminal(unseen_english: Path, tmp_path: Path) -> None:
    plain = attempt(*short_run(unseen_english, tmp_path / "plain")).stderr
    assert f"step {STEPS}/{STEPS}  loss" in plain
    assert "\033" not in plain

    screen, terminal = pty.openpty()
    shown = b""
    with subprocess.Popen(command(*short_run(unseen_english, tmp_path / "bar")), stderr=terminal):
        os.close(terminal)
        with suppress(OSError):  # How a terminal's end shows on Linux.
            while chunk := os.read(screen, 4096):
                shown += chunk
    os.close(screen)
    assert f"\r[{'#' * 16}] {STEPS}/{STEPS}  loss" in shown.decode()
    assert "tokens/s  0s left" in shown.decode()
