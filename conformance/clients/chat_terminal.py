"""Uses an installed `hf2q chat` at a terminal, as someone with an empty home folder would."""

import fcntl
import os
import pty
import re
import select
import socket
import struct
import sys
import termios
import time
from pathlib import Path

PROMPT = ">>> "
FIGURES = r"tokens/s"


class Terminal:
    def __init__(self, command: list[str], home: Path, **variables: str) -> None:
        moved = ("XDG_", "HF_HOME", "HF_HUB_CACHE", "NO_COLOR")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(moved)}
        self.pid, self.line = pty.fork()
        if self.pid == 0:
            os.chdir(home)
            os.execve(command[0], command, kept | {"HOME": str(home), "TERM": "xterm"} | variables)
        fcntl.ioctl(self.line, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
        self.unread = b""

    def type(self, keys: str) -> None:
        os.write(self.line, keys.encode())

    def until(self, pattern: str) -> str:
        """All that is shown up to the pattern's end."""
        while not (found := re.search(pattern.encode(), self.unread, re.DOTALL)):
            assert select.select([self.line], [], [], 600)[0], f"no {pattern!r} in {self.unread!r}"
            try:
                self.unread += os.read(self.line, 1 << 16)
            except OSError:
                sys.exit(f"the chat ended before {pattern!r}: {self.unread.decode(errors='replace')}")
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown.decode(errors="replace")

    def ask(self, keys: str) -> str:
        self.type(keys + "\r")
        answer = self.until(FIGURES)
        self.until(PROMPT)
        return answer

    def leave(self) -> None:
        self.type("\x04")
        assert os.waitpid(self.pid, 0)[1] == 0


def main() -> None:
    binary, model, home = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    home.mkdir()
    first = Terminal([binary, "chat", model], home)
    first.until(PROMPT)
    assert len(first.ask("What is the capital of France?")) > 60
    first.leave()

    with socket.create_server(("127.0.0.1", 0)) as hub:
        start = time.monotonic()
        # Greedy answers may never end, and other checks share the cores.
        command = [binary, "chat", model, "--temperature", "0", "--max-tokens", "200", "--threads", "1"]
        second = Terminal(command, home, HF_ENDPOINT=f"http://127.0.0.1:{hub.getsockname()[1]}", NO_PROXY="*")
        second.until(PROMPT)
        waited = time.monotonic() - start
        assert "Paris" in second.ask("\x1b[A"), "the arrow key brings back the last chat's line"
        pasted = second.ask("\x1b[200~Repeat this word:\rkumquat\x1b[201~")
        assert "kumquat" in pasted.rsplit("\x1b[?2004l", 1)[1].lower(), f"a paste is one message: {pasted!r}"
        second.type("Write a very long story about a lighthouse.\r")
        second.until(r"\x1b\[\?2004l.{60}")
        second.type("\x03")
        assert FIGURES not in second.until("Stopped")
        second.until(PROMPT)
        second.ask("Say hello.")
        second.leave()
        assert not select.select([hub], [], [], 0)[0], "the second start called the Hub"
    print(f"  it answers, and Ctrl-C stops an answer; the second start took {waited:.2f} s, with no network")


if __name__ == "__main__":
    main()
