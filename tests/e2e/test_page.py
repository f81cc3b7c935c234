"""The chat page, in a browser."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from browser import Tab, browsing
from parrot import make_parrot
from serving import serving, wait_until

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b>!"
SCRIPT = ["<think>", "Easy", "</think>", "The", " Nile 🌊 ", MARKUP, "<|im_end|>"]


@pytest.fixture(scope="module")
def tab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Tab]:
    with browsing(tmp_path_factory.mktemp("profile")) as tab:
        yield tab
        assert tab.errors == []


def ask(tab: Tab, text: str) -> None:
    tab.fill("#prompt", text)
    tab.press_enter()


def test_a_conversation(tab: Tab, tmp_path: Path) -> None:
    template = (
        "{% if messages | length > 3 %}{{ raise_exception('Enough ' + messages[1].content) }}{% endif %}?"
    )
    with serving(make_parrot(tmp_path / "parrot", template, SCRIPT), "--api-key", "sesame") as server:
        tab.call("Page.navigate", url=server.url)
        tab.wait_for("#error", "API key")
        tab.fill("#key", "sesame")
        tab.press_enter()
        tab.wait_for("#model", "parrot")

        for turn in (1, 2):
            ask(tab, MARKUP)
            wait_until(lambda: tab.texts("#send"))
            assert tab.texts(".user") == [MARKUP] * turn
            assert tab.texts(".content") == ["The Nile 🌊 " + MARKUP] * turn
        assert tab.texts("details") == ["ReasoningEasy"] * 2
        assert tab.texts("footer")[0].startswith("7 tokens")

        ask(tab, "More?")
        tab.wait_for("#error", "Enough The Nile 🌊 " + MARKUP)
        assert tab.evaluate("document.getElementById('prompt').value") == "More?"

        tab.click("#probabilities")
        assert tab.texts(".tokens span") == SCRIPT * 2
        tab.click(".tokens span:nth-child(4)")
        assert tab.texts(".chosen") == ['"The"100.0%']
        assert tab.evaluate("[document.title, document.querySelectorAll('img, b').length]") == ["Tonic", 0]
        tab.screenshot(tmp_path / "page.png")


def test_settings_and_stop(tab: Tab, tmp_path: Path) -> None:
    with serving(make_parrot(tmp_path / "parrot", "?", SCRIPT), "--max-num-seqs", 1) as server:
        tab.call("Page.navigate", url=server.url)
        tab.wait_for("#model", "parrot")
        tab.evaluate("document.getElementById('mode').value = 'text'")
        for name, value in {"temperature": "50", "max_tokens": "9", "seed": "3"}.items():
            tab.fill(f"[name={name}]", value)
        ask(tab, "Once")
        tab.wait_for("footer", "length limit")
        assert tab.texts(".content") == [
            server.complete(prompt="Once", temperature=50, max_tokens=9, seed=3)["text"]
        ]
        assert "tokens/s" in tab.texts("footer")[0]

        # Another client keeps the engine busy, so this reply cannot end before it is stopped.
        with server.open(
            "/v1/completions",
            {"prompt": "?", "n": 128, "max_tokens": 4000, "ignore_eos": True, "stream": True},
        ):
            ask(tab, "Twice")
            tab.wait_for("footer", "Reading the prompt")
            tab.click("#stop")
            tab.wait_for("#send")
            wait_until(lambda: 'status="499"' in server.open("/metrics").read().decode())
        assert tab.texts(".user") == ["Once"]
        tab.click("#clear")
        assert tab.texts("article") == []
