"""Runs every name in llama.cpp's listings of real repositories against a Hub on loopback, and counts the picks.

The listings have names alone, so each file gets a tiny header of the kind that its name gives. No two models
share their `general.finetune`, so hf2q is never spared an ambiguity by finding them to be one model.
"""

import ast
import hashlib
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

LEAST_SHARE = 0.95
ALIGNMENT = 32
PROJECTOR = re.compile("mmproj")
# llama.cpp's own words for drafters, and the spellings in these listings that it misses.
DRAFTER = re.compile(r"mtp-|(?i:dflash|dspark|eagle3)[^/]*$|^MTP/|-draft-")
PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass
class Request:
    repo: str
    tag: str
    # llama.cpp's pick, which is empty if it has none.
    theirs: str


@dataclass
class Answer:
    # The first file that was downloaded, or nothing.
    pick: str
    runs: bool
    offered: list[str]


def read_listings(source: Path) -> tuple[dict[str, list[str]], list[Request]]:
    table = source.read_text(encoding="utf-8").split("real_repos[] = ")[1].split("\n};")[0] + "}"
    literal = re.sub(r"(?m)^\s*//.*$", "", table).replace("{", "[").replace("}", "]")
    listings: dict[str, list[str]] = {}
    requests = []
    for repo, files, plans, _ in ast.literal_eval(literal):
        listings[repo] = []
        for name, *split in files:
            parts = [f"{name}-{part + 1:05}-of-{count:05}.gguf" for count in split for part in range(count)]
            listings[repo] += parts or [name]
        requests += [Request(repo, tag, theirs) for tag, theirs, *_ in plans]
    return listings, requests


def is_companion(name: str) -> bool:
    return bool(PROJECTOR.search(name) or DRAFTER.search(name))


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def with_keys(file: bytes, keys: dict[str, str | int]) -> bytes:
    """Puts keys before the file's own, with padding that keeps its tensors aligned."""
    added = b""
    for key, value in keys.items():
        added += text(key)
        added += (
            struct.pack("<I", 8) + text(value) if isinstance(value, str) else struct.pack("<IH", 2, value)
        )
    added += text("general.description") + struct.pack("<I", 8)
    added += text(" " * (-(len(added) + 8) % ALIGNMENT))
    count = struct.unpack_from("<Q", file, 16)[0] + len(keys) + 1
    return file[:16] + struct.pack("<Q", count) + added + file[24:]


def contents(name: str, model: bytes) -> bytes:
    empty = b"GGUF" + struct.pack("<IQQ", 3, 0, 0)
    if PROJECTOR.search(name):
        return with_keys(empty, {"general.architecture": "clip"})
    if DRAFTER.search(name):
        return with_keys(empty, {"general.architecture": "dflash"})
    part = PART.fullmatch(name)
    if not part:
        return with_keys(model, {"general.finetune": name})
    index, count = int(part[2]) - 1, int(part[3])
    return with_keys(
        empty if index else model, {"general.finetune": name, "split.no": index, "split.count": count}
    )


def start_hub(listings: dict[str, list[str]], model: bytes) -> ThreadingHTTPServer:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            segments = unquote(self.path).split("/")[1:]
            if segments[0] == "api":
                siblings = [{"rfilename": name} for name in listings["/".join(segments[2:4])]]
                body = json.dumps({"sha": "a" * 40, "siblings": siblings}).encode()
            else:
                body = contents("/".join(segments[4:]), model)
            self.send_response(200)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self) -> None:
            self.do_GET()

        def log_message(self, *_: object) -> None:
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 128

    server = Server(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def ask(binary: str, port: int, name: str) -> Answer:
    with tempfile.TemporaryDirectory() as home:
        environment = {"HOME": home, "HF_ENDPOINT": f"http://127.0.0.1:{port}"}
        command = [binary, "parity", name, "--device", "reference", "--tokens", "1", "--json"]
        done = subprocess.run(command, env=environment, cwd=home, capture_output=True, text=True, check=False)
        snapshots = Path(home).glob(".cache/huggingface/hub/*/snapshots/*")
        files = [path.relative_to(top) for top in snapshots for path in top.rglob("*") if path.is_file()]
    offered = done.stderr.strip().partition("one of these names: ")[2]
    return Answer(str(min(files, default="")), done.returncode == 0, offered.split(", ") if offered else [])


def main() -> None:
    binary, source, model = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]).read_bytes()
    listings, requests = read_listings(source)
    port = start_hub(listings, model).server_port
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        names = [f"{request.repo}:{request.tag}".rstrip(":") for request in requests]
        results = list(zip(requests, pool.map(lambda name: ask(binary, port, name), names), strict=True))
        offered = sorted({(request.repo, name) for request, answer in results for name in answer.offered})
        tried = list(pool.map(lambda offer: ask(binary, port, ":".join(offer)), offered))

    for (repo, name), answer in zip(offered, tried, strict=True):
        assert answer.runs and answer.pick == name, f"{repo}:{name} is offered, and gives {answer}"
    for request, answer in results:
        assert not is_companion(answer.pick), f"{request} picks {answer.pick}"
        has_no_model = all(is_companion(name) for name in listings[request.repo])
        assert answer.runs or answer.offered or has_no_model, f"{request} fails, and offers no name"

    bare = [answer for request, answer in results if not request.tag]
    tags = [(request, answer) for request, answer in results if request.tag]
    same = [request for request, answer in tags if answer.pick == request.theirs]
    others = [(request, answer) for request, answer in tags if answer.pick != request.theirs]
    drafters = sum(is_companion(request.theirs) for request, _ in others)
    for request, answer in others:
        assert not answer.pick or is_companion(request.theirs), f"{request} picks {answer.pick}"
    print(f"  {len(listings)} repositories, {len(results)} names: none picks a drafter or a projector")
    print(f"  bare names: {sum(answer.runs for answer in bare)} of {len(bare)} run a model")
    print(
        f"  tags: {len(same)} of {len(tags)} as llama.cpp, which has no file for "
        f"{sum(not request.theirs for request in same)} of them. It picks a drafter for {drafters} of the rest, "
        f"and {len(others) - drafters} are ambiguous"
    )
    print(f"  each of the {len(offered)} names that an error offers runs its file")
    assert len(same) >= LEAST_SHARE * len(tags)
    with_a_model = sum(bool(request.theirs) for request, _ in tags) - drafters
    assert sum(bool(request.theirs) for request in same) >= LEAST_SHARE * with_a_model


if __name__ == "__main__":
    main()
