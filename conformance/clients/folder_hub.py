"""A Hub on loopback whose repositories are folders, and a server that starts with no model and pulls from it."""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


@functools.cache
def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def start_hub(repositories: dict[str, Path]) -> str:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            segments = unquote(urlsplit(self.path).path).split("/")[1:]
            is_listing = segments[0] == "api"
            folder = repositories.get("/".join(segments[2:4] if is_listing else segments[:2]))
            if folder is None:
                return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
            files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
            if is_listing:
                siblings = [{"rfilename": name} for name in files if not name.startswith(".")]
                return self.answer(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode(), {})
            if path := files.get("/".join(segments[4:])):
                return self.send_file(path)
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound"})

        def do_HEAD(self) -> None:
            self.do_GET()

        def send_file(self, path: Path) -> None:
            size = path.stat().st_size
            first, _, last = self.headers.get("Range", "").removeprefix("bytes=").partition("-")
            start = int(first or 0)
            end = min(int(last) + 1, size) if last else size
            headers = {"ETag": digest(path), "X-Repo-Commit": COMMIT}
            if first:
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
            with path.open("rb") as file:
                file.seek(start)
                self.answer(206 if first else 200, file.read(end - start), headers)

        def answer(self, status: int, body: bytes, headers: dict[str, str]) -> None:
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            pass

    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{hub.server_port}"


@contextlib.contextmanager
def serving_library(binary: Path, home: Path, hub: str, *flags: object) -> Iterator[tuple[str, int]]:
    """Gives the server's URL and its process's id. Its library is in `home`, and so is its log."""
    command = [str(word) for word in (binary, "serve", "--device", "cpu", "--port", 0, *flags)]
    environment = {"HOME": str(home), "HF_ENDPOINT": hub, "PATH": os.environ["PATH"]}
    with (
        (home / "server.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log, text=True) as server,
    ):
        try:
            words = server.stdout.readline().split() if server.stdout else []
            if not words:
                raise RuntimeError((home / "server.log").read_text())
            yield words[-1], server.pid
        finally:
            server.kill()
