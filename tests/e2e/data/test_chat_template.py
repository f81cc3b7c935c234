"""`tonic tokenize --chat` renders what transformers renders, byte for byte, and gives its ids."""

import json
from pathlib import Path
from typing import Any

import pytest
from jinja2 import TemplateError
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from harness import attempt

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find_cafe",
            "description": "café <open> & 'busy'",
            "parameters": {
                "type": "object",
                "properties": {
                    "zone": {"type": "string", "description": 'A "zone"\n', "enum": ["north", "south"]},
                    "area": {"type": "number", "description": "In km²", "default": 1.5},
                    "tags": {"type": "array", "description": "Any", "items": {"type": "string"}},
                    "rest": {"type": "array", "description": "Untyped", "nullable": True},
                    "when": {
                        "type": "object",
                        "description": "A time",
                        "properties": {"hour": {"type": "integer"}},
                    },
                },
                "required": ["zone"],
            },
        },
    }
]
SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": " Name a river, s'il vous plaît. 😀\n"}
ANSWER = {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nThe Nile."}
ARGUMENTS = {
    "zone": "north",
    "area": 2.0,
    "tags": ["a", "é"],
    "when": {"hour": 9},
    "rest": None,
    "open": True,
}
CALL = {"type": "function", "id": "abc123xyz", "function": {"name": "find_cafe", "arguments": ARGUMENTS}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "find_cafe", "tool_call_id": "abc123xyz", "content": '{"found": 2}'}
REQUESTS: list[dict[str, Any]] = [
    {"messages": [USER], "add_generation_prompt": True},
    {"messages": [SYSTEM, USER, ANSWER, USER, ANSWER], "add_generation_prompt": False},
    {"messages": [USER, USER], "add_generation_prompt": True},
    {
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}],
        "add_generation_prompt": True,
    },
    {
        "messages": [SYSTEM, USER, CALLING, RESULT, ANSWER, USER],
        "tools": TOOLS,
        "add_generation_prompt": True,
    },
]

SNIPPETS = [
    "a\r\n  "
    "{% if 1 %}\n  b  {%- endif %}\n\n {#- c -#}\n d {{- ' e ' -}} \n {%+ if 1 +%}\n{% endif %}{# f #}\n\n",
    " {{ 1 }} {% if 1 %} {% endif %}\n\t{# note #}\n{{ {'a': {'b': 1}} }}{ }",
    r"""{{ 'a\n\t\\\'\x41\u00e9\101\q' "b" }} """
    r"""{{ ["it's", '"\'', '\x00\xa0é\u2028', (1,), (), none, true] }}""",
    "{{ 7 // -2 }} {{ -7 % 3 }} {{ 7 / 2 }} {{ 2 ** 3 ** 2 }} {{ -2 ** 2 }} "
    "{{ 1e16 }} {{ 1e-5 }} {{ 1e15 + 0.5 }}",
    "{{ 1 + 2 * 3 ~ '' | length if 0 else 'no' }} {{ 'ab' * 2 }} "
    "{{ [1] * 2 + [2] }} {{ true + 1 }} {{ 1 if 0 }}",
    "{{ 0 or 'x' }} {{ '' and 1 }} {{ not 1 in [1] }} {{ 'a' not in 'abc' }} {{ 'b' >= 'a' }} {{ 1 == 1.0 }}",
    "{% set s = 'héllo😀' %}{{ s[::-1] }} {{ s[1:-1] }} {{ s[-99:99:2] }} "
    "{{ s[4:1:-2] }} {{ s[9] }} {{ s.1 }}",
    "{{ ' a  b '.split() }} {{ 'a,b,c'.split(',', 1) }} {{ 'xaxb'.strip('xb') }} "
    "{{ 'ab'.endswith(('x', 'b')) }}",
    "{{ 'aXa'.replace('a', 'b', 1) }} {{ 'ab cd'.title() }} {{ 'éB' | capitalize }} {{ 'aa'.find('b') }}",
    "{{ 'a\n\nb' | indent(2) }}|{{ 'a\nb' | indent('>', true) }}|{{ '12' | int }} "
    "{{ 'x' | int(3) }} {{ 2.7 | int }}",
    "{{ dict({'a': 1, 'b': 2}, **{'b': 3}) }} {{ dict(**{'c': 4}) }}",
    "{{ '1.5' | float }} {{ 2 | float }} {{ 'x' | float }} {{ 1 < 2 <= 2 }} {{ 3 > 1 > 2 }} {{ 2 < 1 < 5 }}",
    "{{ x | default('d') }} {{ '' | d('e', true) }} {{ x | length }} "
    "{{ x is iterable }} {{ none.x is defined }}",
    "{% set d = {'b': 1, 'A': [], 'items': 2} %}{{ d | dictsort }} "
    "{{ d['items'] }} {{ d.get('z') }} {{ d | first }}",
    "{{ [3, 1, 3] | unique | list }} {{ ['b', 'A'] | sort(reverse=true) }} "
    "{{ [1, 2] | reverse | join('-') }}",
    "{{ range(5, 0, -2) | reject('gt', 3) | map('string') | list }} {{ 1 if [] | select else 0 }}",
    "{{ messages | selectattr('role', 'in', ['tool']) | map(attribute='name') | join }}{{ 4 is even }}",
    "{{ tools | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}"
    "{{ [{}, [], {1: 2}] | tojson(indent=0) }}",
    "{{ messages | tojson(ensure_ascii=true, separators=(',', ':')) }}{{ messages }}",
    "{% for a, (b, c) in [(1, ('x', 'y')), (2, 'zw'), (3, 'uv')] if a != 2 %}"
    "{{ loop.index }}{{ loop.revindex0 }}{{ loop.previtem }}{{ loop.last }}{{ c }}{% else %}none{% endfor %}",
    "{% set x = 1 %}{% set n = namespace(y=0) %}{% for i in range(9) %}{% if i is odd %}{% continue %}"
    "{% elif i > 5 %}{% break %}{% endif %}{{ x }}{% set x = i %}"
    "{% set n.y = n.y + x %}{% endfor %}{{ x }}{{ n.y }}",
    "{% macro f(n, mark='!') %}{{ n }}{{ f(n - 1, mark=mark) if n else mark }}{{ late }}{% endmacro %}"
    "{% set late = '.' %}{% set text %} {{ f(2) }} {% endset %}{{ text | trim }}",
    "{% generation %}{{ eos_token }}{{ strftime_now('%Y') | length }}{% endgeneration %}{{ documents }}",
]


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    """A tokenizer of bytes and a few control tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<|start|>", "<|user|>", "[INST]"])
    backend.add_tokens(["<think>", "</think>"])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(
        tmp_path
    )
    return tmp_path


def compare(folder: Path, template: str, requests: list[dict[str, Any]]) -> int:
    """Checks that each request is rendered or refused as by transformers. Returns how many were rendered."""
    (folder / "chat_template.jinja").write_bytes(template.encode())
    reference = PreTrainedTokenizerFast.from_pretrained(folder)
    rendered = 0
    for request in requests:
        ours = attempt("tokenize", folder, "--chat", stdin=json.dumps(request))
        options = {key: value for key, value in request.items() if key != "messages"}
        try:
            text = reference.apply_chat_template(request["messages"], tokenize=False, **options)
        except Exception as error:
            # raise_exception() throws exactly this type. Other failures we word in our own way.
            text, message = None, str(error) if type(error) is TemplateError else ""
        if text is None:
            assert ours.returncode > 0
            assert message in ours.stderr
            continue
        assert ours.returncode == 0, ours.stderr
        assert json.loads(ours.stdout)["text"] == text
        assert json.loads(ours.stdout)["ids"] == reference.encode(text, add_special_tokens=False)
        rendered += 1
    return rendered


@pytest.mark.parametrize("snippet", SNIPPETS, ids=range(len(SNIPPETS)))
def test_language(snippet: str, folder: Path) -> None:
    assert compare(folder, snippet, REQUESTS[-1:]) == 1


@pytest.mark.parametrize(
    "family",
    [
        "llama3",
        "tinyllama",
        "qwen2",
        "qwen3",
        "mistral",
        "smollm",
        "olmo",
        "gptoss",
        "gemma3",
        "gemma4",
        "phi",
    ],
)
def test_published_templates(family: str, published_templates: dict[str, str], folder: Path) -> None:
    names = [name for name in published_templates if name.startswith(family)]
    assert names
    for name in names:
        print(name)
        assert compare(folder, published_templates[name], REQUESTS) > 0
