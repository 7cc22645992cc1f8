"""64 clients of every protocol, who often hang up. Fails on a server's error, or on memory over the ceiling."""

import argparse
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from clients.http_client import post, send

CLIENTS = 64
WORDS = [
    "rain",
    "river",
    "stone",
    "cloud",
    "lamp",
    "window",
    "paper",
    "garden",
    "engine",
    "letter",
    "number",
    "orange",
]
FAILURES = (b'"server_error"', b'"api_error"', b'"generation_failed"')
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}


def request(rng: random.Random, history: list[dict[str, str]]) -> tuple[str, dict[str, Any]]:
    length = rng.choices([4, 60, 1500], [80, 18, 2])[0]
    history.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=length))})
    body: dict[str, Any] = {"stream": rng.random() < 0.7, "max_tokens": rng.choice([1, 4, 24])}
    tools = [{"type": "function", "function": {"name": "count", "parameters": SCHEMA}}]
    choices: list[tuple[str, dict[str, Any]]] = [
        ("/v1/chat/completions", {"messages": history, "n": rng.choice([1, 1, 2])}),
        ("/v1/chat/completions", {"messages": history, "json_schema": SCHEMA}),
        ("/v1/chat/completions", {"messages": history, "tools": tools, "tool_choice": "required"}),
        ("/v1/completions", {"prompt": history[-1]["content"], "echo": length < 10, "logprobs": 1}),
        ("/v1/responses", {"input": history, "max_output_tokens": body["max_tokens"]}),
        ("/v1/messages", {"messages": history}),
    ]
    path, own = rng.choice(choices)
    return path, body | own


def client(url: str, seed: int, end: float) -> Counter[str]:
    rng, outcomes, history = random.Random(seed), Counter[str](), list[dict[str, str]]()
    while time.monotonic() < end:
        if rng.random() < 0.2 or sum(len(message["content"]) for message in history) > 3000:
            history.clear()
        patience = rng.choice([rng.uniform(0.001, 10), 900, 900])
        connection = send(url, *request(rng, history), timeout=min(patience, max(end - time.monotonic(), 1)))
        try:
            response = connection.getresponse()
            if rng.random() < 0.15:
                response.read(rng.randint(1, 900))
                raise TimeoutError
            body = response.read()
            outcomes[
                "failed in a stream" if any(mark in body for mark in FAILURES) else str(response.status)
            ] += 1
            history.append({"role": "assistant", "content": "Go on."})
        except TimeoutError:
            outcomes["hung up"] += 1
            history.pop()
        connection.close()
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    for name in ("process", "ceiling", "seconds"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    end = time.monotonic() + args.seconds
    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = sum(pool.map(lambda seed: client(args.url, seed, end), range(CLIENTS)), Counter[str]())
    post(args.url, "/v1/completions", {"prompt": "Still there?"})
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{args.process}/status").read_text())[0])
    print(
        f"  in {args.seconds} s: {dict(outcomes)}; peak memory {peak / 1e6:.0f} MB of {args.ceiling / 1e6:.0f} MB"
    )
    if set(outcomes) - {"200", "400", "429", "hung up"} or not outcomes["200"] or peak > args.ceiling:
        sys.exit("wrong: a request failed, or memory went over its ceiling")


if __name__ == "__main__":
    main()
