"""Runs `tonic serve` on a free port of loopback, with the standard library alone."""

import json
import re
import subprocess
import urllib.error
import urllib.request
from collections.abc import Iterator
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

    def call(self, path: str, body: object = None, **headers: str) -> tuple[int, Any]:
        """The status and the JSON of a POST, or of a GET if there is no body."""
        data = None if body is None else json.dumps(body).encode()
        try:
            with DIRECT.open(urllib.request.Request(self.url + path, data, headers), timeout=600) as reply:
                return reply.status, json.load(reply)
        except urllib.error.HTTPError as refusal:
            return refusal.code, json.load(refusal)

    def complete(self, **body: object) -> Any:
        """The first choice of a completion that must succeed."""
        status, reply = self.call("/v1/completions", body)
        assert status == 200, reply
        return reply["choices"][0]


@contextmanager
def serving(model: Path, *flags: object) -> Iterator[Server]:
    """Also checks that the server lives to the end, and then exits cleanly on SIGTERM."""
    arguments = command("serve", model, "--port", 0, *flags)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr is not None
            log = ""
            while not (ready := re.search(r"^Serving .* at (http://\S+)$", log, re.MULTILINE)):
                line = process.stderr.readline()
                assert line, log
                log += line
            yield Server(ready[1], process)
            process.terminate()
            assert process.wait(timeout=60) == 0, process.stderr.read()
            assert process.stderr.read() == "", "requests must leave nothing in the log"
        finally:
            process.kill()
