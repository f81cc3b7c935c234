"""The chat page, in a browser."""

import json
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from browser import PLAIN_HOST, Browser, Tab, browsing
from parrot import make_parrot
from serving import Server, raw_post, serving, wait_until

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b>!"
CODE = 'if a < b:\n\tprint("**", a)'
SCRIPT = [
    "<think>",
    "Easy",
    "</think>",
    "The",
    " **Nile** 🌊 ",
    MARKUP,
    f"\n```py\n{CODE}\n```",
    "<|im_end|>",
]
REPLY = "".join(SCRIPT[3:-1])
# It refuses the message "Recite" with an error that tells what else the server was sent.
TEMPLATE = """{% if messages[-1].content == 'Recite' %}
{{ raise_exception('[' + messages[:-1] | map(attribute='content') | join('|') + ']') }}{% endif %}
{{- messages | map(attribute='content') | join }}?"""

# When `window.held` is set, the page is given the next stream only up to its code block.
HOLD_STREAMS = """{
  const real = fetch;
  window.fetch = async (path, options) => {
    const response = await real(path, options);
    if (!window.held || !options.body) return response;
    window.held = false;
    const part = new TextEncoder().encode((await response.text()).split("```")[0]);
    return new Response(new ReadableStream({ start: (stream) => stream.enqueue(part) }));
  };
}"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Browser]:
    with browsing(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture(scope="module")
def parrot(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Its context is long enough for one request to keep the engine busy for minutes."""
    return make_parrot(tmp_path_factory.mktemp("model") / "parrot", TEMPLATE, SCRIPT, context=1 << 18)


@pytest.fixture(scope="module")
def server(parrot: Path) -> Iterator[Server]:
    with serving(parrot, "--allowed-host", PLAIN_HOST, "--max-num-seqs", 1) as server:
        yield server


@pytest.fixture
def tab(browser: Browser, server: Server) -> Iterator[Tab]:
    browser.errors.clear()
    with browser.profile() as tab:
        tab.before_each_page(HOLD_STREAMS)
        yield visit(tab, server.url)
    assert browser.errors == []


def visit(tab: Tab, url: str) -> Tab:
    tab.visit(url)
    tab.wait_for("#model", "parrot")
    return tab


def submit(tab: Tab, text: str, field: str = "#prompt") -> None:
    tab.fill(field, text)
    tab.press("Enter")


def ask(tab: Tab, text: str, field: str = "#prompt") -> None:
    submit(tab, text, field)
    tab.wait_for("#send")


def ask_and_hold(tab: Tab, text: str) -> None:
    tab.evaluate("window.held = true")
    submit(tab, text)
    tab.wait_for("[aria-busy=true] .content", MARKUP)


def history(tab: Tab) -> list[str]:
    """The messages that go to the server before a new one."""
    ask(tab, "Recite")
    [error] = tab.texts("#error")
    return error[error.index("[") + 1 : error.rindex("]")].split("|")


def wait_for_chats(tab: Tab, *titles: str) -> None:
    wait_until(lambda: tab.texts("#chat-list a") == list(titles))


def start_chat(tab: Tab) -> None:
    tab.click("#new-chat")
    wait_until(lambda: tab.texts(".turn") == [])


def stored(tab: Tab) -> dict[str, str]:
    return tab.evaluate("({...localStorage})")


@contextmanager
def engine_taken(server: Server) -> Iterator[None]:
    """The reply is not streamed, because a stream that nobody reads gives up its slot."""
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(
            raw_post("/v1/completions", {"prompt": "?", "max_tokens": 250_000, "ignore_eos": True})
        )
        wait_until(lambda: server.metric("vllm:num_requests_running") == 1)
        yield


def test_the_share_from_drafts_is_shown(browser: Browser, parrot: Path) -> None:
    with serving(parrot, "--draft", parrot, "--draft-tokens", 3) as server, browser.profile() as tab:
        ask(visit(tab, server.url), "Hi")
        assert "75% from drafts" in tab.texts(".figures")[0]


def test_a_conversation(tab: Tab) -> None:
    tab.fill("[name=system]", "Be brief")
    for _ in range(2):
        ask(tab, MARKUP)
    assert tab.texts(".user") == [MARKUP] * 2
    assert tab.texts(".content p") == ["The Nile 🌊 " + MARKUP] * 2
    assert tab.texts(".content strong") == ["Nile"] * 2
    assert tab.texts(".content pre") == [CODE] * 2
    assert tab.texts(".figures")[0].startswith("parrot · 8 tokens")
    assert "The Nile" in tab.texts("#announcer")[0]
    assert tab.evaluate("[document.title, document.querySelectorAll('img, b').length]") == ["Tonic", 0]

    assert history(tab) == ["Be brief", MARKUP, REPLY, MARKUP, REPLY]
    assert tab.value("#prompt") == "Recite"


def test_the_browser_refuses_html_and_other_files(tab: Tab, server: Server) -> None:
    assert tab.evaluate("try { document.body.innerHTML = '<b>' } catch (e) { e.name }") == "TypeError"
    assert {server.open(f"/page/{name}").status for name in ("", "index.html", "embed.cmake")} == {404}


def test_reasoning_is_folded(tab: Tab) -> None:
    ask(tab, "Why?")
    assert tab.texts("summary, .thoughts") == ["Reasoning"]
    tab.click("summary")
    assert tab.texts(".thoughts") == ["Easy"]


def test_the_transcript_follows_a_reply(tab: Tab) -> None:
    tab.resize(600, 300)
    ask_and_hold(tab, "Line\n" * 20)
    assert tab.evaluate("transcript.scrollHeight - transcript.scrollTop - transcript.clientHeight") <= 1
    tab.evaluate("transcript.scrollTop = 5")
    tab.click("#stop")
    assert tab.evaluate("transcript.scrollTop") == 5


def test_token_probabilities(tab: Tab) -> None:
    ask(tab, "Which?")
    tab.click("#probabilities")
    assert tab.texts(".tokens span, .content") == SCRIPT
    tab.click(".tokens span:nth-child(4)")
    assert tab.texts(".chosen") == ['"The"100.0%']
    tab.press("ArrowRight")
    assert tab.texts(".chosen code") == ['" **Nile** 🌊 "']

    tab.reload()
    tab.click("#probabilities")
    assert tab.texts(".content pre") == [CODE]


def test_the_key_is_asked_for_and_not_stored(tab: Tab, parrot: Path) -> None:
    with serving(parrot, "--api-key", "sesame") as server:
        tab.visit(server.url)
        tab.wait_for("#error", "Enter the server's API key")
        submit(tab, "barley", "#key")
        tab.wait_for("#error", "wrong")
        submit(tab, "sesame", "#key")
        tab.wait_for("#model", "parrot")
        ask(tab, "Open")
        [text] = stored(tab).values()
        assert "sesame" not in text
    ask(tab, "Anyone?")
    assert (tab.texts("#error"), tab.value("#prompt")) == (["The server cannot be reached."], "Anyone?")


def test_a_continuation_is_plain_text_and_follows_the_settings(tab: Tab, server: Server) -> None:
    tab.choose("#mode", "text")
    ask(tab, "</think>")
    assert tab.texts(".content") == [REPLY]

    for name, value in {"temperature": "50", "max_tokens": "9", "seed": "3"}.items():
        tab.fill(f"[name={name}]", value)
    tab.click(".regenerate")
    tab.wait_for(".figures", "length limit")
    expected = server.complete(prompt="</think>", temperature=50, max_tokens=9, seed=3)["text"]
    assert tab.texts(".content") == [expected]


def test_stopping(tab: Tab, server: Server) -> None:
    with engine_taken(server):
        submit(tab, "Early")
        tab.wait_for(".figures", "Reading the prompt")
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1)
        tab.click("#stop")
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 0)
    assert (tab.texts(".turn"), tab.value("#prompt"), stored(tab)) == ([], "Early", {})

    ask_and_hold(tab, "Late")
    tab.click("#stop")
    tab.wait_for(".figures", "stopped")
    assert tab.has_focus("#prompt")
    assert history(tab) == ["Late", "The **Nile** 🌊 " + MARKUP]


@pytest.mark.parametrize("host", ["127.0.0.1", PLAIN_HOST])
def test_copying(tab: Tab, server: Server, host: str) -> None:
    visit(tab, f"http://{host}:{server.port}")
    assert tab.evaluate("'clipboard' in navigator") == (host != PLAIN_HOST)
    ask(tab, host)
    for button, text in {"figure button": CODE, ".reply .copy": REPLY, ".question .copy": host}.items():
        tab.click(button)
        tab.wait_for(button, "Copied")
        assert tab.has_focus(button)
        tab.paste("#prompt")
        assert tab.value("#prompt") == text


def test_editing_and_regenerating(tab: Tab) -> None:
    for text in ("One", "Two", "Three"):
        ask(tab, text)
    tab.click(".turn:nth-child(2) .edit")
    tab.press("Escape")
    assert tab.has_focus(".turn:nth-child(2) .edit")

    tab.press("Enter")
    ask(tab, "Recite", ".editor textarea")  # An edit that fails changes nothing.
    assert f"[One|{REPLY}]" in tab.texts("#error")[0]
    assert (tab.texts(".user"), tab.value(".editor textarea")) == (["One", "Three"], "Recite")

    ask(tab, "Deux", ".editor textarea")
    assert tab.texts(".user") == ["One", "Deux"]
    tab.fill("[name=max_tokens]", "4")
    assert tab.texts(".regenerate") == ["Regenerate"]
    tab.click(".turn:last-child .regenerate")
    tab.wait_for("#send")
    tab.reload()
    assert history(tab) == ["One", REPLY, "Deux", "The"]


def test_chats_survive_a_reload(tab: Tab) -> None:
    tab.fill("[name=system]", "Be brief")
    ask(tab, "First")
    start_chat(tab)
    tab.fill("[name=system]", "Be kind")
    ask_and_hold(tab, "Second")
    tab.reload()
    wait_for_chats(tab, "Second", "First")
    assert tab.texts(".content") == ["The Nile 🌊 " + MARKUP]
    assert tab.texts(".figures")[0].endswith("stopped")
    assert tab.value("[name=system]") == "Be kind"

    tab.click("#chat-list li:last-child a")
    tab.wait_for(".user", "First")
    assert tab.texts("[aria-current], summary") == ["First", "Reasoning"]
    assert history(tab) == ["Be brief", "First", REPLY]


def test_the_first_stored_format_is_read(tab: Tab) -> None:
    turn = {"question": "Q", "mode": "chat", "model": "gone", "reasoning": "", "content": "A"}
    turn |= {"ending": "stop", "tokens": 11, "waitMs": 7, "writeMs": 500}
    chat = {"version": 1, "updated": 1, "settings": {"model": "gone", "system": "S"}, "turns": [turn]}
    tab.evaluate(f"localStorage.setItem('tonic.chat.a', {json.dumps(json.dumps(chat))})")
    tab.reload()
    tab.click("#chat-list a")
    tab.wait_for(".figures", "gone · 11 tokens · 20.0 tokens/s · first after 7 ms")
    tab.wait_for("#model", "parrot")
    assert history(tab) == ["S", "Q", "A"]


def test_deleting_and_undoing(tab: Tab) -> None:
    ask(tab, "One")
    ask_and_hold(tab, "Two")
    tab.click(".delete")
    assert (tab.texts(".turn, #chat-list a"), stored(tab)) == ([], {})
    tab.press("Enter")
    wait_until(lambda: tab.texts(".user") == ["One", "Two"])
    assert len(stored(tab)) == 1


def test_two_tabs_lose_nothing(tab: Tab, server: Server) -> None:
    other = visit(tab.sibling(), server.url)
    ask(tab, "Mine")
    ask(other, "Yours")
    for each in (tab, other):
        wait_for_chats(each, "Yours", "Mine")

    other.click("#chat-list li:last-child a")
    other.wait_for(".user", "Mine")
    ask(other, "Shared")
    tab.wait_for(".user", "Shared")

    ask_and_hold(tab, "Left")
    ask(other, "Right")
    wait_for_chats(tab, "Mine", "Yours")
    tab.click("#stop")
    tab.wait_for("#notice", "both versions")
    wait_for_chats(other, "Mine", "Mine", "Yours")
    for each, last in ((tab, "Left"), (other, "Right")):
        each.reload()
        assert each.texts(".user") == ["Mine", "Shared", last]


def test_a_full_store_loses_nothing(tab: Tab) -> None:
    ask(tab, "Old " * 50)
    tab.evaluate("""for (let n = 1 << 23, i = 0; n; n >>= 1) {
      try { localStorage.setItem(i++, "x".repeat(n)) } catch {}
    }""")
    start_chat(tab)
    ask(tab, "New")
    tab.wait_for("#storage", "full")
    assert len(tab.texts("#chat-list a")) == 2

    tab.click("#chat-list li:last-child .delete")
    assert tab.texts("#storage") == [""]
    tab.reload()
    assert tab.texts(".user, #chat-list a") == ["New", "New"]


def test_the_page_works_without_storage(tab: Tab) -> None:
    tab.before_each_page("Object.defineProperty(window, 'localStorage', { get() { throw new Error() } })")
    tab.reload()
    ask(tab, "One")
    tab.wait_for("#storage", "turned off")
    assert history(tab) == ["One", REPLY]


def test_chats_that_cannot_be_read_are_left_alone(tab: Tab) -> None:
    ask(tab, "Future")
    [(key, text)] = stored(tab).items()
    foreign = {key: json.dumps(json.loads(text) | {"version": 2}), "tonic.chat.torn": text[:20]}
    tab.evaluate(f"void Object.assign(localStorage, {json.dumps(foreign)})")
    tab.reload()
    tab.wait_for("#storage", "2 saved chats that a later version")
    ask(tab, "Present")
    wait_for_chats(tab, "Present")
    assert foreign.items() < stored(tab).items()


def test_the_chosen_model_is_asked(tab: Tab) -> None:
    # The list gains an adapter that the server lacks, so the refusal tells which model was asked for.
    tab.before_each_page("""{
      const real = fetch;
      window.fetch = async (path, options) => {
        const response = await real(path, options);
        if (path !== "v1/models") return response;
        return Response.json({ data: [{ id: "pirate", parent: "parrot" }, ...(await response.json()).data] });
      };
    }""")
    tab.reload()
    tab.wait_for("#model", "pirate (adapter)")
    ask(tab, "Ahoy")
    assert "pirate" in tab.texts("#error")[0]
    tab.choose("#model", "parrot")
    ask(tab, "Hello")
    tab.reload()
    wait_until(lambda: tab.value("#model") == "parrot")


def test_a_phone_has_drawers(tab: Tab) -> None:
    tab.resize(360, 640)
    ask(tab, "W" * 200)
    overflows = "[document.documentElement, transcript].map(e => e.scrollWidth - e.clientWidth)"
    assert tab.evaluate(overflows) == [0, 0]
    assert tab.texts(".panel") == []

    tab.click("#show-chats")
    for key in ("Tab", "Tab", "Enter"):  # Past Close, to New chat.
        tab.press(key)
    wait_until(lambda: tab.texts(".turn, .panel") == [])

    tab.click("#show-settings")
    tab.fill("[name=top_p]", "7")
    tab.click("#settings .close")
    submit(tab, "Refused")
    assert tab.has_focus("[name=top_p]")
    assert tab.value("#prompt") == "Refused"


def with_markdown(tab: Tab, texts: object, body: str) -> Any:
    """Runs a script in the page. `html` draws each of its texts over the last, and gives the result."""
    return tab.evaluate(f"""(async (texts) => {{
      const {{ parseMarkdown }} = await import("./page/markdown.js");
      const {{ patch }} = await import("./page/tree.js");
      const html = (...steps) => {{
        const node = document.createElement("div");
        steps.map((step) => parseMarkdown(...step)).reduce((a, b) => (patch(node, a, b), b), []);
        return node.innerHTML.replace(/ (title|target|rel|tabindex)="[^"]*"|<button.*?button>/g, "");
      }};
      {body}
    }})({json.dumps(texts)})""")


def code(text: str, language: str = "") -> str:
    return f"<figure><figcaption><span>{language}</span></figcaption><pre><code>{text}</code></pre></figure>"


def table(head: str, body: str = "") -> str:
    return f'<div class="table"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>'


MARKDOWN = {
    "# A\n### B #\nC\n===\n***\n#d": "<h2>A</h2><h4>B</h4><h2>C</h2><hr><p>#d</p>",
    "*a* __b__ ~~c~~\n***d** e*": "<p><em>a</em> <strong>b</strong> <del>c</del>\n"
    "<em><strong>d</strong> e</em></p>",
    "**a (*b*) c:**d": "<p><strong>a (<em>b</em>) c:</strong>d</p>",
    "这是**重点**内容": "<p>这是<strong>重点</strong>内容</p>",
    r"2*3*4, x**2 + y**2, a_b_c, \*d\*, \[e\]": r"<p>2*3*4, x**2 + y**2, a_b_c, *d*, \[e\]</p>",
    "`*a*` `` ` `` `b": "<p><code>*a*</code> <code>`</code> `b</p>",
    "<script>a</script> &amp;": "<p>&lt;script&gt;a&lt;/script&gt; &amp;amp;</p>",
    "3. a\n  - b\n\n    c\n\n4. d\n- e": '<ol start="3"><li><p>a</p><ul><li><p>b</p><p>c</p></li></ul></li>'
    "<li><p>d</p></li></ol><ul><li><p>e</p></li></ul>",
    "> a\n> > b\n\nc": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote><p>c</p>",
    "````md\n```\n# a\n```\n````\nb": code("```\n# a\n```", "md") + "<p>b</p>",
    "- a\n  ~~~\n  b\n\n   c\n  ~~~": "<ul><li><p>a</p>" + code("b\n\n c") + "</li></ul>",
    "a\n\n    *b*": "<p>a</p>" + code("*b*"),
    "a | b\n:-: | --:\n`c\\|d` | e | f": table(
        '<th class="center">a</th><th class="right">b</th>',
        '<tr><td class="center"><code>c|d</code></td><td class="right">e | f</td></tr>',
    ),
    "[*a*](https://a.test/b_(c)) <mailto:d@e.test>": '<p><a href="https://a.test/b_(c)"><em>a</em></a> '
    '<a href="mailto:d@e.test">mailto:d@e.test</a></p>',
    "(http://a.test/b_c_).": '<p>(<a href="http://a.test/b_c">http://a.test/b_c</a>_).</p>',
    "[http://a.test](http://b.test)": '<p><a href="http://b.test/">http://a.test</a></p>',
    "![a](https://a.test/b.png)": '<p><a href="https://a.test/b.png">a</a></p>',
    "[a](JavaScript:b()) [c](data:,d) ![e](/f)": "<p>[a](JavaScript:b()) [c](data:,d) ![e](/f)</p>",
}

HALF_STREAMED = {
    "a **b": "<p>a <strong>b</strong></p>",
    "a **b*": "<p>a <strong>b</strong></p>",
    "a *b\n\nc `d": "<p>a *b</p><p>c <code>d</code></p>",
    "a [b](https://c.te": "<p>a b</p>",
    "a\n--": "<p>a</p>",
    "- a\n-": "<ul><li><p>a</p></li></ul>",
    "```c\na\n``": code("a", "c"),
    "| a | b |\n|--": table('<th class="left">a</th><th class="left">b</th>'),
}


def test_markdown(tab: Tab) -> None:
    for cases, growing in ((MARKDOWN, "false"), (HALF_STREAMED, "true")):
        drawn = with_markdown(tab, list(cases), f"return texts.map((text) => html([text, {growing}]))")
        assert dict(zip(cases, drawn, strict=True)) == cases


def test_streaming_ends_with_the_same_nodes(tab: Tab) -> None:
    script = """return texts.map((text) =>
      html(...text.split("").map((_, i) => [text.slice(0, i + 1), true]), [text]))"""
    assert with_markdown(tab, list(MARKDOWN), script) == list(MARKDOWN.values())


def test_pathological_markdown_keeps_its_text(tab: Tab) -> None:
    """At this length, quadratic work would take minutes and unbounded nesting would overflow the stack."""
    units = ["> ", "- ", "1. ", "*a ", "a* ", "**a _", "[", "[a](", "<http:", "`a``", "|", " ", "#", "\\"]
    script = """return texts.filter((unit) => [false, true].every((growing) =>
      html([`start\\n${unit.repeat(200000 / unit.length)} end`, growing]).match(/start.*end/s)))"""
    assert with_markdown(tab, units, script) == units
