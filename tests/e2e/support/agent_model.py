"""A scripted model that acts as an agent: it calls two tools in turn, and then answers."""

import json
from pathlib import Path

from parrot import make_parrot

ANSWER = "It rains in Orléans."

# The prompt's last token is the cue for one stretch of the script.
TEMPLATE = """
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}
  {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor -%}
  <|end|>
{%- endfor %}
{%- set results = messages | selectattr("role", "eq", "tool") | list | length %}
{%- if add_generation_prompt %}<|turn|>assistant: {% endif %}
{%- if add_generation_prompt and tools and results < 2 %}<|cue{{ results }}|>{% endif %}
"""


def make_agent(folder: Path, first: tuple[str, object], second: tuple[str, object]) -> Path:
    """Each call is a tool's name and its arguments."""
    script = [ANSWER[:4], ANSWER[4:], "<|end|>"]
    for index, (name, arguments) in enumerate((first, second)):
        call = json.dumps({"name": name, "arguments": arguments})
        script += [
            f"<|cue{index}|>",
            f"<tool_call>{call[:-6]}",
            f"{call[-6:]}</tool_call>",
            f"<|end{index}|>",
        ]
    make_parrot(folder, TEMPLATE, script, ["<|turn|>"], context=1 << 17)
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    ends = [token["id"] for token in added if token["content"].startswith("<|end")]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder
