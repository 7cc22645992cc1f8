"""What a check works with: the browser, the models, and a server that can be started again on its port."""

import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from clients.page.browser import Browser


@dataclass
class Stage:
    browser: Browser
    binary: Path
    scratch: Path
    """It has the scripted models, and is the server's home."""
    checkpoint: Path
    is_thorough: bool
    url: str = ""
    server: subprocess.Popen[str] | None = None
    pausing: threading.Lock = field(default_factory=threading.Lock)

    def serve(self, models: str, *flags: object, hub: str = "") -> None:
        self.stop()
        port = self.url.rpartition(":")[2] or 0
        files = [self.scratch / f"{name}.gguf" for name in models.split()]
        command = [self.binary, "serve", *files, "--device", "cpu", "--threads", 1, "--port", port, *flags]
        environment = {"HOME": str(self.scratch), "PATH": os.environ["PATH"], "RUST_LOG": "error"}
        environment |= {"HF_ENDPOINT": hub} if hub else {"HF_HUB_OFFLINE": "1"}
        self.server = subprocess.Popen(
            list(map(str, command)), env=environment, stdout=subprocess.PIPE, text=True
        )
        assert self.server.stdout
        self.url = self.server.stdout.readline().split()[-1].removesuffix("/v1")

    def start(self, models: str, *flags: object, hub: str = "") -> Browser:
        self.serve(models, *flags, hub=hub)
        self.browser.start_empty(self.url)
        return self.browser

    def stop(self) -> None:
        if self.server:
            self.server.kill()
            self.server.wait()

    @contextlib.contextmanager
    def hanging(self) -> Iterator[None]:
        assert self.server
        with self.pausing:
            self.server.send_signal(signal.SIGSTOP)
            try:
                yield
            finally:
                self.server.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def slowed(self) -> Iterator[None]:
        """A scripted model fills any context in seconds, so its server gets a fiftieth of the time."""
        is_over = threading.Event()

        def pause_often() -> None:
            while not is_over.wait(0.004):
                with self.hanging():
                    is_over.wait(0.2)

        pauser = threading.Thread(target=pause_often)
        pauser.start()
        try:
            yield
        finally:
            is_over.set()
            pauser.join()

    def file(self, name: str, content: bytes) -> str:
        (self.scratch / name).write_bytes(content)
        return str(self.scratch / name)
