"""Runs `tonic serve` on a free port of loopback, with the standard library alone."""

import json
import re
import subprocess
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import command

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen[str]
    log: str = ""  # What it wrote after "Serving", once it has ended.

    @property
    def port(self) -> int:
        return int(self.url.rsplit(":", 1)[1])

    def memory_mib(self, field: str = "VmRSS") -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) / 1024

    def open(self, path: str, body: object = None, method: str | None = None, **headers: str) -> Any:
        """The response, whatever its status, to a POST, or to a GET if there is no body."""
        data = None if body is None else json.dumps(body).encode()
        try:
            return DIRECT.open(
                urllib.request.Request(self.url + path, data, headers, method=method), timeout=600
            )
        except urllib.error.HTTPError as refusal:
            return refusal

    def call(self, path: str, body: object = None, **headers: str) -> tuple[int, Any]:
        """The status and the JSON of a response."""
        with self.open(path, body, **headers) as reply:
            return reply.status, json.load(reply)

    def complete(self, **body: object) -> Any:
        """The first choice of a completion that must succeed."""
        status, reply = self.call("/v1/completions", body)
        assert status == 200, reply
        return reply["choices"][0]

    def metric(self, name: str) -> float:
        """The sum over all labels."""
        with self.open("/metrics") as reply:
            values = re.findall(rf"^{name}{{.*}} (\S+)$", reply.read().decode(), re.MULTILINE)
        assert values, name
        return sum(map(float, values))


def raw_post(path: str, body: object) -> bytes:
    """A request whose response has no chunks, and ends with the connection."""
    text = json.dumps(body)
    return f"POST {path} HTTP/1.0\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@contextmanager
def serving(model: Path, *flags: object, **options: Any) -> Iterator[Server]:
    """Also checks that the server lives to the end, and then exits cleanly on SIGTERM.

    Nobody reads its log meanwhile, which must not hold it up.
    """
    arguments = command("serve", model, "--port", 0, *flags)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, **options) as process:
        try:
            assert process.stderr is not None
            log = ""
            while not (ready := re.search(r"^Serving .* at (http://\S+)$", log, re.MULTILINE)):
                line = process.stderr.readline()
                assert line, log
                log += line
            server = Server(ready[1], process)
            yield server
            process.terminate()
            server.log = process.communicate(timeout=60)[1]
            assert process.returncode == 0, server.log
        finally:
            process.kill()
