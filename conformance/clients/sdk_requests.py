"""Sends every field, item, block and tool that the SDKs' request types allow.

Each must change the prompt or the reply, or be refused by name, or have a reason in `sdk_verdicts.py`. So whatever a
newer SDK adds fails here until the server obeys it or refuses it.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from typing_extensions import is_typeddict

from clients.http_client import send
from clients.sdk_types import Hint, Json, choices, fields, is_list, is_tag, members, sample, tag
from clients.sdk_verdicts import NO_EFFECT, SAMPLED, SETTINGS, TESTED, VALUES

Put = Callable[[Any], dict[str, Any]]

# The scripted model calls this tool twice, with an argument that does not fit.
WEATHER = {"type": "object", "properties": {"zip": {"type": "integer", "minimum": 1, "maximum": 9}}}
QUESTION = {"role": "user", "content": "Will it rain?"}
MESSAGES = {
    "messages": [QUESTION],
    "tools": [{"name": "weather", "input_schema": WEATHER}],
    "thinking": {"type": "adaptive"},
    "max_tokens": 40,
}
# A route, its type, and a request to which each case adds. The lists grow, and other fields are replaced.
ROUTES: dict[str, tuple[str, Any, dict[str, Any]]] = {
    "chat": (
        "/v1/chat/completions",
        chat_create_params.CompletionCreateParamsBase,
        {
            "messages": [QUESTION],
            "tools": [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}],
            "max_tokens": 40,
        },
    ),
    "completions": (
        "/v1/completions",
        completion_create_params.CompletionCreateParamsBase,
        {"prompt": "Go", "max_tokens": 30},
    ),
    "responses": (
        "/v1/responses",
        response_create_params.ResponseCreateParamsBase,
        {
            "input": [QUESTION],
            "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}],
            "max_output_tokens": 40,
        },
    ),
    "messages": ("/v1/messages", message_create_params.MessageCreateParamsBase, MESSAGES),
    "messages-beta": ("/v1/messages", beta_message_create_params.MessageCreateParamsBase, MESSAGES),
    "embeddings": ("/v1/embeddings", embedding_create_params.EmbeddingCreateParams, {"input": "Goats"}),
}
# A reply is compared by these. Its other fields repeat the request, or tell what was cached.
ANSWER = ("choices", "output", "content", "stop_reason", "data")


@dataclass(frozen=True)
class Outcome:
    status: int
    text: str


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    used_reasons: set[str] = field(default_factory=set)


def call(url: str, route: str, body: dict[str, Any]) -> tuple[int, Any]:
    response = send(url, route, {"temperature": 0} | body).getresponse()
    return response.status, json.load(response)


def matching(patterns: Iterable[str], label: str) -> str | None:
    return next((pattern for pattern in patterns if re.search(f"(?:{pattern})$", label)), None)


def chosen_value(label: str, otherwise: Json) -> Json:
    pattern = matching(VALUES, label)
    return VALUES[pattern] if pattern else otherwise


class Explorer:
    def __init__(self, url: str, route: str, tally: Tally) -> None:
        self.url, self.route, self.tally = url, route, tally
        self.seen: dict[str, Outcome] = {}

    def observe(self, body: dict[str, Any]) -> Outcome:
        key = json.dumps(body)
        if key not in self.seen:
            self.seen[key] = self.ask(body)
        return self.seen[key]

    def ask(self, body: dict[str, Any]) -> Outcome:
        status, reply = call(self.url, self.route, body)
        if status != 200:
            return Outcome(status, reply["error"]["message"])
        answer = json.dumps([reply.get(name) for name in ANSWER])
        prompt = call(self.url, f"{self.route}/render", body)[1] if "embeddings" not in self.route else None
        return Outcome(200, re.sub(r"[a-z]+_[0-9a-f]{24}", "", answer) + json.dumps(prompt))

    def judge(self, label: str, outcome: Outcome, baseline: Outcome) -> bool:
        """Counts a case, and says whether what is inside it needs cases too."""
        if outcome.status != 200:
            own = re.findall(r"[a-z][a-z0-9_]+", label.partition("=")[0])[1:][-3:]
            is_named = outcome.status < 500 and any(word in outcome.text for word in [*own, "has an image"])
            self.tally.counts["refused by name"] += is_named
            if not is_named:
                self.tally.faults.append(f"{label} gets {outcome.status}, without its name: {outcome.text}")
        elif outcome != baseline:
            self.tally.counts["obeyed"] += 1
            return True
        elif reason := matching([*TESTED, *NO_EFFECT], label):
            self.tally.counts[
                "held by a test" if reason in TESTED else "without effect, for a stated reason"
            ] += 1
            self.tally.used_reasons.add(reason)
        else:
            self.tally.faults.append(f"{label} is dropped with a 200")
        return False

    def value(
        self, kind: Hint, put: Put, label: str, baseline: Outcome | None, above: tuple[Any, ...]
    ) -> None:
        """Tries each form of a value. Without a baseline it is required, and is compared with another of its kind."""
        few = [choice for member in members(kind) for choice in choices(member)]
        if few:
            self.choices(few, put, label, baseline)
        for member in members(kind):
            if is_list(member):
                self.items(member, put, label, above)
            elif is_typeddict(member) and member not in above:
                self.record(member, put, f"{label}[{tag(member)}]" if tag(member) else label, baseline, above)
            elif not choices(member) and not is_typeddict(member):
                other = self.observe(put(chosen_value(label, sample(member, 1))))
                self.judge(label, other, baseline or self.observe(put(sample(member))))

    def choices(self, values: list[Any], put: Put, label: str, baseline: Outcome | None) -> None:
        """One of several values may be the default."""
        if baseline is None and len(values) == 1:
            return
        baseline = baseline or self.observe(put(values[0]))
        same = [value for value in values if self.observe(put(value)) == baseline]
        if len(same) == len(values):
            self.judge(label, baseline, baseline)
            return
        for value in values:
            if [value] != same:
                self.judge(f"{label}={value}", self.observe(put(value)), baseline)

    def items(self, kind: Hint, put: Put, label: str, above: tuple[Any, ...]) -> None:
        self.value(get_args(kind)[0], lambda item: put([item]), label, self.observe(put([])), above)

    def record(
        self, kind: Hint, put: Put, label: str, baseline: Outcome | None, above: tuple[Any, ...]
    ) -> None:
        least = sample(kind)
        if pattern := matching(SETTINGS, label):
            least |= SETTINGS[pattern]
        outcome = self.observe(put(least))
        # An object with nothing in it, or one in place of another, is judged by its fields.
        has_content = baseline is not None and (tag(kind) != "" or bool(least))
        if outcome.status != 200 or (has_content and baseline is not None and outcome != baseline):
            if not self.judge(label, outcome, baseline or outcome):
                return
        elif (has_content or baseline is None) and matching([*TESTED, *NO_EFFECT], label):
            self.judge(label, outcome, outcome)
            return
        inner = [field for field in fields(kind) if not is_tag(field) and field.name != "role"]
        if has_content and outcome == baseline and not inner:
            self.judge(label, outcome, outcome)
        for each in inner:

            def put_field(value: Json, name: str = each.name) -> dict[str, Any]:
                return put(least | {name: value})

            self.value(
                each.kind,
                put_field,
                f"{label}.{each.name}",
                None if each.is_required else outcome,
                (*above, kind),
            )


def explore(name: str, urls: dict[str, str], tally: Tally) -> None:
    route, kind, base = ROUTES[name]
    scripted = Explorer(urls["real" if name in ("completions", "embeddings") else "scripted"], route, tally)
    for each in fields(kind):
        label = f"{name}.{each.name}"
        if each.name in SAMPLED:
            # The scripted model says the same however it is sampled.
            plain = {key: value for key, value in base.items() if key != "tools"} | {
                "temperature": 1.0,
                "seed": 1,
            }
            real = Explorer(urls["real"], route, tally)
            real.judge(label, real.observe(plain | {each.name: SAMPLED[each.name]}), real.observe(plain))
            continue

        def put(value: Json, key: str = each.name) -> dict[str, Any]:
            grows = isinstance(value, list) and isinstance(base.get(key), list)
            return base | {key: base[key] + value if grows else value}

        scripted.value(each.kind, put, label, scripted.observe(base), ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("real", help="a server of a real chat model and an embedding model")
    parser.add_argument("scripted")
    urls, tally = vars(parser.parse_args()), Tally()
    for name in ROUTES:
        explore(name, urls, tally)
    unused = {*TESTED, *NO_EFFECT} - tally.used_reasons
    tally.faults += [f"no case needs the verdict on {pattern}" for pattern in unused]
    root = Path(__file__).parents[2]
    tests = "".join(
        path.read_text() for path in [*root.glob("tests/**/*.rs"), *root.glob("crates/*/tests/**/*.rs")]
    )
    tally.faults += [
        f"there is no test named {name}" for name in TESTED.values() if f"fn {name}(" not in tests
    ]
    print("  " + ", ".join(f"{count} {verdict}" for verdict, count in tally.counts.items()))
    if tally.faults:
        sys.exit("\n".join(f"wrong: {fault}" for fault in dict.fromkeys(tally.faults)))


if __name__ == "__main__":
    main()
