"""Tool calls, reasoning and structured replies, with the published templates and the official client."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pytest
from pydantic import BaseModel
from transformers import PreTrainedTokenizerFast

from clients import client_of, openai
from parrot import make_parrot
from serving import Server, serving

# What each family writes to ask for the weather, cut into tokens at awkward places.
SCRIPTS = {
    "qwen3": [
        *["<think>", "\nLook it", " up.\n", "</think>", "\n\nOne moment.\n", "<tool_call>"],
        *[
            '\n{"name": "wea',
            'ther", "arguments": {"ci',
            'ty": "Orl',
            'éans"}}\n',
            "</tool_call>",
            "<|im_end|>",
        ],
    ],
    "llama3_1": ['{"name": "wea', 'ther", "parameters": {"ci', 'ty": "Orl', 'éans"}}', "<|eot_id|>"],
    "gptoss": [
        *[" to=functions.wea", "ther", "<|channel|>", "commentary ", "<|constrain|>", "json", "<|message|>"],
        *['{"ci', 'ty": "Orl', 'éans"}', "<|call|>"],
    ],
}
MARKUP = ["<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|start|>", "<|end|>", "<|return|>"]
QUESTION: Any = [{"role": "user", "content": "Is it raining?"}]


class Alarm(BaseModel):
    day: Literal["Monday", 'the "next" day']
    loud: bool


def tool(name: str, parameters: object) -> Any:
    return {"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}}


WEATHER = tool("weather", {"type": "object", "properties": {"city": {"type": "string"}}})
ALARM = tool("alarm", {**Alarm.model_json_schema(), "additionalProperties": False})


@dataclass
class Family:
    name: str
    folder: Path
    server: Server
    client: Any

    def ask(self, messages: object = QUESTION, **options: Any) -> Any:
        """The choice, which the client's own accumulator must also make out of the stream."""
        options = {"model": self.name, "messages": messages, "seed": 1, "max_tokens": 400, **options}
        whole = self.client.chat.completions.create(**options).choices[0]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in self.client.chat.completions.create(stream=True, **options):
            state.handle_chunk(chunk)
        assert summary(state.current_completion_snapshot.choices[0]) == summary(whole)
        return whole


def calls_of(choice: Any) -> list[tuple[str, str]]:
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]


def summary(choice: Any) -> tuple[Any, ...]:
    reasoning = getattr(choice.message, "reasoning_content", "")
    return reasoning, choice.message.content or "", calls_of(choice), choice.finish_reason


@pytest.fixture(scope="module", params=SCRIPTS)
def family(
    request: pytest.FixtureRequest,
    published_templates: dict[str, str],
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Family]:
    name = request.param
    folder = make_parrot(
        tmp_path_factory.mktemp("parrot") / name, published_templates[name], SCRIPTS[name], MARKUP
    )
    with serving(folder) as server:
        yield Family(name, folder, server, client_of(server))


def test_a_call(family: Family) -> None:
    choice = family.ask(tools=[ALARM, WEATHER])
    said = ("Look it up.", "One moment.") if family.name == "qwen3" else ("", "")
    assert summary(choice) == (*said, [("weather", '{"city": "Orléans"}')], "tool_calls")
    assert choice.message.tool_calls[0].id.startswith("call_")


def test_arguments_are_streamed(family: Family) -> None:
    chunks = family.client.chat.completions.create(
        model=family.name, messages=QUESTION, tools=[WEATHER], stream=True
    )
    pieces = [call.function.arguments for chunk in chunks for call in chunk.choices[0].delta.tool_calls or []]
    assert [piece for piece in pieces if piece] == ['{"ci', 'ty": "Orl', 'éans"}']


def test_the_next_turn_is_prompted_as_by_transformers(family: Family) -> None:
    reply = family.ask(tools=[WEATHER]).message
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Rain"}
    _, ours = family.server.call(
        "/tokenize", {"messages": [*QUESTION, reply.model_dump(), result], "tools": [WEATHER]}
    )

    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Orléans"}}}
    turn = {"role": "assistant", "content": reply.content or "", "tool_calls": [call]}
    if family.name == "qwen3":
        turn["reasoning_content"] = "Look it up."
    theirs = PreTrainedTokenizerFast.from_pretrained(family.folder).apply_chat_template(
        [*QUESTION, turn, result], tools=[WEATHER], add_generation_prompt=True
    )
    assert ours["tokens"] == theirs["input_ids"]


@pytest.mark.parametrize("begun", ["It is", "It is ", "", "<think>\nLook"])
def test_a_message_is_continued_as_by_transformers(family: Family, begun: str) -> None:
    messages = [*QUESTION, {"role": "assistant", "content": begun}]
    _, ours = family.server.call("/tokenize", {"messages": messages, "continue_final_message": True})
    theirs = PreTrainedTokenizerFast.from_pretrained(family.folder).apply_chat_template(
        messages, continue_final_message=True
    )
    assert ours["tokens"] == theirs["input_ids"]


def test_tool_choice_none(family: Family) -> None:
    choice = family.ask(tools=[WEATHER], tool_choice="none")
    assert (calls_of(choice), choice.finish_reason) == ([], "stop")
    assert "Orléans" in choice.message.content


@pytest.mark.parametrize("seed", range(3))
def test_a_forced_call_fits_its_schema(family: Family, seed: int) -> None:
    named = {"tools": [WEATHER, ALARM], "tool_choice": {"type": "function", "function": {"name": "alarm"}}}
    required = {"tools": [ALARM], "tool_choice": "required", "parallel_tool_calls": False}
    for options in (named, required):
        choice = family.ask(seed=seed, **options)
        ((name, arguments),) = calls_of(choice)
        assert (name, choice.message.content, choice.finish_reason) == ("alarm", None, "tool_calls")
        Alarm.model_validate_json(arguments)


def test_a_strict_tool_binds_the_models_own_call(family: Family) -> None:
    cities = {"properties": {"city": {"enum": ["Orly"]}}, "required": ["city"], "additionalProperties": False}
    strict = tool("weather", cities)
    strict["function"]["strict"] = True
    ((name, arguments),) = calls_of(family.ask(tools=[strict], parallel_tool_calls=False))
    assert (name, json.loads(arguments)) == ("weather", {"city": "Orly"})


def test_a_response_format_binds_the_answer_but_not_the_reasoning(family: Family) -> None:
    reply = family.client.chat.completions.parse(
        model=family.name, messages=QUESTION, response_format=Alarm, seed=1, max_tokens=3000
    )
    assert isinstance(reply.choices[0].message.parsed, Alarm)
    if family.name == "qwen3":
        assert reply.choices[0].message.reasoning == "Look it up."


def test_reasoning_effort(family: Family) -> None:
    _, reply = family.server.call(
        "/tokenize", {"messages": QUESTION, "reasoning_effort": "none", "verbosity": "low"}
    )
    if family.name == "llama3_1":
        assert reply == family.server.call("/tokenize", {"messages": QUESTION})[1]
    else:
        prompt = family.server.call("/detokenize", {"tokens": reply["tokens"]})[1]["prompt"]
        assert {"qwen3": "<think>\n\n</think>", "gptoss": "Reasoning: none"}[family.name] in prompt


class TestAModelWithoutTools:
    @pytest.fixture(scope="class")
    @classmethod
    def plain(cls, bf16_export: Path) -> Iterator[Family]:
        with serving(bf16_export) as server:
            yield Family("bf16", bf16_export, server, client_of(server))

    def test_a_call_can_be_forced_and_is_remembered(self, plain: Family) -> None:
        reply = plain.ask(tools=[ALARM], tool_choice="required").message
        Alarm.model_validate_json(reply.tool_calls[0].function.arguments)
        tokens = plain.server.call("/tokenize", {"messages": [*QUESTION, reply.model_dump()]})[1]["tokens"]
        assert '"loud"' in plain.server.call("/detokenize", {"tokens": tokens})[1]["prompt"]

    def test_it_is_shown_the_tools_and_answers(self, plain: Family) -> None:
        tools = [tool("ping", {})]
        assert plain.ask(tools=tools, max_tokens=5, extra_body={"min_tokens": 5}).message.content
        tokens = plain.server.call("/tokenize", {"messages": QUESTION, "tools": tools})[1]["tokens"]
        assert '{"name":"ping"' in plain.server.call("/detokenize", {"tokens": tokens})[1]["prompt"]

    def test_a_loose_schema_is_no_reason_to_fail(self, plain: Family) -> None:
        schema = {"properties": {"a": {"const": 1}, "b": {"$ref": "#/nowhere"}}, "required": ["a"]}
        choice = plain.ask(tools=[tool("f", schema)], tool_choice="required", max_tokens=60)
        assert "".join(calls_of(choice)[0][1].split()).startswith('{"a":1')

    def test_vllms_guides(self, plain: Family) -> None:
        def text(**options: object) -> Any:
            return plain.server.complete(prompt="Answer:", max_tokens=300, seed=1, **options)["text"]

        assert (
            text(guided_choice=["yes", "no"])
            == text(structured_outputs={"choice": ["yes", "no"]})
            in ("yes", "no")
        )
        assert text(guided_regex=r"[0-9]{3}").isdigit()
        Alarm.model_validate_json(text(guided_json=json.dumps(ALARM["function"]["parameters"])))
        assert text(response_format={"type": "json_object"}).lstrip().startswith("{")

    @pytest.mark.parametrize(
        ("options", "param"),
        [
            ({"tools": [tool("two words", {})]}, "tools[0].function.name"),
            ({"tools": [ALARM, ALARM]}, "tools[1].function.name"),
            ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
            ({"tools": [ALARM], "tool_choice": WEATHER}, "tool_choice"),
            (
                {"tools": [{"function": {"name": "f", "strict": True, "parameters": {"$ref": "#/nowhere"}}}]},
                "tools[0].function.parameters",
            ),
            ({"guided_json": {"enum": ["x" * 1000 + str(i) for i in range(1000)]}}, "guided_json"),
            ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex"),
            ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
            (
                {"response_format": {"type": "json_schema", "json_schema": {"type": "integer"}}},
                "response_format.json_schema.schema",
            ),
        ],
    )
    def test_refusals(self, plain: Family, options: dict[str, object], param: str) -> None:
        status, reply = plain.server.call("/v1/chat/completions", {"messages": QUESTION, **options})
        assert (status, reply["error"]["param"]) == (400, param)
