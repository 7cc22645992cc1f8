"""Runs one turn of a coding agent through `hf2q launch`, with an empty home and a cleared environment.

Start it in a network namespace of its own. The model reads `note.txt` with a tool, and then says `Done.`
"""

import argparse
import fcntl
import re
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

TASK = "What does the note say?"
ARGUMENTS = {
    "claude": ["-p", TASK, "--allowedTools", "Bash"],
    # Its own sandbox cannot be made inside this one.
    "codex": ["exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK],
    "opencode": ["run", TASK],
}
SET_INTERFACE_FLAGS, UP = 0x8914, 1


def raise_loopback() -> None:
    if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
        sys.exit("this is not a network namespace of its own")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf2q", "client", "model", "programs"):
        parser.add_argument(name)
    args = parser.parse_args()
    raise_loopback()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        work = Path(home, "work")
        work.mkdir()
        (work / "note.txt").write_text("kumquat\n")
        node = Path(shutil.which("node") or "node").parent
        command = [
            args.hf2q,
            "launch",
            args.client,
            args.model,
            "--device",
            "cpu",
            "--",
            *ARGUMENTS[args.client],
        ]
        environment = {"HOME": home, "PATH": f"{args.programs}:{node}:/usr/bin:/bin"}
        run = subprocess.run(
            ["timeout", "240", *command],
            cwd=work,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
            text=True,
        )
    requests = [
        (int(prefilled), int(cached))
        for prefilled, cached in re.findall(r"prefilled (\d+) tokens \((\d+) cached\)", run.stderr)
    ]
    # Side requests, such as for a title, are shorter than the turn's two.
    first, second = ([(0, 0)] * 2 + sorted(requests))[-2:]
    if run.returncode != 0 or "Done." not in run.stdout or not 0 < first[0] <= second[1] + 4:
        sys.exit(
            f"wrong: {args.client} ended with {run.returncode}\n{run.stdout[-2000:]}\n{run.stderr[-4000:]}"
        )
    print(
        f"  {args.client}: a call after {first[0]} tokens, and its result in {second[0]}, of which {second[1]} were cached"
    )


if __name__ == "__main__":
    main()
