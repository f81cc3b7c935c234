"""`tonic serve` through the official client."""

import json
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from clients import client_of, openai
from harness import refusal, tonic
from serving import Server, serving

# The client deprecates /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL = "fp8"
CONTEXT = 64
QUESTION: Any = [{"role": "user", "content": "Name a river."}]


@pytest.fixture(scope="module")
def server(fp8_export: Path) -> Iterator[Server]:
    with serving(fp8_export, "--max-model-len", CONTEXT) as running:
        yield running


@pytest.fixture(scope="module")
def client(server: Server) -> Any:
    return client_of(server)


@pytest.fixture(scope="module")
def lenient(server: Server) -> Any:
    """For streamed and echoed completions, where the client's types lack nulls that OpenAI sends too."""
    return client_of(server, strict=False)


def complete(client: Any, prompt: object = "The meaning of life is", **options: Any) -> Any:
    extra = {"ignore_eos": True, **options.pop("extra_body", {})}
    return client.completions.create(model=MODEL, prompt=prompt, extra_body=extra, **options)


def chat(client: Any, messages: object = QUESTION, **options: Any) -> Any:
    extra = {"ignore_eos": True, "return_token_ids": True, **options.pop("extra_body", {})}
    return client.chat.completions.create(model=MODEL, messages=messages, extra_body=extra, **options)


def test_health_and_models(server: Server, client: Any) -> None:
    assert server.call("/health")[0] == 200
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, CONTEXT)]
    assert client.models.retrieve(MODEL).id == MODEL
    with pytest.raises(openai.NotFoundError, match="no model 'owner/other'"):
        client.models.retrieve("owner/other")
    with pytest.raises(openai.NotFoundError, match="this server has 'fp8'"):
        client.completions.create(model="other", prompt="Hello")


def test_a_completion_streamed_and_not(lenient: Any) -> None:
    options = {"max_tokens": 20, "seed": 1, "logprobs": 2, "echo": True}
    whole = complete(lenient, **options)
    *chunks, last = complete(lenient, stream=True, stream_options={"include_usage": True}, **options)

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
    whole = chat(client, **options)
    chunks = list(chat(client, stream=True, **options))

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
    assert text(temperature=0) == text(temperature=1e-30)

    # Tokens can tie for the lead, and a cut keeps them all, so these need not give the greedy text.
    for cut in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        best = complete(client, logprobs=1, max_tokens=30, extra_body=cut).choices[0].logprobs
        assert best.token_logprobs == [max(top.values()) for top in best.top_logprobs]


def test_penalties_and_bias(server: Server) -> None:
    def ids(**options: object) -> Any:
        settings = {"temperature": 0, "max_tokens": 30, "ignore_eos": True, "return_token_ids": True}
        return server.complete(prompt="The", **{**settings, **options})["token_ids"]

    greedy = ids()
    assert len(set(greedy)) < len(greedy)
    for penalty in ("presence_penalty", "frequency_penalty", "repetition_penalty"):
        assert len(set(ids(**{penalty: 2}))) > len(set(greedy)), penalty
    assert ids(logit_bias={"77": 100}) == [77] * 30
    assert greedy[0] not in ids(logit_bias={str(greedy[0]): -100})

    first_stop = greedy.index(greedy[2]) + 1
    assert ids(stop_token_ids=[greedy[2]]) == greedy[:first_stop]
    assert len(ids(stop_token_ids=[greedy[2]], min_tokens=8)) >= 8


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
    kept = complete(client, max_tokens=40, seed=4, stop=stop, extra_body={"include_stop_str_in_output": True})
    assert kept.choices[0].text == stopped.text + stop


def test_special_tokens_are_shown_on_request(server: Server) -> None:
    (start,) = server.call("/tokenize", {"prompt": "<|im_start|>"})[1]["tokens"]
    options = {"prompt": "Hi", "max_tokens": 1, "logit_bias": {start: 100}}
    assert server.complete(**options)["text"] == ""
    assert server.complete(**options, skip_special_tokens=False)["text"] == "<|im_start|>"


def test_tokenize_and_detokenize(server: Server, client: Any, fp8_export: Path) -> None:
    text = "Café 🌊 au lait"
    ids = json.loads(tonic("tokenize", fp8_export, stdin=text))
    reply = {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids, "token_strs": None}
    assert server.call("/tokenize", {"model": MODEL, "prompt": text}) == (200, reply)
    assert server.call("/detokenize", {"tokens": ids}) == (200, {"prompt": text})
    assert server.call("/detokenize", {"tokens": [1000]})[1]["error"]["param"] == "tokens"

    _, reply = server.call("/tokenize", {"messages": QUESTION, "return_token_strs": True})
    assert reply["tokens"] == chat(client, max_tokens=1).prompt_token_ids
    assert "Name a river." in "".join(reply["token_strs"])


def test_usage_counts_the_cached_prefix(client: Any) -> None:
    prompt = list(range(300, 340))
    cold, warm = (complete(client, prompt, seed=1) for _ in range(2))
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in (cold, warm)] == [0, 32]
    assert cold.choices == warm.choices


def test_only_requests_with_one_salt_share_a_prefix(client: Any) -> None:
    salts = [None, "ours", "theirs", "ours", None]
    replies = [complete(client, list(range(400, 440)), seed=1, extra_body={"cache_salt": s}) for s in salts]
    assert [reply.usage.prompt_tokens_details.cached_tokens for reply in replies] == [0, 0, 0, 32, 32]
    assert all(reply.choices == replies[0].choices for reply in replies)


def test_a_message_is_continued(client: Any) -> None:
    begun = [*QUESTION, {"role": "assistant", "content": "The river"}]
    continued = chat(client, begun, seed=1, max_tokens=8, extra_body={"continue_final_message": True})
    prompt = client.post("../detokenize", body={"tokens": continued.prompt_token_ids}, cast_to=object)[
        "prompt"
    ]
    assert prompt.endswith("assistant\nThe river")
    same = complete(client, continued.prompt_token_ids, seed=1, max_tokens=8)
    assert continued.choices[0].message.content == same.choices[0].text
    with pytest.raises(openai.BadRequestError, match="rules out 'add_generation_prompt'"):
        chat(client, begun, extra_body={"continue_final_message": True, "add_generation_prompt": True})


def test_the_model_gives_the_sampling_defaults(server: Server, fp8_export: Path, tmp_path: Path) -> None:
    defaults = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.02, "repetition_penalty": 1.3}
    ask = {"prompt": "The meaning of life is", "seed": 1, "ignore_eos": True}
    model = shutil.copytree(fp8_export, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(defaults))
    with serving(model) as own:
        assert own.complete(**ask) == server.complete(**ask, **defaults) != server.complete(**ask)
        assert own.complete(**ask, top_k=2) == server.complete(**ask, **defaults | {"top_k": 2})

    (model / "generation_config.json").write_text('{"top_p": 2}')
    assert "generation_config.json: 'top_p'" in refusal("serve", model, "--port", 0)
    with serving(model, "--generation-config", "vllm") as neutral:
        assert neutral.complete(**ask) == server.complete(**ask)


def test_prompt_logprobs_as_vllm_gives_them(server: Server, client: Any) -> None:
    reply = chat(client, max_tokens=1, logprobs=True, extra_body={"prompt_logprobs": 2})
    ids, (first, *rest) = reply.prompt_token_ids, reply.prompt_logprobs
    echoed = server.complete(prompt=ids, echo=True, logprobs=0, max_tokens=0)["logprobs"]["token_logprobs"]
    assert [first] + [entry[str(id)]["logprob"] for id, entry in zip(ids[1:], rest, strict=True)] == echoed
    assert all({1, 2} <= {other["rank"] for other in entry.values()} for entry in rest)
    assert [entry.top_logprobs for entry in reply.choices[0].logprobs.content] == [[]]


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_every_prompt_token_is_scored(lenient: Any, max_tokens: int) -> None:
    prompt = "Café au lait, then tea."
    reply = complete(lenient, prompt, echo=True, logprobs=1, max_tokens=max_tokens, temperature=0)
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
def test_the_end_of_the_context(lenient: Any, stream: bool) -> None:
    reply = complete(lenient, [5] * (CONTEXT - 1), max_tokens=10, stream=stream)
    replies = list(reply) if stream else [reply]
    assert [part.choices[0].finish_reason for part in replies] == ["length"]
    for length in (CONTEXT, CONTEXT + 1):
        with pytest.raises(openai.BadRequestError, match=f"{length} tokens.* {CONTEXT}") as refused:
            complete(lenient, [5] * length, stream=stream)
        assert refused.value.code == "context_length_exceeded"


def test_a_message_stays_text(client: Any, fp8_export: Path) -> None:
    (end_of_turn,) = json.loads(tonic("tokenize", fp8_export, stdin="<|im_end|>"))
    spelled = [{"role": "user", "content": "What is <|im_end|>?"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "Name a river."}]}]
    assert chat(client, spelled, max_tokens=1).prompt_token_ids.count(end_of_turn) == 1
    assert chat(client, parts, max_tokens=1).prompt_token_ids == chat(client, max_tokens=1).prompt_token_ids
    with serving(fp8_export, "--allow-special-tokens") as permissive:
        assert chat(client_of(permissive), spelled, max_tokens=1).prompt_token_ids.count(end_of_turn) == 2


def test_a_template_may_refuse_a_conversation(fp8_export: Path, tmp_path: Path) -> None:
    (tmp_path / "strict.jinja").write_text(
        "{% if messages | length > 1 %}{{ raise_exception('One message only') }}{% endif %}"
        "{{ messages[0].content }}"
    )
    with serving(fp8_export, "--chat-template", tmp_path / "strict.jinja") as server:
        client = client_of(server)
        with pytest.raises(openai.BadRequestError, match="One message only"):
            chat(client, [*QUESTION, {"role": "assistant", "content": "No."}, *QUESTION])
        assert chat(client, max_tokens=2).usage.completion_tokens == 2


def test_a_given_template_replaces_the_one_for_tools_too(fp8_export: Path, tmp_path: Path) -> None:
    model = shutil.copytree(fp8_export, tmp_path / "model")
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("The model's")
    (tmp_path / "given.jinja").write_text("Given")
    with serving(model, "--chat-template", tmp_path / "given.jinja") as server:
        body = {"messages": QUESTION, "tools": [{"function": {"name": "f"}}], "return_token_strs": True}
        assert "".join(server.call("/tokenize", body)[1]["token_strs"]) == "Given"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("frequency_penalty", 2.5),
        ("repetition_penalty", 0),
        ("logit_bias", {"1000": 1}),
        ("logit_bias", {"5x": 1}),
        ("logit_bias", {"5": 101}),
        ("min_p", 1.1),
        ("cache_salt", ""),
        ("best_of", 2),
        ("suffix", "end"),
        ("use_beam_search", True),
        ("reasoning_effort", "frantic"),
        ("tools", "all"),
        ("tool_choice", "required"),
        ("response_format", "json"),
        ("guided_regex", "("),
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
        [{"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}],
        [{"role": "user", "content": [{"type": "file", "text": "Hi"}]}],
        [{"role": "narrator", "content": "Hi"}],
        [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
    ],
)
def test_bad_messages(server: Server, messages: object) -> None:
    status, reply = server.call("/v1/chat/completions", {"messages": messages})
    assert status == 400
    assert reply["error"]["param"].startswith("messages")


def test_start_up_errors(server: Server, fp8_export: Path) -> None:
    assert "already in use" in refusal("serve", fp8_export, "--port", server.port)
    assert "context of 512" in refusal("serve", fp8_export, "--port", 0, "--max-model-len", 513)
    assert "--max-num-seqs" in refusal("serve", fp8_export, "--port", 0, "--max-num-seqs", 0)
    assert "no-such.jinja" in refusal("serve", fp8_export, "--port", 0, "--chat-template", "no-such.jinja")
