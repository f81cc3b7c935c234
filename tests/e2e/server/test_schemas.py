"""Replies under random schemas and those that libraries write, judged by jsonschema and pydantic.

TONIC_FULL=1 tries more.
"""

import json
import os
import random
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import pydantic
import pytest
from jsonschema import Draft202012Validator
from jsonschema.validators import validator_for
from pydantic import BaseModel, Field, TypeAdapter
from tokenizers import Tokenizer

from harness import ROOT, TONIC, attempt, refusal, tonic
from serving import Server, serving

GENERATIONS = 5000 if os.environ.get("TONIC_FULL") else 500
SAMPLES = GENERATIONS // 100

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
    r"^(?!.*aa)(?=.*b)[ab]+$",
]


class RandomSchemas:
    """Every supported keyword, in combinations that always leave some value valid."""

    def __init__(self, seed: int) -> None:
        self.draw = random.Random(seed)
        self.definitions: dict[str, Any] = {}

    def document(self) -> dict[str, Any]:
        return {**self.any(depth=3), "$defs": self.definitions}

    def any(self, depth: int) -> dict[str, Any]:
        leaves = [
            self.listed,
            self.integer,
            self.number,
            self.string,
            self.string,
            self.simple,
            self.distinct,
        ]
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

    def distinct(self) -> dict[str, Any]:
        few = [{"enum": ["a", "ab", 1, None]}, {"type": "integer", "minimum": -1, "maximum": 11}]
        items = self.draw.choice([*few, {"pattern": "^[ab]{1,2}$"}, self.number(), self.string()])
        return {"type": "array", "items": items, "uniqueItems": True, **self.some_of(minItems=3, maxItems=5)}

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
        names = self.draw.choice([{"propertyNames": self.string()}, {}])
        values = self.some_of(additionalProperties=self.any(depth), patternProperties={"^[a-m]": self.any(0)})
        counts = self.some_of(minProperties=0 if names else 1, maxProperties=2)
        return {"type": "object", **names, **values, **counts}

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


class Writer:
    """Samples replies under a schema from a model that has never seen JSON."""

    MAX_TOKENS = 450

    def __init__(self, server: Server, tokenizer: Tokenizer) -> None:
        self.server = server
        self.nudges = {str(tokenizer.token_to_id(mark)): 5 for mark in '"]}'}  # To close what it opens.

    def ask(self, schema: Any, seed: int = 0, n: int = 1, **strictness: bool) -> tuple[int, Any]:
        wrapper = {"name": "reply", "schema": schema, **strictness}
        body = {
            "messages": [{"role": "user", "content": "JSON:"}],
            "response_format": {"type": "json_schema", "json_schema": wrapper},
            "seed": seed,
            "n": n,
            "temperature": 1 + seed % 2,
            "logit_bias": self.nudges,
            "max_tokens": self.MAX_TOKENS,
        }
        return self.server.call("/v1/chat/completions", body)

    def valid_replies(self, schema: Any, seed: int = 0, n: int = 1, strict: bool = True) -> list[str]:
        """Those that ended before the length limit, once jsonschema has passed them."""
        status, reply = self.ask(schema, seed, n, strict=strict)
        assert status == 200, (reply, schema)
        texts = [each["message"]["content"] for each in reply["choices"] if each["finish_reason"] == "stop"]
        assert reply["usage"]["completion_tokens"] >= (n - len(texts)) * self.MAX_TOKENS, (reply, schema)
        dialect = validator_for(schema, Draft202012Validator)
        for text in texts:
            dialect(schema, format_checker=dialect.FORMAT_CHECKER).validate(json.loads(text))
        return texts


@pytest.fixture(scope="module")
def writer(bf16_export: Path) -> Iterator[Writer]:
    with serving(bf16_export) as server:
        yield Writer(server, Tokenizer.from_file(str(bf16_export / "tokenizer.json")))


def test_replies_under_random_schemas_are_valid(writer: Writer) -> None:
    def finishes(seed: int) -> int:
        return len(writer.valid_replies(RandomSchemas(seed).document(), seed, strict=seed % 4 < 2))

    with ThreadPoolExecutor(16) as clients:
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


class Colour(Enum):
    RED = "red"
    GREEN = "green"
    GREY = "grey"


# pydantic is the judge of these too. Its schemas for the second lot allow more than it does.
EXACT_TYPES: list[Any] = [
    *(Home, Colour, Literal[1, "a", None], tuple[()], tuple[int, ...], pydantic.JsonValue, Path, bytes),
    *(date, time, datetime, UUID, pydantic.UUID1, pydantic.UUID4, pydantic.UUID7, Fraction),
    *(IPv4Address, IPv6Address, pydantic.IPvAnyAddress, pydantic.IPvAnyInterface),
    *(pydantic.SecretStr, pydantic.Base64Bytes, pydantic.Base64UrlBytes, pydantic.AnyUrl),
    *(set[str], set[Path], set[UUID], set[float], frozenset[int | None], dict[Colour, int], dict[UUID, bool]),
    Annotated[set[Colour], Field(min_length=3)],
    Annotated[float, Field(gt=0, le=100, multiple_of=0.25)],
    Annotated[str, Field(pattern=r"^\w+-\d$", min_length=4, max_length=9)],
    Annotated[dict[Annotated[str, Field(pattern="^x-")], int], Field(min_length=1, max_length=2)],
]
WIDER_TYPES: list[Any] = [
    Decimal,
    timedelta,
    pydantic.HttpUrl,
    pydantic.FilePath,
    pydantic.ByteSize,
    dict[int, str],
]


@pytest.mark.parametrize("annotation", EXACT_TYPES + WIDER_TYPES, ids=lambda annotation: str(annotation)[:40])
def test_pydantic_types_are_enforced(writer: Writer, annotation: Any) -> None:
    adapter = TypeAdapter(annotation)
    texts = writer.valid_replies(adapter.json_schema(), n=SAMPLES)
    assert texts
    for text in texts if annotation in EXACT_TYPES else []:
        adapter.validate_json(text)


WRITTEN = json.loads(Path(__file__).with_name("library_schemas.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", WRITTEN)
def test_forms_that_other_libraries_write_are_enforced(writer: Writer, name: str) -> None:
    assert writer.valid_replies(WRITTEN[name], n=SAMPLES)


def test_one_of_500_constants(writer: Writer) -> None:
    options = [{"const": f"zone/{n}", "title": f"Zone {n}", "description": "A zone."} for n in range(500)]
    assert len(writer.valid_replies({"type": "string", "oneOf": options}, n=SAMPLES)) == SAMPLES


def test_only_a_strict_schema_is_refused(writer: Writer) -> None:
    schema = {
        "type": "array",
        "items": {"enum": [1, 2]},
        "minItems": 1,
        "maxItems": 1,
        "contains": {"const": 1},
    }
    by_guide = writer.server.call("/v1/completions", {"prompt": "JSON:", "guided_json": schema})
    for status, reply in (writer.ask(schema, strict=True), by_guide):
        assert (status, "#/contains: 'contains'" in reply["error"]["message"]) == (400, True)
    for _, reply in (writer.ask(schema), writer.ask(schema, strict=False)):
        assert json.loads(reply["choices"][0]["message"]["content"]) in ([1], [2])


def test_generate_takes_a_schema_from_pydantic(bf16_export: Path, tmp_path: Path) -> None:
    file = tmp_path / "home.json"
    flags = ("--prompt", "A home:", "--json-schema", file, "--max-tokens", 500, "--seed", 1)
    file.write_text(json.dumps(Home.model_json_schema(), indent=2), encoding="utf-8-sig", newline="\r\n")
    Home.model_validate_json(tonic("generate", bf16_export, *flags), strict=True)

    cut = attempt("generate", bf16_export, "--prompt", "A home:", "--json-schema", file, "--max-tokens", 3)
    assert (cut.returncode, "cut short" in cut.stderr) == (1, True)

    file.write_text('{"type": "array", "contains": {}}')
    assert "'contains' is not supported" in refusal("generate", bf16_export, *flags)


def test_bench_masks_follows_the_examples(bf16_export: Path) -> None:
    schema = ROOT / "benchmarks/order.schema.json"
    arguments = ["bench", "masks", bf16_export, "--json-schema", schema, "--json"]  # It takes no device.
    result = json.loads(subprocess.check_output([TONIC, *arguments]))
    assert 0 < result["median_us"] <= result["p99_us"]
