"""Starts and calls `tonic serve` for the scripts beside it."""

import re
import subprocess
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

TONIC = Path(__file__).resolve().parent.parent / "build/bin/tonic"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextmanager
def served(model: str, *flags: str, prepare: Callable[[], None] | None = None) -> Iterator[str]:
    """Gives the server's URL, on a free port of loopback. `prepare` runs in its process first."""
    command = [str(TONIC), "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=prepare) as server:
        try:
            log = ""
            for line in server.stderr or []:
                log += line
                if ready := re.match(r"Serving .* at (\S+)$", line):
                    yield ready[1]
                    return
            raise SystemExit(log)
        finally:
            server.terminate()
