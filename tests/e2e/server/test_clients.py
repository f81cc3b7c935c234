"""Clients with their defaults, given only a URL and a key: a chat, a streamed loop of two calls, and JSON.

The official two are in requirements-dev.txt. The others are tested if they are installed:

    pip install openai-agents 'pydantic-ai-slim[openai,anthropic]' langchain-openai litellm
"""

import asyncio
import json
from collections.abc import Iterator
from typing import Any, Literal

import pytest
from pydantic import BaseModel

from agent_model import ANSWER, make_agent
from clients import anthropic_client_of, client_of
from serving import Server, serving

MODEL, KEY = "agent", "sesame"
QUESTION = "Is it raining?"
MESSAGES: Any = [{"role": "user", "content": QUESTION}]
CALLS = [("locate", {"person": "Ada"}), ("weather", {"city": "Orléans", "days": 2})]
made: list[Any] = []


def locate(person: str) -> str:
    """Says where someone is."""
    made.append(("locate", {"person": person}))
    return "Orléans"


def weather(city: str, days: int) -> str:
    """Gives a forecast."""
    made.append(("weather", {"city": city, "days": days}))
    return "Rain"


FUNCTIONS: Any = {"locate": locate, "weather": weather}
TOOLS: Any = [{"name": name, "parameters": {"type": "object"}} for name in FUNCTIONS]


class Alarm(BaseModel):
    day: Literal["Monday", "Friday"]
    loud: bool


@pytest.fixture(scope="module")
def server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Server]:
    with serving(make_agent(tmp_path_factory.mktemp("clients") / MODEL, *CALLS), "--api-key", KEY) as server:
        yield server


@pytest.fixture(autouse=True)
def environment(server: Server, monkeypatch: pytest.MonkeyPatch) -> None:
    variables = {
        "OPENAI_BASE_URL": server.url + "/v1",
        "OPENAI_API_KEY": KEY,
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": KEY,
        "NO_PROXY": "127.0.0.1",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    made.clear()


def run_chat_loop(next_message: Any) -> str:
    messages = list(MESSAGES)
    while (
        message := next_message(messages, [{"type": "function", "function": t} for t in TOOLS])
    ).tool_calls:
        (call,) = message.tool_calls
        result = FUNCTIONS[call.function.name](**json.loads(call.function.arguments))
        messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": result}]
    return str(message.content)


def test_openai_chat_completions(server: Server) -> None:
    chat = client_of(server, KEY).chat.completions
    assert chat.create(model=MODEL, messages=MESSAGES).choices[0].message.content == ANSWER

    def next_message(messages: Any, tools: Any) -> Any:
        with chat.stream(model=MODEL, messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0].message

    assert (run_chat_loop(next_message), made) == (ANSWER, CALLS)
    reply = chat.parse(model=MODEL, messages=MESSAGES, response_format=Alarm)
    assert isinstance(reply.choices[0].message.parsed, Alarm)


def test_openai_responses(server: Server) -> None:
    responses = client_of(server, KEY).responses
    assert responses.create(model=MODEL, input=QUESTION).output_text == ANSWER

    turn: Any = {"input": QUESTION}
    while turn["input"]:
        with responses.stream(
            model=MODEL, tools=[{"type": "function", **t} for t in TOOLS], **turn
        ) as stream:
            response = stream.get_final_response()
        results = [
            {
                "type": "function_call_output",
                "call_id": call.call_id,
                "output": FUNCTIONS[call.name](**json.loads(call.arguments)),
            }
            for call in response.output
            if call.type == "function_call"
        ]
        turn = {"input": results, "previous_response_id": response.id}
    assert (response.output_text, made) == (ANSWER, CALLS)
    assert isinstance(responses.parse(model=MODEL, input=QUESTION, text_format=Alarm).output_parsed, Alarm)


def test_anthropic(server: Server) -> None:
    client = anthropic_client_of(server, KEY)
    request: Any = {"model": MODEL, "max_tokens": 999, "messages": MESSAGES}
    assert client.messages.create(**request).content[0].text == ANSWER

    tools = [pytest.importorskip("anthropic").beta_tool(function) for function in FUNCTIONS.values()]
    last = client.beta.messages.tool_runner(tools=tools, stream=True, **request).until_done()
    assert (last.content[0].text, made) == (ANSWER, CALLS)
    assert isinstance(client.messages.parse(output_format=Alarm, **request).parsed_output, Alarm)


def test_openai_agents() -> None:
    agents = pytest.importorskip("agents")

    async def run(**options: Any) -> Any:
        result = agents.Runner.run_streamed(agents.Agent(name="Ann", model=MODEL, **options), QUESTION)
        async for event in result.stream_events():
            if event.type == "raw_response_event":
                type(event.data).model_validate(event.data.model_dump(by_alias=True))
        return result.final_output

    async def run_all() -> None:
        assert (
            await agents.Runner.run(agents.Agent(name="Ann", model=MODEL), QUESTION)
        ).final_output == ANSWER
        assert (await run(tools=list(map(agents.function_tool, FUNCTIONS.values()))), made) == (ANSWER, CALLS)
        assert isinstance(await run(output_type=Alarm), Alarm)

    asyncio.run(run_all())


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(provider: str) -> None:
    agent = pytest.importorskip("pydantic_ai").Agent
    model = f"{provider}:{MODEL}"

    async def run_all() -> None:
        assert (await agent(model).run(QUESTION)).output == ANSWER
        async with agent(model, tools=FUNCTIONS.values()).run_stream(QUESTION) as stream:
            assert (await stream.get_output(), made) == (ANSWER, CALLS)
        assert isinstance((await agent(model, output_type=Alarm).run(QUESTION)).output, Alarm)

    asyncio.run(run_all())


@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}])
def test_langchain(options: Any) -> None:
    model = pytest.importorskip("langchain_openai").ChatOpenAI(model=MODEL, **options)
    assert model.invoke(QUESTION).text == ANSWER

    messages = list(MESSAGES)
    while True:
        first, *rest = model.bind_tools(list(FUNCTIONS.values())).stream(messages)
        messages.append(reply := sum(rest, first))
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = FUNCTIONS[call["name"]](**call["args"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    assert (reply.text, made) == (ANSWER, CALLS)
    assert isinstance(model.with_structured_output(Alarm).invoke(QUESTION), Alarm)


@pytest.mark.parametrize("provider", ["openai", "openai/responses", "anthropic"])
def test_litellm(provider: str) -> None:
    litellm = pytest.importorskip("litellm")
    model = f"{provider}/{MODEL}"
    assert litellm.completion(model, MESSAGES).choices[0].message.content == ANSWER

    def next_message(messages: Any, tools: Any) -> Any:
        chunks = list(litellm.completion(model, messages, tools=tools, stream=True))
        return litellm.stream_chunk_builder(chunks).choices[0].message

    assert (run_chat_loop(next_message), made) == (ANSWER, CALLS)
    Alarm.model_validate_json(
        litellm.completion(model, MESSAGES, response_format=Alarm).choices[0].message.content
    )
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, [{"role": "user", "content": "a" * 140_000}])
