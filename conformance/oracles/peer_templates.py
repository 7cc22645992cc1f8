"""Renders chat templates with transformers, and prints each case as JSON. `text` is null where it raised."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template


def say(role: str, content: str, **more: object) -> dict[str, object]:
    return {"role": role, "content": content, **more}


PARAMETERS = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "description": 'The "postal" code'},
        "days": {"type": "integer", "description": "How many", "minimum": 1},
    },
    "required": ["zip"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "a < b & café", "parameters": PARAMETERS},
    }
]
CALL = {
    "id": "call_1",
    "type": "function",
    "function": {"name": "weather", "arguments": {"zip": "01234", "days": 2}},
}
QUESTION = say("user", "Will it rain?")
TURNS = [say("user", "  Hi 👋\n"), say("assistant", "Hello.\n\n你好"), say("user", "{{ 1 + 1 }} <b> & 'x'")]
CASES: dict[str, dict[str, Any]] = {
    "one message": {"messages": [QUESTION]},
    "turns": {"messages": [say("system", "Be brief."), *TURNS]},
    "a late system message": {"messages": [*TURNS, say("system", "Be brief.")]},
    "an empty message": {"messages": [say("user", "")]},
    "thinking off": {"messages": TURNS, "enable_thinking": False},
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "a call and its result": {
        "messages": [
            QUESTION,
            say("assistant", "", reasoning_content="Look it up.", tool_calls=[CALL]),
            say("tool", "Rain", tool_call_id="call_1"),
        ],
        "tools": TOOLS,
    },
}
NESTED = {"name": "weather", "arguments": {"zip": 'a\n"b"', "days": [1.5, None, {"dry": True}], "on": False}}
LOOP = [
    *CASES["a call and its result"]["messages"],
    say(
        "assistant",
        "More.",
        reasoning_content="And again.",
        tool_calls=[{**CALL, "id": "call_2", "function": NESTED}],
    ),
    say("tool", '{"rain": "é"}', tool_call_id="call_2"),
    say("assistant", "Yes.", reasoning_content="So it will."),
    say("user", "Thanks."),
]
for switch in ({}, {"enable_thinking": True}, {"enable_thinking": True, "preserve_thinking": True}):
    for last, messages in (("result", LOOP[:5]), ("question", LOOP)):
        CASES[f"a tool loop up to a {last}, with {switch}"] = {"messages": messages, "tools": TOOLS, **switch}
CASES["low effort"] = {"messages": LOOP, "tools": TOOLS, "enable_thinking": True, "reasoning_effort": "low"}


def render(template: str, variables: dict[str, Any]) -> str | None:
    others = {name: value for name, value in variables.items() if name != "messages"}
    try:
        texts, _ = render_jinja_template([variables["messages"]], chat_template=template, **others)
    except jinja2.TemplateError:
        return None
    return str(texts[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="a template, or a tokenizer_config.json")
    rows = []
    for path in parser.parse_args().files:
        template = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            template = json.loads(template)["chat_template"]
        for name, case in CASES.items():
            variables = case | {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"}
            text = render(template, variables)
            rows.append(
                {"name": f"{path.name}, {name}", "template": template, "variables": variables, "text": text}
            )
    json.dump(rows, sys.stdout)


if __name__ == "__main__":
    main()
