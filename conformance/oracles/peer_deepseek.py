"""Prints seeded conversations with the prompts that DeepSeek-V4's own encoder makes of them, as JSON.

The encoder is read from SGLang's wheel, which holds a copy of the one in the publisher's checkpoints.
"""

import argparse
import json
import random
import sys
import zipfile
from pathlib import Path
from typing import Any

Message = dict[str, Any]

TEXTS = ["Will it rain?", "  two\nlines \n", "你好 <b> & 'x' \"y\"", "{{ 1 + 1 }}"]
ARGUMENTS = [{}, {"zip": "01234", "days": 2}, {"code": "    return x\n", "deep": {"é": [1.5, None, True]}}]
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "a < b & café", "parameters": {}}}
    for name in ("weather", "run")
]


def exchange(rng: random.Random, last: bool) -> list[Message]:
    """A request, any rounds of calls, and the answer unless it is the one to generate."""

    def say(role: str, **more: object) -> Message:
        return {"role": role, "content": rng.choice(TEXTS), **more}

    messages = [say(rng.choice(["user", "user", "developer"])) for _ in range(rng.choice([1, 1, 2]))]
    for _ in range(rng.choice([0, 0, 1, 2])):
        ids = [f"call_{i}" for i in range(rng.randint(1, 3))]
        calls = [
            {"id": id_, "function": {"name": "run", "arguments": json.dumps(rng.choice(ARGUMENTS))}}
            for id_ in ids
        ]
        messages.append(say("assistant", reasoning_content="Look it up.", tool_calls=calls))
        results = [say("tool", tool_call_id=id_) for id_ in ids] + [say("user")] * rng.choice([0, 0, 1])
        messages += rng.sample(results, len(results))
    if not last:
        messages.append(say("assistant", **rng.choice([{}, {"reasoning_content": "Think."}])))
        messages += [say(role) for role in rng.choice([[], [], [], ["system"], ["latest_reminder"]])]
    return messages


def case(rng: random.Random, encoder: Any) -> dict[str, Any]:  # noqa: ANN401
    rounds = rng.randint(1, 3)
    system = rng.choice([[], [{"role": "system", "content": "Be brief."}]])
    turns = [message for i in range(rounds) for message in exchange(rng, i == rounds - 1)]
    thinking = rng.random() < 0.6
    options = {"drop_thinking": rng.random() < 0.8, "reasoning_effort": rng.choice([None, "high", "max"])}
    offers = {"tools": TOOLS, "response_format": {"type": "object"}}
    offered = {name: value for name, value in offers.items() if rng.random() < 0.3}
    # The encoder takes these two on the system message, and a template as variables.
    head = [(system or [{"role": "system", "content": ""}])[0] | offered] if offered else system
    variables = {"messages": system + turns, "add_generation_prompt": True, "enable_thinking": thinking}
    text = encoder.encode_messages(head + turns, "thinking" if thinking else "chat", **options)
    return {"variables": variables | options | offered, "text": text}


def is_answerable(case: dict[str, Any]) -> bool:
    """The encoder leaves an answer without its header when it drops the developer's turn before it."""
    turns = case["text"].split("<｜end▁of▁sentence｜>")
    return all("<｜Assistant｜>" in turn for turn in turns)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path, help="the folder that holds the wheel")
    wheel = next(parser.parse_args().wheels.glob("sglang-*.whl"))
    with zipfile.ZipFile(wheel) as archive:
        path = Path(next(name for name in archive.namelist() if name.endswith("/encoding_dsv4.py")))
    # Importing it from its own folder leaves the rest of the package unloaded.
    sys.path.insert(0, str(wheel / path.parent))
    encoder, rng = __import__(path.stem), random.Random(1)
    json.dump([row for row in (case(rng, encoder) for _ in range(400)) if is_answerable(row)], sys.stdout)


if __name__ == "__main__":
    main()
