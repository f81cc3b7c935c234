"""A tiny random model that writes short replies, and prompts and rewards for it."""

import shlex
import sys
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from harness import parse_lines
from oracle import random_model

TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
END = 256
STOPS = [END, *range(200, 224)]  # So many that a random model's replies differ in length.
MAX_TOKENS = 10

PROMPTS = ["one", "two and two", "what is three?", "<b>four</b> é"]
RECORDS = [{"prompt": prompt, "number": number} for number, prompt in enumerate(PROMPTS)]

# Its first prompt's rewards are all equal. With a file's name, it keeps what it reads.
REWARD_PROGRAM = """
import json, sys
for line in sys.stdin:
    reply = json.loads(line)
    for log in sys.argv[1:]:
        with open(log, "a") as file:
            file.write(line)
    print(sum(reply["completion_ids"]) % 7 / 4 if reply["number"] else 0.1, flush=True)
"""


def reward_of(ids: list[int], number: int) -> float:
    return sum(ids) % 7 / 4 if number else 0.1


def python_command(program: str, *arguments: object) -> str:
    return shlex.join([sys.executable, "-S", "-c", program, *map(str, arguments)])


def logged_replies(log: Path) -> list[dict[str, Any]]:
    return parse_lines(log.read_text())


def save_policy(folder: Path, family: str = "llama", **fields: Any) -> Path:
    """A token for each byte, and four that mark a chat."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|user|>", "<|assistant|>", "<|pad|>"])
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    shape = {"vocab_size": 260, "hidden_size": 96, "intermediate_size": 128, "eos_token_id": STOPS}
    random_model(family, **shape | fields).save_pretrained(folder)
    return folder
