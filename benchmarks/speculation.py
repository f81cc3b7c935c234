#!/usr/bin/env python3
"""Times replies through `tonic serve` with drafts and without, and fails unless they are equal in every bit.

One client asks for each reply in turn. The rate counts from a reply's first token to its last. Prints one
JSON object for each kind of task, greedy and sampled.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

from served import DIRECT, served

Body = dict[str, Any]
Reply = tuple[list[Any], float]  # Each token with its log-probability, and the seconds after the first.

HERE = Path(__file__).parent
LICENCES = Path("/usr/share/common-licenses")


def asking(*questions: str, **fields: Any) -> list[Body]:
    return [{"messages": [{"role": "user", "content": question}], **fields} for question in questions]


def passages() -> list[str]:
    """The longest paragraph of up to 1,000 characters from each of three licences."""
    texts = [(LICENCES / name).read_text() for name in ("Apache-2.0", "GPL-3", "GFDL-1.3")]
    paragraphs = [[" ".join(part.split()) for part in text.split("\n\n")] for text in texts]
    return [max((one for one in own if len(one) <= 1000), key=len) for own in paragraphs]


def functions() -> list[str]:
    source = (HERE / "exactness.py").read_text()
    return re.findall(r"^def .*?(?=\n\n\n)", source, re.MULTILINE | re.DOTALL)[:2]


def usual_tasks() -> dict[str, list[Body]]:
    schema = json.loads((HERE / "order.schema.json").read_text())
    schema.pop("examples")
    as_order = {"type": "json_schema", "json_schema": {"name": "order", "schema": schema}}
    return {
        "quote": asking(*(f"Repeat this passage word for word.\n\n{text}" for text in passages())),
        "edit": asking(
            *(f"Fix the spelling in this text.\n\n{text.replace(' the ', ' teh ')}" for text in passages()),
            *(f"Add a docstring to this function.\n\n```python\n{code}\n```" for code in functions()),
        ),
        "chat": asking("Why is the sky blue?", "Plan a weekend in Lisbon.", "Tell a story about a lost key."),
        "code": asking(
            "Write a Python class for a bank account.",
            "Write a binary search in C.",
            "Write a Python function that merges two sorted lists.",
        ),
        "json": asking(
            "Write an order for three books as JSON.",
            "Write an order for a lamp and a desk as JSON.",
            response_format=as_order,
        ),
    }


def stream(url: str, body: Body) -> Reply:
    is_chat = "messages" in body
    body = {**body, "stream": True, "logprobs": True if is_chat else 0}
    events, times = [], []
    with DIRECT.open(f"{url}/v1/{'chat/' * is_chat}completions", json.dumps(body).encode()) as reply:
        for line in reply:
            if line.startswith(b"data: {") and (logprobs := json.loads(line[6:])["choices"][0]["logprobs"]):
                events.append(logprobs)
                times.append(time.perf_counter())
    return events, times[-1] - times[0]


def draft_counts(url: str) -> list[int]:
    """Rounds, drafts and accepted drafts."""
    with DIRECT.open(f"{url}/metrics") as reply:
        return [
            int(count) for count in re.findall(r"^vllm:spec\S* (\d+)", reply.read().decode(), re.MULTILINE)
        ]


def rate(replies: list[Reply]) -> float:
    return sum(len(tokens) - 1 for tokens, _ in replies) / sum(seconds for _, seconds in replies)


def compare(plain_url: str, drafting_url: str, bodies: list[Body]) -> dict[str, Any]:
    before = draft_counts(drafting_url)
    plain, drafting = zip(
        *((stream(plain_url, one), stream(drafting_url, one)) for one in bodies), strict=True
    )
    _, drafted, accepted = (now - then for now, then in zip(draft_counts(drafting_url), before, strict=True))
    return {
        "tokens": sum(len(tokens) for tokens, _ in plain),
        "drafted": drafted,
        "accepted": accepted,
        "plain_tokens_s": round(rate(list(plain)), 1),
        "tokens_s": round(rate(list(drafting)), 1),
        "ratio": round(rate(list(drafting)) / rate(list(plain)), 3),
        "equal": all(one[0] == other[0] for one, other in zip(plain, drafting, strict=True)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to both servers.")
    parser.add_argument("model")
    parser.add_argument("--draft", default="auto")
    parser.add_argument("--prompts", type=Path, nargs="+", help="files with a text to continue on each line")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--temperature", type=float, default=0.7, help="of the sampled replies")
    args, flags = parser.parse_known_args()
    tasks = usual_tasks()
    if args.prompts:
        tasks = {
            file.stem: [{"prompt": line} for line in file.read_text().splitlines()] for file in args.prompts
        }

    flags += ["--disable-log-requests", "--max-num-seqs", "1"]
    all_equal = True
    with (
        served(args.model, "--draft", "none", *flags) as plain,
        served(args.model, "--draft", args.draft, *flags) as drafting,
    ):
        for temperature in (0, args.temperature):
            for task, bodies in tasks.items():
                settings = {"max_tokens": args.max_tokens, "temperature": temperature, "seed": 1}
                result = compare(plain, drafting, [body | settings for body in bodies])
                print(json.dumps({"task": task, "temperature": temperature, **result}), flush=True)
                all_equal &= result["equal"]
    sys.exit(not all_equal)


if __name__ == "__main__":
    main()
