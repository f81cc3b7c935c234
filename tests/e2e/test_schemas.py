"""Replies under random JSON schemas, judged by the jsonschema package. TONIC_FULL=1 tries more."""

import json
import os
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from harness import ROOT, TONIC, attempt, refusal, tonic
from serving import serving

GENERATIONS = 5000 if os.environ.get("TONIC_FULL") else 500

NAMES = ["id", "name", "größe", 'a "b"', "a\\b", "名前", "type", "x/y", ""]
CONSTANTS = [None, True, 0, -7, 2.5, "", "red", "red wine", "é\n", [1, "a"], {"k": None}]
FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"]
PATTERNS = [
    r"^[A-Z]{2}-\d{3}$",
    r"^(ab|c)+$",
    r"\d\.\d",
    r'^["\\\t]{1,4}',
    r"^[^a-z]{2,5}$",
    r"^[α-ω]+é?$|^-$",
]


class RandomSchemas:
    """Every supported keyword, in combinations that always leave some value valid."""

    def __init__(self, seed: int) -> None:
        self.draw = random.Random(seed)
        self.definitions: dict[str, Any] = {}

    def document(self) -> dict[str, Any]:
        return {**self.any(depth=3), "$defs": self.definitions}

    def any(self, depth: int) -> dict[str, Any]:
        leaves = [self.listed, self.integer, self.number, self.string, self.string, self.simple]
        branches = [
            self.array,
            self.record,
            self.record,
            self.mapping,
            self.union,
            self.tagged,
            self.merged,
            self.tree,
        ]
        if depth == 0 or self.draw.random() < 0.2:
            return self.draw.choice(leaves)()
        return self.draw.choice(branches)(depth - 1)

    def some_of(self, **keywords: Any) -> dict[str, Any]:
        return {name: value for name, value in keywords.items() if self.draw.random() < 0.6}

    def bounds(self, low: float, high: float) -> dict[str, Any]:
        names = (self.draw.choice([f"{end}imum", f"exclusive{end.title()}imum"]) for end in ("min", "max"))
        return self.some_of(**dict(zip(names, (low, high), strict=True)))

    def simple(self) -> dict[str, Any]:
        return {"type": self.draw.sample(["null", "boolean", "integer", "number"], 2)}

    def listed(self) -> dict[str, Any]:
        values = self.draw.sample(CONSTANTS, 4)
        return self.draw.choice(
            [
                {"const": values[0]},
                {"enum": values},
                {"enum": [*values, "ok"], "type": "string", "maxLength": 2},
            ]
        )

    def integer(self) -> dict[str, Any]:
        low, step = self.draw.randint(-(10 ** self.draw.randint(1, 12)), 1000), self.draw.randint(2, 40)
        high = low + step + 10 ** self.draw.randint(1, 6)
        return {"type": "integer", **self.bounds(low, high), **self.some_of(multipleOf=step)}

    def number(self) -> dict[str, Any]:
        low = round(self.draw.uniform(-50, 50), self.draw.randint(0, 4))
        return {"type": "number", **self.bounds(low, low + 10.0 ** self.draw.randint(-6, 3))}

    def string(self) -> dict[str, Any]:
        options = [
            self.some_of(minLength=self.draw.randint(0, 4), maxLength=self.draw.randint(4, 12)),
            {"pattern": self.draw.choice(PATTERNS), **self.some_of(minLength=2, maxLength=7)},
            {"format": self.draw.choice(FORMATS), **self.some_of(maxLength=40)},
        ]
        return {"type": "string", **self.draw.choice(options)}

    def array(self, depth: int) -> dict[str, Any]:
        counts = self.some_of(minItems=self.draw.randint(0, 3), maxItems=self.draw.randint(3, 5))
        return {
            "type": "array",
            "items": self.any(depth),
            **counts,
            **self.some_of(prefixItems=[self.any(0), self.any(0)]),
        }

    def record(self, depth: int) -> dict[str, Any]:
        properties = {name: self.any(depth) for name in self.draw.sample(NAMES, self.draw.randint(1, 4))}
        required = [name for name in properties if self.draw.random() < 0.7]
        others = self.some_of(additionalProperties=self.draw.choice([False, False, True, self.any(0)]))
        return {"type": "object", "properties": properties, "required": required, **others}

    def mapping(self, depth: int) -> dict[str, Any]:
        return {
            "type": "object",
            **self.some_of(additionalProperties=self.any(depth), propertyNames=self.string()),
        }

    def union(self, depth: int) -> dict[str, Any]:
        return {"anyOf": [self.any(depth) for _ in range(self.draw.randint(1, 3))]}

    def tagged(self, depth: int) -> dict[str, Any]:
        options = [
            {"properties": {"tag": {"const": tag}, "value": self.any(depth)}} for tag in ("a", "ab", 1)
        ]
        return {"type": "object", "required": ["tag", "value"], "oneOf": options}

    def merged(self, depth: int) -> dict[str, Any]:
        first = {
            "type": "object",
            "properties": {"n": {"minimum": 3}, "a": self.any(depth)},
            "required": ["a"],
        }
        second = {"properties": {"n": {"type": "integer", "maximum": 11}}, "required": ["n"]}
        return {"allOf": [self.define(first), second]}

    def tree(self, depth: int) -> dict[str, Any]:
        node: dict[str, Any] = {"type": "object", "required": ["leaf", "children"]}
        reference = self.define(node)
        node["properties"] = {
            "leaf": self.any(depth),
            "children": {"type": "array", "items": reference, "maxItems": 2},
        }
        return reference

    def define(self, schema: dict[str, Any]) -> dict[str, Any]:
        name = f"d{len(self.definitions)}"
        self.definitions[name] = schema
        return {"$ref": f"#/$defs/{name}"}


def test_replies_under_random_schemas_are_valid(bf16_export: Path) -> None:
    # The model has never seen JSON, so it is nudged to close what it opens.
    tokenizer = Tokenizer.from_file(str(bf16_export / "tokenizer.json"))
    nudges = {str(tokenizer.token_to_id(mark)): 5 for mark in '"]}'}

    def finishes(seed: int) -> bool:
        schema = RandomSchemas(seed).document()
        body = {
            "messages": [{"role": "user", "content": "JSON:"}],
            "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
            "seed": seed,
            "temperature": 1 + seed % 2,
            "logit_bias": nudges,
            "max_tokens": 450,
        }
        status, reply = server.call("/v1/chat/completions", body)
        assert status == 200, (reply, schema)
        choice = reply["choices"][0]
        if choice["finish_reason"] == "length":
            assert reply["usage"]["completion_tokens"] == body["max_tokens"], (choice, schema)
            return False
        validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
        validator.validate(json.loads(choice["message"]["content"]))
        return True

    with serving(bf16_export) as server, ThreadPoolExecutor(16) as clients:
        finished = sum(clients.map(finishes, range(GENERATIONS * 6 // 5)))
    print(f"{finished} replies ended before the length limit")
    assert finished >= GENERATIONS


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    name: str = Field(max_length=8)


class Home(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    place: tuple[int, bool]
    next_door: "Home | None" = None


def test_generate_takes_a_schema_from_pydantic(bf16_export: Path, tmp_path: Path) -> None:
    file = tmp_path / "home.json"
    flags = ("--prompt", "A home:", "--json-schema", file, "--max-tokens", 500, "--seed", 1)
    file.write_text(json.dumps(Home.model_json_schema(), indent=2), encoding="utf-8-sig", newline="\r\n")
    Home.model_validate_json(tonic("generate", bf16_export, *flags), strict=True)

    cut = attempt("generate", bf16_export, "--prompt", "A home:", "--json-schema", file, "--max-tokens", 3)
    assert (cut.returncode, "cut short" in cut.stderr) == (1, True)

    file.write_text('{"type": "array", "uniqueItems": true}')
    assert "'uniqueItems' is not supported" in refusal("generate", bf16_export, *flags)


def test_bench_masks_follows_the_examples(bf16_export: Path) -> None:
    schema = ROOT / "benchmarks/order.schema.json"
    arguments = ["bench", "masks", bf16_export, "--json-schema", schema, "--json"]  # It takes no device.
    result = json.loads(subprocess.check_output([TONIC, *arguments]))
    assert 0 < result["median_us"] <= result["p99_us"]
