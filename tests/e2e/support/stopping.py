"""Catching a training run at a chosen moment."""

import fcntl
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from harness import command


@contextmanager
def stopped_by_its_writes(pid: int, folder: Path) -> Iterator[None]:
    """Has the kernel stop a process at each change in a folder, so it cannot run ahead on a busy machine."""
    folder.mkdir(parents=True, exist_ok=True)
    watch = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some sandboxes lack dnotify.
            fcntl.fcntl(watch, fcntl.F_SETOWN, pid)
            fcntl.fcntl(watch, fcntl.F_SETSIG, signal.SIGSTOP)
            fcntl.fcntl(watch, fcntl.F_NOTIFY, fcntl.DN_MODIFY | fcntl.DN_RENAME | fcntl.DN_MULTISHOT)
        yield
    finally:
        os.close(watch)


@contextmanager
def frozen_when(
    arguments: tuple[object, ...], ready: Callable[[], bool], **options: Any
) -> Iterator[subprocess.Popen[str]]:
    """Lets a trainer run for a millisecond or one write at a time, and holds it once `ready` is true."""
    run = Path(str(arguments[arguments.index("--output-dir") + 1]))
    with subprocess.Popen(command(*arguments), text=True, **{"stderr": subprocess.PIPE} | options) as process:
        try:
            with stopped_by_its_writes(process.pid, run):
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
