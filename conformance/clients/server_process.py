"""Runs hf2q's server, or llama.cpp's, on a free port of loopback."""

import contextlib
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator


@contextlib.contextmanager
def serving(*command: object) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, direct = f"http://127.0.0.1:{port}", urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        [*map(str, command), "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while True:
                with contextlib.suppress(OSError):
                    direct.open(f"{url}/health")
                    break
                if server.poll() is not None:
                    raise RuntimeError(f"{command} ended before it served")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()
