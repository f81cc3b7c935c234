"""`tonic serve` through the official client."""

import json
import shutil
import signal
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from harness import refusal, skip_unless_ci, tonic
from serving import Server, serving

try:
    import openai
    from openai.types.chat import ChatCompletion, ChatCompletionChunk
except ImportError:
    openai = None  # type: ignore[assignment]

# The client deprecates /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "fp8"
CONTEXT = 64
QUESTION: Any = [{"role": "user", "content": "Name a river."}]


def client_of(server: Server, key: str = "unused") -> Any:
    if openai is None:
        skip_unless_ci("needs the openai package")
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=server.url + "/v1", api_key=key, max_retries=0, http_client=direct)


@pytest.fixture(scope="module")
def server(fp8_export: Path) -> Iterator[Server]:
    with serving(fp8_export, "--max-model-len", CONTEXT) as running:
        yield running


@pytest.fixture(scope="module")
def client(server: Server) -> Any:
    return client_of(server)


def complete(client: Any, prompt: object = "The meaning of life is", **options: Any) -> Any:
    extra = {"ignore_eos": True, **options.pop("extra_body", {})}
    return client.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **options)


def chat(client: Any, messages: object = QUESTION, **options: Any) -> Any:
    extra = {"ignore_eos": True, "return_token_ids": True}
    return client.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **options)


def test_health_and_models(server: Server, client: Any) -> None:
    assert server.call("/health")[0] == 200
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, CONTEXT)]
    with pytest.raises(openai.NotFoundError, match="this server has 'fp8'"):
        client.completions.create(model="other", prompt="Hello")


def test_a_completion_streamed_and_not(client: Any) -> None:
    options = {"max_tokens": 20, "seed": 1, "logprobs": 2, "echo": True}
    whole = complete(client, **options)
    *chunks, last = complete(client, stream=True, stream_options={"include_usage": True}, **options)

    choice = whole.choices[0]
    parts = [chunk.choices[0] for chunk in chunks]
    assert choice.text.startswith("The meaning of life is")
    assert "".join(part.text for part in parts) == choice.text
    for field in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        assert [x for part in parts for x in getattr(part.logprobs, field)] == getattr(choice.logprobs, field)
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
    assert (last.choices, last.usage) == ([], whole.usage)
    assert whole.usage.completion_tokens == 20
    assert whole.usage.total_tokens == len(choice.logprobs.tokens)


def test_a_chat_streamed_and_not(client: Any) -> None:
    options = {"max_completion_tokens": 12, "seed": 2, "logprobs": True, "top_logprobs": 3}
    whole = ChatCompletion.model_validate(chat(client, **options).to_dict())
    chunks = [ChatCompletionChunk.model_validate(c.to_dict()) for c in chat(client, stream=True, **options)]

    choice: Any = whole.choices[0]
    parts: Any = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == choice.message.role == "assistant"
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [3] * 12
    assert parts[-1].finish_reason == choice.finish_reason == "length"


@pytest.mark.parametrize("temperature", [0, 1])
def test_eight_at_once_reply_as_each_does_alone(client: Any, passages: list[str], temperature: float) -> None:
    def ask(index: int) -> Any:
        options = {"temperature": temperature, "seed": index, "top_p": 0.9, "max_tokens": 24}
        text = passages[index][: 4 * index + 4]
        if index % 2:
            return chat(client, [{"role": "user", "content": text}], logprobs=True, **options).choices
        return complete(client, text, logprobs=1, **options).choices

    alone = [ask(index) for index in range(8)]
    with ThreadPoolExecutor(8) as clients:
        assert list(clients.map(ask, range(8))) == alone


def test_sampling_controls(client: Any) -> None:
    def text(**options: Any) -> str:
        return str(complete(client, max_tokens=30, **options).choices[0].text)

    assert text(seed=-5) == text(seed=-5) != text(seed=6)
    assert text() != text()
    assert text(temperature=0) == text(top_p=1e-6) == text(temperature=1e-30)
    best = complete(client, logprobs=1, extra_body={"top_k": 1}).choices[0].logprobs
    assert best.token_logprobs == [max(top.values()) for top in best.top_logprobs]


def test_batched_prompts_and_n(client: Any, fp8_export: Path) -> None:
    texts = ["Never trust a", "All things"]
    ids = [json.loads(tonic("tokenize", fp8_export, stdin=text)) for text in texts]
    batch = complete(client, texts, n=3, seed=3)
    assert [choice.index for choice in batch.choices] == list(range(6))
    assert len({choice.text for choice in batch.choices}) == 6
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (len(ids[0] + ids[1]), 6 * 16)
    assert complete(client, ids, n=3, seed=3).choices == batch.choices
    assert complete(client, ids[1], seed=3).choices[0].text == batch.choices[3].text


def test_a_stop_string(client: Any) -> None:
    text = complete(client, max_tokens=40, seed=4).choices[0].text
    stop = text[20:27]
    stopped = complete(client, max_tokens=40, seed=4, stop=["no such text", stop]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(stop)], "stop")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_every_prompt_token_is_scored(client: Any, max_tokens: int) -> None:
    prompt = "Café au lait, then tea."
    reply = complete(client, prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
    logprobs = reply.choices[0].logprobs
    assert len(logprobs.tokens) == reply.usage.prompt_tokens + max_tokens
    assert logprobs.token_logprobs[0] is None
    assert logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[1:] == [
        top[token] for token, top in zip(logprobs.tokens[1:], logprobs.top_logprobs[1:], strict=True)
    ]
    count = reply.usage.prompt_tokens
    for token, offset in zip(logprobs.tokens[:count], logprobs.text_offset[:count], strict=True):
        assert token.startswith("bytes:\\x") or prompt.startswith(token, offset)
    assert logprobs.text_offset[count:] == [len(prompt)] * max_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_the_end_of_the_context(client: Any, stream: bool) -> None:
    reply = complete(client, [5] * (CONTEXT - 1), max_tokens=10, stream=stream)
    replies = list(reply) if stream else [reply]
    assert [part.choices[0].finish_reason for part in replies] == ["length"]
    for length in (CONTEXT, CONTEXT + 1):
        with pytest.raises(openai.BadRequestError, match=f"{length} tokens.* {CONTEXT}") as refused:
            complete(client, [5] * length, stream=stream)
        assert refused.value.code == "context_length_exceeded"


def test_a_message_stays_text(client: Any, fp8_export: Path) -> None:
    (end_of_turn,) = json.loads(tonic("tokenize", fp8_export, stdin="<|im_end|>"))
    spelled = [{"role": "user", "content": "What is <|im_end|>?"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Name a river."}]}]
    assert chat(client, spelled, max_tokens=1).prompt_token_ids.count(end_of_turn) == 1
    assert chat(client, parts, max_tokens=1).prompt_token_ids == chat(client, max_tokens=1).prompt_token_ids
    with serving(fp8_export, "--allow-special-tokens") as lenient:
        assert chat(client_of(lenient), spelled, max_tokens=1).prompt_token_ids.count(end_of_turn) == 2


def test_a_template_may_refuse_a_conversation(fp8_export: Path, tmp_path: Path) -> None:
    model = shutil.copytree(fp8_export, tmp_path / MODEL)
    (model / "chat_template.jinja").write_text(
        "{% if messages | length > 1 %}{{ raise_exception('Roles must alternate') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    with serving(model) as server:
        client = client_of(server)
        with pytest.raises(openai.BadRequestError, match="Roles must alternate"):
            chat(client, QUESTION * 2)
        assert chat(client, max_tokens=2).usage.completion_tokens == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("frequency_penalty", 0.5),
        ("presence_penalty", -1),
        ("repetition_penalty", 1.1),
        ("logit_bias", {"5": 10}),
        ("min_p", 0.1),
        ("best_of", 2),
        ("suffix", "end"),
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("tool_choice", "required"),
        ("response_format", {"type": "json_object"}),
        ("max_tokns", 5),
        ("max_tokens", 0),
        ("max_tokens", 2**64 - 1),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("n", 0),
        ("seed", 0.5),
        ("stop", [1]),
        ("stream", "yes"),
        ("logprobs", 21),
    ],
)
def test_no_parameter_is_ignored_in_silence(server: Server, name: str, value: object) -> None:
    for path, body in (
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": QUESTION}),
    ):
        status, reply = server.call(path, {**body, name: value})
        assert (status, reply["error"]["param"]) == (400, name)
        assert reply["error"]["type"] == "invalid_request_error"


def test_parameters_that_change_nothing_are_accepted(server: Server) -> None:
    idle = {
        "frequency_penalty": 0.0,
        "logit_bias": {},
        "best_of": 1,
        "user": "u",
        "suffix": None,
        "top_k": -1,
    }
    assert server.complete(prompt="Hi", seed=1, **idle) == server.complete(prompt="Hi", seed=1)


@pytest.mark.parametrize("prompt", [None, "", [], [[]], [1000], [-1], [2**32 + 1], [1.5], [1, "a"], {}, 7])
def test_a_bad_prompt(server: Server, prompt: object) -> None:
    status, reply = server.call("/v1/completions", {"prompt": prompt})
    assert (status, reply["error"]["param"]) == (400, "prompt")


@pytest.mark.parametrize(
    "messages",
    [
        [],
        ["Hi"],
        [{"role": "user"}],
        [{"role": "narrator", "content": "Hi"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    ],
)
def test_bad_messages(server: Server, messages: object) -> None:
    status, reply = server.call("/v1/chat/completions", {"messages": messages})
    assert status == 400
    assert reply["error"]["param"].startswith("messages")


def test_the_defaults_keep_others_out(server: Server) -> None:
    assert server.url.startswith("http://127.0.0.1:")
    assert server.call("/v1/models", Host="other.example")[0] == 403
    assert server.call("/v1/completions", {"prompt": "Hi"}, Origin="https://other.example")[0] == 403


def test_the_key_guards_all_but_the_health_check(fp8_export: Path) -> None:
    with serving(fp8_export, "--api-key", "sesame", "--served-model-name", "mine") as server:
        assert server.call("/health")[0] == 200
        assert {server.call(path)[0] for path in ("/v1/models", "/v1/completions", "/other")} == {401}
        assert [model.id for model in client_of(server, "sesame").models.list()] == ["mine"]
        with pytest.raises(openai.AuthenticationError):
            client_of(server, "wrong").models.list()


def test_ctrl_c_is_a_clean_exit(fp8_export: Path) -> None:
    with serving(fp8_export) as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(timeout=60) == 0


def test_start_up_errors(server: Server, fp8_export: Path) -> None:
    assert "already in use" in refusal("serve", fp8_export, "--port", server.url.rsplit(":", 1)[1])
    assert "context of 512" in refusal("serve", fp8_export, "--port", 0, "--max-model-len", 513)
    assert "--max-num-seqs" in refusal("serve", fp8_export, "--port", 0, "--max-num-seqs", 0)
