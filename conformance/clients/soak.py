"""64 clients share three models with room for two. They hang up, stall and send the largest bodies allowed,
while a fourth model is pulled. Fails on a 5xx, a hang, a slow health check, or memory over the ceiling.
"""

import argparse
import contextlib
import http.client
import json
import random
import re
import shutil
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from clients.folder_hub import serving_library, start_hub
from clients.http_client import post, send
from clients.mixed_load import CLIENTS, FAILURES, WORDS, request
from clients.verdict import require

PULLED = "org/fourth"
CHAT = "/v1/chat/completions"
# A request that is silent for this long has hung.
PATIENCE = 600
# A heap that is not trimmed keeps the tokenizer's 20 MB or more.
MAX_KEPT_BYTES = 12_000_000
ALLOWED = {"200", "400", "408", "413", "429", "hung up", "stalled"}


@dataclass
class Soak:
    url: str
    end: float
    models: list[str]
    # The fields of the largest requests that the server takes.
    largest: list[dict[str, Any]] = field(default_factory=list)

    def remaining(self) -> float:
        return max(self.end - time.monotonic(), 0)


def get(url: str, path: str) -> dict[str, Any]:
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        reply: dict[str, Any] = json.load(connection.getresponse())
        return reply


def memory(process: int, name: str) -> int:
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path(f"/proc/{process}/status").read_text())[0])


def check_idle(url: str, process: int, models: list[str]) -> None:
    before = memory(process, "RssAnon")
    for model in models:
        post(url, "/api/generate", {"model": model, "stream": False})
        post(url, "/api/generate", {"model": model, "stream": False, "keep_alive": 0})
    kept = memory(process, "RssAnon") - before
    require(kept < MAX_KEPT_BYTES, "unloaded models give their memory back", f"{kept / 1e6:.0f} MB are kept")


def largest_bodies(url: str) -> list[dict[str, Any]]:
    """Of one text, of many messages, and of many ids: each within a tenth of the size that is refused."""

    def text(size: int) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": " ".join(WORDS) * size}]}

    def turns(size: int) -> dict[str, Any]:
        return {"messages": [{"role": ("user", "assistant")[nth % 2], "content": "x"} for nth in range(size)]}

    def ids(size: int) -> dict[str, Any]:
        return {"prompt": [7] * 8 * size}

    def is_refused(body: dict[str, Any]) -> bool:
        # The seed is not valid, so nothing is tokenized.
        with contextlib.closing(send(url, CHAT, body | {"seed": "?"})) as connection:
            return connection.getresponse().status == 413

    bodies = []
    for make in (text, turns, ids):
        size = 1000
        while not is_refused(make(size)):
            size *= 2
        while is_refused(make(size)):
            size = size * 9 // 10
        bodies.append(make(size))
    return bodies


def outcome(connection: http.client.HTTPConnection) -> str:
    response = connection.getresponse()
    body = response.read()
    return "failed in a stream" if any(mark in body for mark in FAILURES) else str(response.status)


def one_request(soak: Soak, rng: random.Random) -> str:
    path, body = request(rng, [])
    habit = rng.choices(["patient", "leaves", "reads slowly", "sends slowly", "large"], [60, 20, 5, 5, 10])[0]
    if habit == "sends slowly":
        address = urlsplit(soak.url)
        with socket.create_connection((address.hostname, address.port)) as raw:
            raw.sendall(
                f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900000\r\n\r\n{{".encode()
            )
            time.sleep(min(rng.uniform(1, 20), soak.remaining()))
        return "stalled"
    if habit == "large":
        body = rng.choice(soak.largest)
        path = CHAT if "messages" in body else "/v1/completions"
    elif habit == "reads slowly":
        path = CHAT
        question = [{"role": "user", "content": "Count."}]
        body = {
            "messages": question,
            "stream": True,
            "max_tokens": 64,
            "ignore_eos": True,
            "top_logprobs": 20,
        }
    elif rng.random() < 0.2:
        path = "/api/generate"
        body = {"prompt": " ".join(rng.choices(WORDS, k=8)), "options": {"num_predict": 8}}
    with contextlib.closing(
        send(soak.url, path, body | {"model": rng.choice(soak.models)}, PATIENCE)
    ) as sent:
        if habit == "leaves":
            time.sleep(rng.uniform(0, 3))
            return "hung up"
        if habit == "reads slowly":
            time.sleep(min(rng.uniform(5, 90), soak.remaining()))
            return "stalled"
        return outcome(sent)


def client(soak: Soak, seed: int) -> Counter[str]:
    rng = random.Random(seed)
    outcomes = Counter[str]()
    while soak.remaining():
        try:
            result = one_request(soak, rng)
        except (OSError, http.client.HTTPException) as error:
            result = type(error).__name__
        outcomes[result] += 1
        if result == "429":
            time.sleep(1)
    return outcomes


def pull(soak: Soak) -> object:
    time.sleep(soak.remaining() / 4)
    status = post(soak.url, "/api/pull", {"model": PULLED, "stream": False})["status"]
    soak.models.append(PULLED)
    return status


def watch(soak: Soak) -> tuple[float, int]:
    """The slowest health check, and the most models that were loaded together."""
    slowest, most = 0.0, 0
    while soak.remaining():
        start = time.monotonic()
        get(soak.url, "/health")
        slowest = max(slowest, time.monotonic() - start)
        most = max(most, len(get(soak.url, "/api/ps")["models"]))
        time.sleep(0.2)
    return slowest, most


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf2q", type=Path)
    parser.add_argument("model", type=Path, help="a GGUF file, which is served under three names")
    parser.add_argument("pulled", type=Path, help="a folder with a checkpoint or a GGUF file")
    parser.add_argument("ceiling", type=int, help="in bytes, with room for two of the models")
    parser.add_argument("seconds", type=int)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (home / "models").mkdir()
        models = ["first", "second", "third"]
        for name in models:
            shutil.copy(args.model, home / "models" / f"{name}.gguf")
        flags = ["--models-dir", home / "models", "--memory", args.ceiling, "--ctx", 512, "--threads", 1]
        hub = start_hub({PULLED: args.pulled})
        url, process = stack.enter_context(serving_library(args.hf2q, home, hub, *flags))
        check_idle(url, process, models)
        largest = largest_bodies(url)
        print(f"  the largest bodies have {[len(json.dumps(body)) for body in largest]} bytes")

        soak = Soak(url, time.monotonic() + args.seconds, models, largest)
        with ThreadPoolExecutor(CLIENTS + 2) as pool:
            watched = pool.submit(watch, soak)
            pulled = pool.submit(pull, soak)
            outcomes = sum(pool.map(lambda seed: client(soak, seed), range(CLIENTS)), Counter[str]())
        for name in models:
            post(url, "/v1/completions", {"model": name, "prompt": "Still there?", "max_tokens": 1})
        peak = memory(process, "VmHWM")
        failures = re.findall(r".* status=5\d\d .*", (home / "server.log").read_text())

    slowest, most = watched.result()
    print(f"  in {args.seconds} s: {dict(outcomes)}; peak memory {peak / 1e6:.0f} MB")
    require(set(outcomes) <= ALLOWED and outcomes["200"], "no request failed or hung")
    require(not failures, "the log has no 5xx", failures[:3] or None)
    require(pulled.result() == "success", "the fourth model was pulled, and answers")
    require(most == 2, "the most models in memory", most)
    require(peak <= args.ceiling, f"memory stayed under {args.ceiling / 1e6:.0f} MB")
    require(slowest < 1, "the slowest health check took under a second", round(slowest, 3))


if __name__ == "__main__":
    main()
