"""Puts two servers behind vllm-router: its cache hits against one server's, and what killing a replica costs."""

import http.client
import json
import random
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from clients.http_client import arrivals, post

CHAT = "/v1/chat/completions"
CONVERSATIONS, TURNS, STREAMS = 16, 4, 8
LEAST_SHARE = 0.9
WORDS = ["pier", "goat", "tide", "piano", "crate", "lamp", "rope", "bell", "fog", "oar", "net", "gull"]


@contextmanager
def running(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def get(url: str, path: str) -> dict[str, Any] | None:
    with suppress(OSError, ValueError):
        connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)
        connection.request("GET", path)
        return dict(json.load(connection.getresponse()))
    return None


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def opening(seed: int) -> list[dict[str, str]]:
    notes = " ".join(random.Random(seed).choices(WORDS, k=90))
    return [{"role": "user", "content": f"My notes: {notes}. Name one."}]


def hit_rate(url: str) -> float:
    def converse(seed: int) -> list[dict[str, Any]]:
        messages, usages = opening(seed), []
        for _ in range(TURNS):
            reply = post(url, CHAT, {"model": "any", "messages": messages, "max_tokens": 4, "temperature": 0})
            answer = {"role": "assistant", "content": reply["choices"][0]["message"]["content"]}
            messages += [answer, {"role": "user", "content": "Another."}]
            usages.append(reply["usage"])
        return usages

    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        usages = [usage for each in pool.map(converse, range(CONVERSATIONS)) for usage in each]
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return float(cached / sum(usage["prompt_tokens"] for usage in usages))


def broken_streams(url: str, replica: str, process: subprocess.Popen[str]) -> tuple[int, int]:
    """Kills a replica once every stream has begun. Returns the streams that it held, and those that broke."""
    begun = threading.Barrier(STREAMS + 1, timeout=300)

    def ends_well(seed: int) -> bool:
        body = {"model": "any", "messages": opening(seed), "max_tokens": 400, "ignore_eos": True}
        chunks = (chunk for _, chunk in arrivals(url, CHAT, body))
        # The first chunk comes before the request has a slot.
        next(chunk for chunk in chunks if chunk["choices"][0]["delta"].get("content"))
        begun.wait()
        with suppress(OSError, http.client.HTTPException):
            return any(choice["finish_reason"] for chunk in chunks for choice in chunk.get("choices", []))
        return False

    with ThreadPoolExecutor(STREAMS) as pool:
        outcomes = pool.map(ends_well, range(100, 100 + STREAMS))
        begun.wait()
        time.sleep(0.5)
        held = (get(replica, "/get_load") or {})["load"]
        process.kill()
        return held, list(outcomes).count(False)


def main() -> None:
    binary, model, router = sys.argv[1:]
    with ExitStack() as stack:

        def serve() -> tuple[str, subprocess.Popen[str]]:
            flags = ["--no-config", "--port", "0", "--device", "cpu", "--threads", "1", "--ctx", "1024"]
            process = stack.enter_context(running([binary, "serve", model, *flags]))
            assert process.stdout
            return process.stdout.readline().split()[-1], process

        (alone, _), (first, doomed), (second, _) = serve(), serve(), serve()
        port = free_port()
        flags = [
            "--host",
            "127.0.0.1",
            "--port",
            port,
            "--prometheus-host",
            "127.0.0.1",
            "--prometheus-port",
            free_port(),
        ]
        flags += ["--policy", "cache_aware", "--cache-threshold", "0.6", "--log-level", "error"]
        routing = stack.enter_context(running([router, *flags, "--worker-urls", first, second]))
        threading.Thread(target=lambda: routing.stdout and routing.stdout.read(), daemon=True).start()
        url = f"http://127.0.0.1:{port}"
        while not get(url, "/v1/models"):
            assert routing.poll() is None, "the router ended"
            time.sleep(0.2)

        one, two = hit_rate(alone), hit_rate(url)
        print(f"  cache hits: {two:.1%} with two replicas, {one:.1%} with one server")
        assert one > 0.5 and two >= LEAST_SHARE * one
        held, broken = broken_streams(url, first, doomed)
        print(f"  a killed replica held {held} of {STREAMS} streams, and {broken} broke")
        assert 0 < held == broken < STREAMS
        hit_rate(url)
        print("  then every conversation was answered again")


if __name__ == "__main__":
    main()
