"""One conversation in the words of each API, as its official client keeps and sends it."""

import json
from dataclasses import dataclass, field
from typing import Any

from clients import anthropic_client_of, client_of, openai
from serving import Server


@dataclass
class Reply:
    reasoning: str
    text: str
    calls: list[tuple[str, Any]]
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: int = field(compare=False)
    call_ids: list[str] = field(compare=False)


class Conversation:
    """`tools` have a name, a description and parameters. `extensions` go into every request."""

    def __init__(self, server: Server, system: str, tools: list[Any], key: str = "-", **extensions: object):
        self.openai, self.anthropic = client_of(server, key), anthropic_client_of(server, key)
        self.model = self.openai.models.list().data[0].id
        self.system, self.tools = system, tools
        self.options: Any = {"model": self.model, "extra_body": extensions}
        self.history: list[Any] = []

    def say(self, text: str) -> None:
        self.history.append({"role": "user", "content": text})

    def give_results(self, results: dict[str, str]) -> None:
        raise NotImplementedError

    def ask(self, max_tokens: int, stream: bool = False) -> Reply:
        """The reply, which joins the history."""
        raise NotImplementedError


class Chat(Conversation):
    def give_results(self, results: dict[str, str]) -> None:
        self.history += [{"role": "tool", "tool_call_id": i, "content": text} for i, text in results.items()]

    def ask(self, max_tokens: int, stream: bool = False) -> Reply:
        request = self.options | {
            "messages": [{"role": "system", "content": self.system}, *self.history],
            "tools": [{"type": "function", "function": tool} for tool in self.tools],
            "max_tokens": max_tokens,
        }
        create = self.openai.chat.completions.create
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in create(stream=True, stream_options={"include_usage": True}, **request):
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        else:
            reply = create(**request)
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        self.history.append(message.model_dump())
        return Reply(
            getattr(message, "reasoning_content", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.prompt_tokens_details.cached_tokens,
            [call.id for call in calls],
        )


class Responses(Conversation):
    """Sends all the items each time."""

    def give_results(self, results: dict[str, str]) -> None:
        self.history += [
            {"type": "function_call_output", "call_id": i, "output": text} for i, text in results.items()
        ]

    def remember(self, response: Any) -> None:
        self.history += [item.model_dump(exclude_none=True) for item in response.output]

    def ask(self, max_tokens: int, stream: bool = False) -> Reply:
        request = self.options | {
            "instructions": self.system,
            "input": self.history,
            "tools": [{"type": "function", **tool} for tool in self.tools],
            "max_output_tokens": max_tokens,
        }
        if stream:
            with self.openai.responses.stream(**request) as events:
                *_, last = events
            response = last.response
        else:
            response = self.openai.responses.create(**request)
        self.remember(response)
        calls = [item for item in response.output if item.type == "function_call"]
        return Reply(
            "".join(item.content[0].text for item in response.output if item.type == "reasoning"),
            response.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            response.usage.input_tokens,
            response.usage.output_tokens,
            response.usage.input_tokens_details.cached_tokens,
            [call.call_id for call in calls],
        )


class ResponsesByPreviousId(Responses):
    def remember(self, response: Any) -> None:
        self.options["previous_response_id"] = response.id
        self.history = []


class ResponsesByReference(Responses):
    def remember(self, response: Any) -> None:
        self.history += [{"type": "item_reference", "id": item.id} for item in response.output]


class Messages(Conversation):
    def give_results(self, results: dict[str, str]) -> None:
        blocks = [{"type": "tool_result", "tool_use_id": i, "content": text} for i, text in results.items()]
        self.history.append({"role": "user", "content": blocks})

    def ask(self, max_tokens: int, stream: bool = False) -> Reply:
        accounts = f"x-anthropic-billing-header: turn={len(self.history)};"
        request = self.options | {
            "system": [{"type": "text", "text": text} for text in (accounts, self.system)],
            "messages": self.history,
            "tools": [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
                for tool in self.tools
            ],
            "max_tokens": max_tokens,
        }
        if stream:
            with self.anthropic.messages.stream(**request) as events:
                message = events.get_final_message()
        else:
            message = self.anthropic.messages.create(**request)
        self.history.append({"role": "assistant", "content": message.content})
        calls = [block for block in message.content if block.type == "tool_use"]
        return Reply(
            "".join(block.thinking for block in message.content if block.type == "thinking"),
            "".join(block.text for block in message.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            message.usage.input_tokens + message.usage.cache_read_input_tokens,
            message.usage.output_tokens,
            message.usage.cache_read_input_tokens,
            [call.id for call in calls],
        )


DIALECTS = [Chat, Responses, ResponsesByPreviousId, ResponsesByReference, Messages]
