"""Drives Debian's headless Chromium through its DevTools pipe. It can reach nothing but loopback."""

import json
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness import skip_unless_ci
from serving import wait_until

# Loopback under another name. Browsers trust it no more than any other host on plain http.
PLAIN_HOST = "tonic.test"
CONTROL = 2
KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowRight": 39}

FLAGS = [
    "--remote-debugging-pipe",
    "--no-sandbox",  # It has none for root, as in a container.
    "--disable-gpu",
    "--disable-background-networking",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1100,720",
]


class Browser:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.process = process
        self.errors: list[Any] = []  # Exceptions that the pages' scripts did not catch.
        self.loads: Counter[str] = Counter()  # Of pages, in each tab's session.
        self._received = b""

    def call(self, method: str, session: str | None = None, **params: object) -> Any:
        request = {"id": 1, "method": method, "params": params} | ({"sessionId": session} if session else {})
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while "id" not in (message := self._receive()):
            if message["method"] == "Runtime.exceptionThrown":
                self.errors.append(message["params"])
            elif message["method"] == "Page.loadEventFired":
                self.loads[message["sessionId"]] += 1
        assert "result" in message, message
        return message["result"]

    def _receive(self) -> Any:
        while b"\0" not in self._received:
            block = self.process.stdout.read(1 << 16)
            assert block, "the browser has exited"
            self._received += block
        message, self._received = self._received.split(b"\0", 1)
        return json.loads(message)

    @contextmanager
    def profile(self) -> Iterator["Tab"]:
        """A tab with empty storage of its own."""
        context = self.call("Target.createBrowserContext")["browserContextId"]
        try:
            yield Tab(self, context)
        finally:
            self.call("Target.disposeBrowserContext", browserContextId=context)


class Tab:
    def __init__(self, browser: Browser, context: str) -> None:
        self._browser, self._context = browser, context
        target = browser.call("Target.createTarget", url="about:blank", browserContextId=context)
        self._session = browser.call("Target.attachToTarget", flatten=True, **target)["sessionId"]
        self.call("Runtime.enable")
        self.evaluate("new Promise((r) => document.readyState === 'complete' ? r() : onload = r)")
        self.call("Page.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def sibling(self) -> "Tab":
        """Another tab, with the same storage."""
        return Tab(self._browser, self._context)

    def call(self, method: str, **params: object) -> Any:
        return self._browser.call(method, self._session, **params)

    def evaluate(self, script: str) -> Any:
        reply = self.call("Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")

    def before_each_page(self, script: str) -> None:
        self.call("Page.addScriptToEvaluateOnNewDocument", source=script)

    def visit(self, url: str) -> None:
        self._load("Page.navigate", url=url)

    def reload(self) -> None:
        self._load("Page.reload")

    def _load(self, method: str, **params: object) -> None:
        """Waits for the new page's scripts. Events are read only during a call, so this keeps making one."""
        before = self._browser.loads[self._session]
        self.call(method, **params)
        wait_until(
            lambda: self._browser.call("Browser.getVersion") and self._browser.loads[self._session] > before
        )

    def resize(self, width: int, height: int) -> None:
        size = {"width": width, "height": height}
        self.call("Emulation.setDeviceMetricsOverride", deviceScaleFactor=1, mobile=False, **size)

    def value(self, selector: str) -> Any:
        return self.evaluate(f"document.querySelector({json.dumps(selector)}).value")

    def has_focus(self, selector: str) -> Any:
        return self.evaluate(f"document.activeElement.matches({json.dumps(selector)})")

    def texts(self, selector: str) -> Any:
        """Of the matching elements that are shown."""
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        return self.evaluate(f"{found}.filter(e => e.checkVisibility()).map(e => e.textContent)")

    def wait_for(self, selector: str, text: str = "") -> None:
        wait_until(lambda: any(text in shown for shown in self.texts(selector)))

    def click(self, selector: str) -> None:
        found = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{found}.scrollIntoView({{block: 'nearest'}})")
        box = self.evaluate(f"{found}.getBoundingClientRect().toJSON()")
        assert box["width"] > 0, f"{selector} is not shown"
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        for kind in ("mouseMoved", "mousePressed", "mouseReleased"):
            self.call("Input.dispatchMouseEvent", type=kind, x=x, y=y, button="left", clickCount=1)

    def fill(self, selector: str, text: str) -> None:
        self.click(selector)
        self.evaluate("document.activeElement.select()")
        self.call("Input.insertText", text=text)

    def choose(self, selector: str, value: str) -> None:
        found = f"document.querySelector({json.dumps(selector)})"
        self.evaluate(f"{found}.value = {json.dumps(value)}; {found}.dispatchEvent(new Event('change'))")

    def press(self, key: str) -> None:
        event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "text": "\r" if key == "Enter" else ""}
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, **event)

    def paste(self, selector: str) -> None:
        self.fill(selector, "")
        for kind, commands in (("keyDown", ["paste"]), ("keyUp", [])):
            self.call("Input.dispatchKeyEvent", type=kind, key="v", modifiers=CONTROL, commands=commands)


@contextmanager
def browsing(folder: Path) -> Iterator[Browser]:
    program = shutil.which("chromium-headless-shell") or skip_unless_ci("needs chromium-headless-shell")
    on_its_pipes = ["sh", "-c", 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1', "sh"]
    arguments = [*on_its_pipes, program, *FLAGS, f"--user-data-dir={folder}"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
