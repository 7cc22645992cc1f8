"""Runs hf2q's server, or llama.cpp's, on a free port of loopback."""

import contextlib
import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path


def first_gpu(llama_server: Path) -> str:
    """Unless its device is named, a server that finds no GPU runs on the CPU."""
    listed = subprocess.check_output([llama_server, "--list-devices"], text=True)
    found = re.search(r"^  (\w+): ", listed, re.MULTILINE)
    if not found:
        sys.exit(f"{llama_server} finds no GPU: give the folder of a GPU build")
    return found[1]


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
