"""Drives Debian's headless Chromium through its DevTools pipe. It can reach nothing but loopback."""

import base64
import json
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import skip_unless_ci
from serving import wait_until

FLAGS = [
    "--remote-debugging-pipe",
    "--no-sandbox",  # It has none for root, as in a container.
    "--disable-gpu",
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1100,720",
]


class Tab:
    def __init__(self, browser: subprocess.Popen[bytes]) -> None:
        self.browser = browser
        self.errors: list[Any] = []  # Exceptions that the page's scripts did not catch.
        self._received = b""
        self._session: dict[str, str] = {}
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")

    def call(self, method: str, **params: object) -> Any:
        self.browser.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params, **self._session}).encode() + b"\0"
        )
        while "id" not in (message := self._receive()):
            if message["method"] == "Runtime.exceptionThrown":
                self.errors.append(message["params"])
        assert "result" in message, message
        return message["result"]

    def _receive(self) -> Any:
        while b"\0" not in self._received:
            block = self.browser.stdout.read(1 << 16)
            assert block, "the browser has exited"
            self._received += block
        message, self._received = self._received.split(b"\0", 1)
        return json.loads(message)

    def evaluate(self, script: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def texts(self, selector: str) -> Any:
        """Of the matching elements that are shown."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def wait_for(self, selector: str, text: str = "") -> None:
        wait_until(lambda: any(text in shown for shown in self.texts(selector)))

    def click(self, selector: str) -> None:
        box = self.evaluate(
            f"document.querySelector({json.dumps(selector)}).getBoundingClientRect().toJSON()"
        )
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind in ("mouseMoved", "mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def fill(self, selector: str, text: str) -> None:
        self.click(selector)
        self.evaluate("document.activeElement.select()")
        self.call("Input.insertText", text=text)

    def press_enter(self) -> None:
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key="Enter", windowsVirtualKeyCode=13, text="\r")

    def screenshot(self, path: Path) -> None:
        path.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextmanager
def browsing(profile: Path) -> Iterator[Tab]:
    program = shutil.which("chromium-headless-shell") or skip_unless_ci("needs chromium-headless-shell")
    on_its_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh"]
    arguments = [*on_its_pipes, program, *FLAGS, f"--user-data-dir={profile}"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as browser:
        try:
            yield Tab(browser)
        finally:
            browser.terminate()
