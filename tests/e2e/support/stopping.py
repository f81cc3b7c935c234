"""Catching a training run at a chosen moment."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import command


@contextmanager
def frozen_when(
    arguments: tuple[object, ...], ready: Callable[[], bool], **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Lets a trainer run a millisecond at a time, and holds it stopped as soon as `ready` is true."""
    with subprocess.Popen(command(*arguments), text=True, **{"stderr": subprocess.PIPE} | options) as process:
        try:
            while True:
                process.send_signal(signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]), "the trainer ended first"
                if ready():
                    break
                process.send_signal(signal.SIGCONT)
                time.sleep(0.001)
            yield process
        finally:
            process.kill()


def steps_logged(run: Path) -> int:
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0
