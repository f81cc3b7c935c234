"""The Responses and Messages APIs, through the official clients and beside Chat Completions."""

import json
import os
from collections.abc import Iterator
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from clients import anthropic, anthropic_client_of, client_of, openai
from dialects import DIALECTS, Chat, Conversation, Reply
from parrot import make_parrot
from serving import Server, serving

MODEL = "parrot"
PAGE_TOKENS = 16
SCRIPT = [
    *["<think>", "\nLook it", " up.\n", "</think>", "\n\nOne ", "moment.\n"],
    *['<tool_call>\n{"name": "wea', 'ther", "arguments": {"ci', 'ty": "Orl', 'éans"}}\n</tool_call>\n'],
    *['<tool_call>\n{"name": "sky.clock", "arguments": {"ho', 'ur": 7}}\n</tool_call>', "<|im_end|>"],
]
CALLS = [("weather", {"city": "Orléans"}), ("sky.clock", {"hour": 7})]
QUESTION: Any = [{"role": "user", "content": "Is it raining?"}]


def function(name: str, **properties: str) -> Any:
    schema = {"type": "object", "properties": {key: {"type": kind} for key, kind in properties.items()}}
    return {"name": name, "description": f"Gives the {name}.", "parameters": schema}


TOOLS = [function("weather", city="string"), function("sky.clock", hour="integer")]
OPENAI_TOOLS: Any = [{"type": "function", **tool} for tool in TOOLS]
ANTHROPIC_TOOLS: Any = [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in TOOLS]


class Alarm(BaseModel):
    day: Literal["Monday", "Friday"]
    loud: bool


@pytest.fixture(scope="module")
def parrot(published_templates: dict[str, str], tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("dialects") / MODEL
    return make_parrot(folder, published_templates["qwen3"], SCRIPT, ["<|im_start|>"], context=16384)


@pytest.fixture(scope="module")
def server(parrot: Path) -> Iterator[Server]:
    with serving(parrot) as server:
        yield server


def run_tools(conversation: Conversation, turns: int, stream: bool) -> list[Reply]:
    conversation.say("Is it raining?")
    replies = []
    for turn in range(turns):
        replies.append(conversation.ask(100, stream))
        conversation.give_results(dict.fromkeys(replies[-1].call_ids, f"Result {turn}"))
    return replies


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_loop_of_calls_is_the_same_tokens(server: Server, dialect: Any, stream: bool) -> None:
    """The prefix cache compares the tokens themselves: all the whole pages of each prompt are found."""
    salt = f"{dialect.__name__} {stream}"
    expected = run_tools(Chat(server, "Be brief.", TOOLS, cache_salt=salt), 3, stream=False)
    replies = run_tools(dialect(server, "Be brief.", TOOLS, cache_salt=salt), 3, stream)
    assert replies == expected
    for reply in replies:
        assert (reply.reasoning, reply.text, reply.calls) == ("Look it up.", "One moment.", CALLS)
        assert reply.prompt_tokens - reply.cached_tokens <= PAGE_TOKENS
    assert len({call_id for reply in replies for call_id in reply.call_ids}) == 6


def test_a_trained_model_says_the_same(fp8_export: Path, passages: list[str]) -> None:
    def talk(dialect: Any) -> list[Reply]:
        conversation = dialect(server, "Be wise.", [], seed=5, min_tokens=12)
        replies = []
        for turn, passage in enumerate(passages[:3]):
            conversation.say(passage[:80])
            replies.append(conversation.ask(24, stream=turn == 1))
        return replies

    with serving(fp8_export) as server:
        expected, *others = map(talk, DIALECTS)
    assert len({reply.text for reply in expected}) == 3
    assert others == [expected] * len(others)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_long_conversation_stays_cached(server: Server, dialect: Any) -> None:
    tools = TOOLS + [function(f"tool_{i}", path="string", depth="integer") for i in range(18)]
    replies = run_tools(dialect(server, "Be brief.", tools, cache_salt=dialect.__name__), 30, stream=True)
    assert replies[0].cached_tokens == 0
    for before, after in pairwise(replies):
        assert after.cached_tokens > before.prompt_tokens - PAGE_TOKENS


def test_each_key_has_its_own_cache_and_responses(parrot: Path) -> None:
    with serving(parrot, env=os.environ | {"TONIC_API_KEY": "ann\r\n\r\nbob\r\n"}) as server:
        for dialect in DIALECTS:
            cached = [
                run_tools(dialect(server, "Hush.", TOOLS, key, cache_salt=dialect.__name__), 1, False)[0]
                for key in ("ann", "bob", "ann")
            ]
            assert [reply.cached_tokens > 0 for reply in cached] == [False, False, True]

        ann, bob = client_of(server, "ann").responses, client_of(server, "bob").responses
        secret = ann.create(model=MODEL, input="Hi")
        for attempt in (bob.retrieve, bob.delete):
            with pytest.raises(openai.NotFoundError):
                attempt(secret.id)
        with pytest.raises(openai.BadRequestError):
            bob.create(model=MODEL, input="And?", previous_response_id=secret.id)
        assert ann.retrieve(secret.id) == secret

        with pytest.raises(anthropic.AuthenticationError) as refusal:
            anthropic_client_of(server, "eve").messages.create(model=MODEL, max_tokens=1, messages=QUESTION)
        assert refusal.value.body["error"]["type"] == "authentication_error"


def test_keys_may_come_before_the_model(parrot: Path) -> None:
    with serving("--api-key=ann", "--api-key", "bob", parrot) as server:
        statuses = [server.call("/v1/models", **{"X-Api-Key": key})[0] for key in ("ann", "bob", "eve")]
    assert statuses == [200, 200, 401]


def test_the_events_of_a_response(server: Server) -> None:
    events = list(
        client_of(server).responses.create(model=MODEL, input="Hi", tools=OPENAI_TOOLS, stream=True)
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))

    def item(*inside: str) -> list[str]:
        return ["output_item.added", *inside, "output_item.done"]

    def part(name: str) -> list[str]:
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    types = [name for name, _ in groupby(event.type.removeprefix("response.") for event in events)]
    parts = [*part("reasoning_text"), *part("output_text")]
    assert types == ["created", "in_progress", *parts, *call, *call, "completed"]

    response = events[-1].response
    assert [event.item for event in events if event.type.endswith("item.done")] == response.output
    for output in response.output:
        text = "".join(e.delta for e in events if e.type.endswith(".delta") and e.item_id == output.id)
        assert text == (output.arguments if output.type == "function_call" else output.content[0].text)
    assert 3 <= response.usage.output_tokens_details.reasoning_tokens <= 4


def test_structured_replies(server: Server) -> None:
    options: Any = {"model": MODEL, "extra_body": {"seed": 1}}
    ours = client_of(server).responses.parse(input="Wake me.", text_format=Alarm, **options)
    theirs = anthropic_client_of(server).messages.parse(
        messages=QUESTION, max_tokens=900, output_format=Alarm, **options
    )
    assert isinstance(ours.output_parsed, Alarm)
    assert isinstance(theirs.parsed_output, Alarm)


def test_tool_choice(server: Server) -> None:
    def by_responses(**options: object) -> list[str]:
        response = client_of(server).responses.create(model=MODEL, input="Hi", tools=OPENAI_TOOLS, **options)
        return [item.name for item in response.output if item.type == "function_call"]

    def by_messages(**choice: object) -> list[str]:
        message = anthropic_client_of(server).messages.create(
            model=MODEL, max_tokens=900, messages=QUESTION, tools=ANTHROPIC_TOOLS, tool_choice=choice
        )
        return [block.name for block in message.content if block.type == "tool_use"]

    assert by_responses(tool_choice="none") == by_messages(type="none") == []
    assert by_responses(parallel_tool_calls=False) == ["weather"]
    assert by_messages(type="auto", disable_parallel_tool_use=True) == ["weather"]
    assert by_responses(tool_choice={"type": "function", "name": "weather"}) == ["weather"]
    assert by_messages(type="tool", name="weather") == ["weather"]


def test_what_a_coding_agent_sends(server: Server) -> None:
    """Tools in a namespace are called within it, and hosted ones are left out."""
    sky = {
        "type": "namespace",
        "name": "sky",
        "description": "",
        "tools": [OPENAI_TOOLS[1] | {"name": "clock"}],
    }
    request: Any = {
        "model": MODEL,
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Go."}]}
        ],
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "extra_body": {"client_metadata": {"turn": "1"}},
    }
    request["input"] += QUESTION
    responses = client_of(server).responses
    response = responses.create(tools=[OPENAI_TOOLS[0], sky, {"type": "web_search"}], **request)
    assert (response.output[-1].namespace, response.output[-1].name) == ("sky", "clock")
    assert response.usage.input_tokens == responses.create(tools=OPENAI_TOOLS, **request).usage.input_tokens
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(response.id)


def test_a_deleted_response_ends_its_conversation(server: Server) -> None:
    responses = client_of(server).responses
    first = responses.create(model=MODEL, input="One")
    second = responses.create(model=MODEL, input="Two", previous_response_id=first.id)
    responses.delete(first.id)
    with pytest.raises(openai.BadRequestError) as refusal:
        responses.create(model=MODEL, input="Three", previous_response_id=second.id)
    assert (refusal.value.code, refusal.value.param) == (
        "previous_response_not_found",
        "previous_response_id",
    )


def test_counting_tokens(server: Server) -> None:
    responses, messages = client_of(server).responses, anthropic_client_of(server).messages
    request: Any = {"model": MODEL, "input": "Hi", "instructions": "Hush.", "tools": OPENAI_TOOLS}
    assert (
        responses.input_tokens.count(**request).input_tokens == responses.create(**request).usage.input_tokens
    )
    request = {"model": MODEL, "messages": QUESTION, "system": "Hush.", "tools": ANTHROPIC_TOOLS}
    usage = messages.create(max_tokens=1, **request).usage
    assert messages.count_tokens(**request).input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    request["messages"] = [{"role": "user", "content": "a" * 20_000}]
    assert messages.count_tokens(**request).input_tokens > 20_000


def test_how_a_reply_ends(server: Server) -> None:
    cut = client_of(server).responses.create(model=MODEL, input="Hi", tools=OPENAI_TOOLS, max_output_tokens=8)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in cut.output] == ["completed", "completed", "incomplete"]

    messages = anthropic_client_of(server).messages

    def ending(**options: object) -> tuple[str, str | None]:
        message = messages.create(**{"model": MODEL, "max_tokens": 99, "messages": QUESTION} | options)
        return message.stop_reason, message.stop_sequence

    assert ending() == ("end_turn", None)
    assert ending(tools=ANTHROPIC_TOOLS) == ("tool_use", None)
    assert ending(tools=ANTHROPIC_TOOLS, max_tokens=8) == ("max_tokens", None)
    assert ending(stop_sequences=["never", "e mom"]) == ("stop_sequence", "e mom")
    around = messages.count_tokens(model=MODEL, messages=[{"role": "user", "content": ""}]).input_tokens
    filling = [{"role": "user", "content": "a" * (16384 - around - 2)}]
    assert ending(messages=filling) == ("model_context_window_exceeded", None)


def test_a_last_message_of_the_assistant_is_continued(server: Server) -> None:
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    _, chat = server.call("/tokenize", {"messages": begun, "continue_final_message": True})
    assert (
        anthropic_client_of(server).messages.count_tokens(model=MODEL, messages=begun).input_tokens
        == chat["count"]
    )


def test_thinking_can_be_turned_off(server: Server) -> None:
    _, chat = server.call("/tokenize", {"messages": QUESTION, "reasoning_effort": "none"})
    count = anthropic_client_of(server).messages.count_tokens
    off = count(
        model=MODEL, messages=QUESTION, thinking={"type": "disabled"}, output_config={"effort": "high"}
    )
    assert count(model=MODEL, messages=QUESTION).input_tokens < off.input_tokens == chat["count"]


def test_anthropic_lists_the_model(server: Server) -> None:
    assert [(one.id, one.max_input_tokens) for one in anthropic_client_of(server).models.list()] == [
        (MODEL, 16384)
    ]


PICTURE = [{"role": "user", "content": [{"type": "image"}]}]
UNENFORCEABLE = {"type": "object", "properties": {"a": {"type": "string", "pattern": "(a)\\1"}}}


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"input": None}, "input"),
        ({"input": PICTURE}, "input[0].content[0].type"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"input": "a" * 20_000}, "input"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"reasoning": {"effort": "frantic"}}, "reasoning.effort"),
        ({"tools": [{"type": "web_search"}, {"type": "function", "name": "a b"}]}, "tools[1].name"),
        (
            {"text": {"format": {"type": "json_schema", "strict": True, "schema": UNENFORCEABLE}}},
            "text.format.schema",
        ),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"top_logprobs": 2}, "top_logprobs"),
    ],
)
def test_a_response_is_refused_in_its_own_words(server: Server, change: Any, param: str) -> None:
    status, reply = server.call("/v1/responses", {"input": "Hi"} | change)
    assert (status, reply["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("change", "status", "kind", "words"),
    [
        ({"messages": []}, 400, "invalid_request_error", "'messages' must"),
        ({"messages": PICTURE}, 400, "invalid_request_error", "'messages[0].content[0].type' is 'image'"),
        ({"system": "a" * 20_000}, 400, "invalid_request_error", "prompt is too long"),
        ({"stop_sequences": [1]}, 400, "invalid_request_error", "'stop_sequences' must"),
        (
            {"tools": [{"name": "f", "input_schema": 1}]},
            400,
            "invalid_request_error",
            "'tools[0].input_schema'",
        ),
        ({"mcp_servers": [{}]}, 400, "invalid_request_error", "'mcp_servers' is not supported"),
        ({"model": "other"}, 404, "not_found_error", "this server has 'parrot'"),
        ({"system": "a" * (16 << 20)}, 413, "request_too_large", "larger than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_message_is_refused_in_its_own_words(
    server: Server, change: Any, status: int, kind: str, words: str
) -> None:
    answer = server.call("/v1/messages", {"max_tokens": 9, "messages": QUESTION} | change)
    assert (answer[0], answer[1]["type"], answer[1]["error"]["type"]) == (status, "error", kind)
    assert words in answer[1]["error"]["message"]


def test_a_base_url_with_the_version_twice(server: Server) -> None:
    status, reply = server.call("/v1/v1/messages", {})
    assert status == 404
    assert "must not end in /v1" in json.dumps(reply)
