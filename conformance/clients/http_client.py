"""The least that it takes to call a server on loopback, with no proxy and no retry."""

import http.client
import json
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit


def send(url: str, path: str, body: object, timeout: float = 900) -> http.client.HTTPConnection:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)
    connection.request("POST", path, json.dumps(body), {"content-type": "application/json"})
    return connection


def post(url: str, path: str, body: object) -> dict[str, Any]:
    response = send(url, path, body).getresponse()
    reply: dict[str, Any] = json.load(response)
    if response.status != 200:
        raise RuntimeError(f"{response.status}: {reply}")
    return reply


def arrivals(url: str, path: str, body: dict[str, Any]) -> Iterator[tuple[float, Any]]:
    """Each chunk of a stream, with the time at which it came."""
    connection = send(url, path, body | {"stream": True})
    try:
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                yield time.monotonic(), json.loads(line[len("data: ") :])
    finally:
        connection.close()
