"""Holds the tokens that hf2q drafts with a linked block drafter to llama-server's, from the same two files.

The server logs each draft's best candidate. Its first round follows the model's own first token, as `hf2q parity` does.
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from clients.http_client import post
from clients.server_process import serving

PROMPTS = 8
DRAFTS = 7
BEST = re.compile(rb"draft candidate +0, pos +\d+: +(\d+)")


def our_drafts(hf2q: Path, files: list[Path], prompt: list[int], dump: Path) -> list[int]:
    flags = [
        "--draft",
        files[1],
        "--block-size",
        DRAFTS + 1,
        "--device",
        "cpu",
        "--tokens",
        prompt,
        "--dump",
        dump,
    ]
    subprocess.run([hf2q, "parity", files[0], *map(str, flags)], check=True, stderr=subprocess.DEVNULL)
    return list(np.load(dump / "drafter_tokens.npy").astype(int).flatten().tolist())


def their_drafts(url: str, log: Path, prompt: list[int]) -> list[int]:
    start = log.stat().st_size
    asked = {"prompt": prompt, "n_predict": DRAFTS + 3, "temperature": 0, "cache_prompt": False}
    post(url, "/completion", asked)
    # Another thread writes the log.
    while b"stop processing" not in (said := log.read_bytes()[start:]):
        time.sleep(0.05)
    return [int(token) for token in BEST.findall(said)[:DRAFTS]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peers", "hf2q", "model", "drafter"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    files = [args.model, args.drafter]
    exact = [word for flag in ("-ctk", "-ctv", "-ctkd", "-ctvd") for word in (flag, "f32")]
    drafting = ["-md", args.drafter, "--spec-type", "draft-dspark", "--spec-draft-n-max", DRAFTS]
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch) / "log"
        flags = ["-c", 512, "-t", 1, "-np", 1, "-fa", "off", "--spec-draft-p-min", 0, "-v", "--log-file", log]
        with serving(
            args.peers / "build/bin/llama-server", "-m", args.model, *drafting, *exact, *flags
        ) as url:
            for seed in range(PROMPTS):
                prompt = np.random.default_rng(seed).integers(10, 4000, 5 + 11 * seed).tolist()
                ours, theirs = (
                    our_drafts(args.hf2q, files, prompt, Path(scratch) / "dump"),
                    their_drafts(url, log, prompt),
                )
                if ours != theirs:
                    raise SystemExit(f"after {len(prompt)} tokens we draft {ours}, and llama.cpp {theirs}")
    print(f"the {DRAFTS} drafts after each of {PROMPTS} prompts are llama.cpp's")


if __name__ == "__main__":
    main()
