"""Every published template that knows tools: what it renders as a call is read back, and can be answered."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jsonschema
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from parrot import make_parrot
from published import read_templates
from serving import Server, serving

QUESTION = {"role": "user", "content": "Is there room?"}
BOOKING = {
    "type": "object",
    "properties": {
        "guest": {"type": "string", "description": "Who"},
        "room": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "Where"},
        "code": {"type": "string", "description": "Digits"},
        "nights": {"type": "integer", "description": "How long"},
        "late": {"type": "boolean", "description": "When"},
        "beds": {"type": "array", "items": {"type": "object"}, "description": "Which"},
    },
    "required": ["guest"],
}
ARGUMENTS = {
    "guest": "Zoé (and {one} more), a=b",
    "room": "East",
    "code": "42",
    "nights": 3,
    "late": True,
    "beds": [{"kind": "cot", "made": False, "width": 0.5}],
}
ALARM = {
    "type": "object",
    "properties": {
        "day": {"$ref": "#/$defs/day", "description": "When"},
        "tune": {"type": "string", "pattern": "^[A-G]{3}$", "description": "What"},
        "loud": {"type": "boolean", "description": "How"},
        "hours": {"type": "array", "items": {"enum": [6, 7]}, "maxItems": 2, "description": "Which"},
    },
    "required": ["day", "tune", "hours"],
    "additionalProperties": False,
    "$defs": {"day": {"enum": ["Monday", "7"]}},
}
SCHEMAS = {"book": BOOKING, "wake-up": ALARM, "ping": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
CALLS = [("book", ARGUMENTS), ("ping", {})]


def transformers_reply(template: str, calls: list[tuple[str, Any]]) -> str | None:
    """What the model would write after its prompt, if the template writes these calls."""

    def after_question(*answer: Any) -> str:
        (text,), _ = render_jinja_template(
            [[QUESTION, *answer]],
            TOOLS,
            chat_template=template,
            add_generation_prompt=not answer,
            bos_token="<s>",
            eos_token="</s>",
        )
        return str(text.rpartition(QUESTION["content"])[2])

    entries = [
        {"id": f"abcdefgh{index}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    try:
        prompt = after_question()
        stored = after_question({"role": "assistant", "content": "", "tool_calls": entries})
        turn_end = after_question({"role": "assistant", "content": "Yes."}).rpartition("Yes.")[2]
    except Exception:  # The template refuses, in any way that it likes.
        return None
    reply = stored.removeprefix(re.sub(r"<[^<>]*$", "", os.path.commonprefix([prompt, stored])))
    reply = re.sub(r"^\s*(<think>)?\s*(</think>)?\n*", "", reply) if "think>" in reply else reply.lstrip("\n")
    for tag in re.findall(r"<[^<>]+>", turn_end)[-2:]:
        reply = reply[: max(reply.find(tag, reply.rfind(calls[-1][0])), 0) or None]
    opened = re.search(r"<(think|\|START_THINKING\|)>\s*$", prompt)
    closing = {"think": "</think>", "|START_THINKING|": "<|END_THINKING|>"}[opened[1]] if opened else ""
    return closing + reply.rstrip() if all(name in reply for name, _ in calls) else None


def published_reply(template: str) -> tuple[str, list[tuple[str, Any]]]:
    """The most that the template writes: two calls or one, with arguments as objects or as text."""
    for calls in (CALLS, CALLS[:1]):
        for spell in (dict, lambda arguments: json.dumps(arguments, ensure_ascii=False)):
            if reply := transformers_reply(template, [(name, spell(given)) for name, given in calls]):
                return reply, calls
    if "<tool_call>" in template:  # It describes Hermes's format, and leaves the writing to the client.
        ours = "".join(f"<tool_call>{json.dumps({'name': n, 'arguments': a})}</tool_call>" for n, a in CALLS)
    elif "<|tool_call|> followed by a JSON list" in template:  # As Granite 3's does its own.
        ours = "<|tool_call|>" + json.dumps([{"name": n, "arguments": a} for n, a in CALLS])
    else:
        ours = "".join(json.dumps({"name": n, "parameters": a}) for n, a in CALLS)
    return "</think>" * bool(re.search(r"add_generation_prompt.*<think>\\n'}}", template)) + ours, CALLS


@dataclass
class Model:
    name: str
    server: Server
    calls: list[tuple[str, Any]]

    def ask(self, **options: Any) -> list[Any]:
        """The messages of the choices that come to an end."""
        request = {"messages": [QUESTION], "tools": TOOLS, "max_tokens": 400, **options}
        status, reply = self.server.call("/v1/chat/completions", request)
        assert status == 200, reply
        return [choice["message"] for choice in reply["choices"] if choice["finish_reason"] != "length"]

    def prompt(self, messages: list[Any]) -> str:
        status, reply = self.server.call("/tokenize", {"messages": messages, "tools": TOOLS})
        assert status == 200, reply
        return str(self.server.call("/detokenize", {"tokens": reply["tokens"]})[1]["prompt"])


def calls_in(message: Any) -> list[tuple[str, Any]]:
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def knows_tools(template: str) -> bool:
    """Leaves out gpt-oss, whose markup is special tokens alone. test_tools.py has it."""
    return bool(re.search(r"\btools\b|tool_calls", template)) and "<|channel|>" not in template


@pytest.fixture(scope="module", params=[name for name, text in read_templates().items() if knows_tools(text)])
def model(
    request: pytest.FixtureRequest,
    published_templates: dict[str, str],
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Model]:
    template = published_templates[request.param]
    reply, calls = published_reply(template)
    script = re.fullmatch(r"(</think>|<\|END_THINKING\|>|..)(..)(.*)", reply, re.DOTALL)
    assert script
    folder = make_parrot(
        tmp_path_factory.mktemp("parrot") / "model", template, [*script.groups(), "<|over|>"], context=16384
    )
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|over|>", "eos_token": "<|over|>"}')
    with serving(folder) as server:
        yield Model(request.param, server, calls)


def test_calls_are_read_back_and_answered(model: Model) -> None:
    if model.name == "inkling":
        pytest.xfail("the empty message that it writes before a call is taken for content")
    (message,) = model.ask(temperature=0)
    assert (message["content"], calls_in(message)) == (None, model.calls)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}"}
        for index, call in enumerate(message["tool_calls"])
    ]
    prompt = model.prompt([QUESTION, message, *results])
    assert all(part in prompt for part in ["A tool", "Zoé", *(result["content"] for result in results)])


def test_a_forced_call_fits_its_schema(model: Model) -> None:
    choice = {"type": "function", "function": {"name": "wake-up"}}
    messages = model.ask(tool_choice=choice, seed=1, n=12)  # One that begins to reason never stops.
    assert messages
    for message in messages:
        ((name, arguments),) = calls_in(message)
        assert name == "wake-up"
        jsonschema.validate(arguments, ALARM)


def test_an_agents_conversation_is_shown_whole(model: Model) -> None:
    def calling(*ids: str) -> dict[str, Any]:
        functions = [{"name": "book", "arguments": json.dumps({"guest": f"Guest {id}"})} for id in ids]
        entries = [{"id": id, "function": function} for id, function in zip(ids, functions, strict=True)]
        return {"role": "assistant", "content": None, "tool_calls": entries}

    def said(role: str, **fields: str) -> dict[str, Any]:
        return {"role": role, "content": f"Word {len(messages):02}", **fields}

    messages: list[dict[str, Any]] = []
    for role in [
        "system",
        "developer",
        "user",
        "user",
        "assistant",
        "user",
        "system",
        "assistant",
        "assistant",
    ]:
        messages.append(said(role))
    for ids, roles in [
        (["call_1", "toolu_02"], ["system"]),
        (["call_3"], ["user", "assistant", "system", "user"]),
    ]:
        messages.append(said("user"))
        messages.append(calling(*ids))
        for id in ids:
            messages.append(said("tool", tool_call_id=id))
        for role in roles:
            messages.append(said(role))
    prompt = model.prompt(messages)
    words = [message["content"] for message in messages if message["content"]]
    assert [
        word for word in [*words, "Guest call_1", "Guest toolu_02", "Guest call_3"] if word not in prompt
    ] == []


def test_odd_requests_are_served(model: Model) -> None:
    cut = {"id": "call_1", "function": {"name": "ping", "arguments": '{"a": "cu'}}
    result = {"role": "tool", "tool_call_id": "call_1", "content": "Error"}
    requests = [
        {"messages": [QUESTION, {"role": "assistant", "tool_calls": [cut]}, result], "tools": TOOLS},
        {"messages": [QUESTION], "tools": [{"type": "function", "function": {"name": "ping"}}]},
        *({"messages": [QUESTION], "reasoning_effort": level} for level in ("none", "medium", "max")),
    ]
    assert [
        reply for reply in (model.server.call("/tokenize", body) for body in requests) if reply[0] != 200
    ] == []


def test_gemmas_thoughts_and_calls_in_special_tokens(
    published_templates: dict[str, str], tmp_path: Path
) -> None:
    script = [
        "<|channel>",
        "thought\n",
        "Ask.\n",
        "<channel|>",
        "<|tool_call>",
        "call:book{nights:3}",
        "<tool_call|>",
    ]
    folder = make_parrot(tmp_path / "model", published_templates["gemma4"], [*script, "<|tool_response>"])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    for token in tokenizer["added_tokens"]:
        token["special"] = True
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text('{"bos_token": "<|tool_response>"}')
    with serving(folder) as server:
        model = Model("gemma4", server, [])
        (message,) = model.ask(temperature=0, reasoning_effort="high", tools=TOOLS[:1])
        assert (message["reasoning"], message["content"]) == ("Ask.", None)
        assert calls_in(message) == [("book", {"nights": 3})]
        result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Booked"}
        assert "".join(script) in model.prompt([QUESTION, message, result])


def test_a_template_that_only_describes_granites_calls(tmp_path: Path) -> None:
    template = (
        "{% if tools %}To use these, write <|tool_call|> and a list: {{ tools | tojson }}{% endif %}"
        "{% for message in messages %}{{ message.role }}: {{ message.content }}<|over|>{% endfor %}"
    )
    calls = [("book", {"nights": 3}), ("ping", {})]
    listed = '[{"name": "book", "arguments": {"nights": 3}}, {"name": "ping", "arguments": {}}]'
    with serving(make_parrot(tmp_path / "model", template, ["<|tool_call|>", listed, "<|over|>"])) as server:
        model = Model("granite", server, calls)
        (message,) = model.ask(temperature=0)
        assert (message["content"], calls_in(message)) == (None, calls)
        assert f"assistant: <|tool_call|>{listed}<|over|>" in model.prompt([QUESTION, message, QUESTION])
