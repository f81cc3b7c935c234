"""No drafter changes a bit of any reply, or of how a stream is cut into events."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from drafters import save_drafter
from harness import DEVICE, LOCAL_MPI, tonic
from serving import serving

SCHEMA = {
    "type": "object",
    "properties": {"first name": {"enum": ["Ada", "Adam"]}, "is_member": {"type": "boolean"}},
    "required": ["first name", "is_member"],
    "additionalProperties": False,
}
VARIANTS = [
    {},
    {"top_k": 3},
    {"top_p": 0.3, "n": 3},
    {"top_k": 2, "stop": ["e", "ab"]},
    {"frequency_penalty": 0.1, "presence_penalty": 0.1, "repetition_penalty": 1.05},
    {"min_p": 0.6, "min_tokens": 9, "logit_bias": {"256": 6}},
    {"guided_json": SCHEMA},
    {"guided_regex": "(abc|abd|, )+", "stop": ["abdabd"]},
]
REQUESTS = [
    {
        "prompt": "one two three, " * (1 + 3 * index),
        "max_tokens": 70,
        "logprobs": 2,
        "seed": index,
        "temperature": temperature,
    }
    | variant
    for index, variant in enumerate(VARIANTS)
    for temperature in (0, 1)
]


def events_of(server, request):
    """By choice, and then the usage."""
    body = request | {"stream": True, "stream_options": {"include_usage": True}}
    with server.open("/v1/completions", body) as reply:
        assert reply.status == 200
        *events, last = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
    return sorted((event["choices"][0] for event in events), key=lambda one: one["index"]), last["usage"][
        "completion_tokens"
    ]


def replies_of(folder, *flags, clients):
    with serving(folder, "--kv-cache-tokens", 512, *flags) as server, ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda request: events_of(server, request), REQUESTS))
        names = ["spec_decode_num_draft_tokens", "spec_decode_num_accepted_tokens", "num_preemptions"]
        return replies, [server.metric(f"vllm:{name}_total") for name in names]


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        ("llama", "ngram"),
        ("llama", "itself"),
        ("llama", "dspark"),
        ("windows", "wrapped eagle3"),
        ("windows", "dflash"),
        ("only windows", "itself"),
        ("hybrid", "itself"),
        ("hybrid", "wrapped dspark"),
        ("hybrid experts", "auto"),
    ],
)
def test_a_drafter_changes_no_reply(target_named, tmp_path, target, drafter):
    folder, model, _ = target_named(target)
    if drafter == "itself":
        flags = ["--draft", folder, "--draft-dtype", "int8"]
    elif drafter in ("ngram", "auto"):
        flags = ["--draft", drafter]
    else:
        save_drafter(tmp_path, model, drafter)
        flags = ["--draft", tmp_path, "--draft-dtype", "fp8"]
    expected, (drafted, _, _) = replies_of(folder, "--draft", "none", clients=1)
    assert drafted == 0

    replies, (drafted, accepted, preemptions) = replies_of(folder, *flags, "--draft-tokens", 5, clients=8)
    assert replies == expected
    assert drafted > accepted > (drafted / 2 if drafter == "itself" else 0)
    assert preemptions > 0
    assert replies_of(folder, *flags, clients=1)[0] == expected


@pytest.mark.skipif(DEVICE != "cpu", reason="the ranks are processes on a CPU")
@pytest.mark.parametrize("layout", ["dflash", "eagle3"])
def test_under_tensor_parallelism(target_named, tmp_path, monkeypatch, layout):
    for name, value in LOCAL_MPI.items():
        monkeypatch.setenv(name, value)
    folder, model, _ = target_named("hybrid")
    save_drafter(tmp_path, model, layout)
    flags = [
        "generate",
        folder,
        "--prompt",
        "one two",
        "--seed",
        1,
        "--max-tokens",
        40,
        "--tensor-parallel-size",
        2,
    ]
    assert tonic(*flags, "--draft", tmp_path, "--draft-tokens", 3) == tonic(*flags, "--draft", "none")


def test_a_stream_says_how_many_tokens_were_drafted(target_named):
    folder, _, _ = target_named("llama")
    body = {"prompt": "one", "max_tokens": 13, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True, "include_draft_usage": True}
    with serving(folder, "--draft", folder, "--draft-tokens", 3) as server:
        with server.open("/v1/completions", body) as reply:
            usage = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")][-1]["usage"]
        accepted = server.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert usage["completion_tokens_details"]["accepted_prediction_tokens"] == accepted
        assert accepted == server.metric("vllm:spec_decode_num_draft_tokens_total") >= 8
