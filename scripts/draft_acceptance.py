#!/usr/bin/env python3
"""Holds hf2q's tokens a round to those of transformers and the dflash package, on what train_drafters.py made.

    python draft_acceptance.py trained --binary hf2q

It exits with 1 if a greedy answer differs from transformers', or if a figure is more than 5% off.
"""

import argparse
import itertools
import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import drafter_dump

BLOCKS = {"dflash": 16, "mtp": 16}
MOST_GAP = 0.05


def count_rounds(
    tokens: list[int], prompt: int, most: int, block: int, draft: Callable[[int, int], list[int]]
) -> int:
    """`draft` is given the anchor's index and the number of drafts. No round drafts past the limit of `most`."""
    anchor, rounds = prompt, 0
    while anchor + 1 < len(tokens):
        count = min(block - 1, prompt + most - anchor - 2)
        pairs = zip(draft(anchor, count) if count else [], tokens[anchor + 1 :], strict=False)
        anchor += 1 + len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        rounds += 1
    return rounds


class Reference:
    def __init__(self, folder: Path) -> None:
        self.target = drafter_dump.load_target(folder / "target")
        self.head = drafter_dump.load_mtp(folder / "target", self.target)
        self.drafter = drafter_dump.load_dflash(folder / "dflash")

    def rounds(self, tokens: list[int], prompt: int, most: int) -> dict[str, int]:
        output = self.target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
        if output.logits[0, prompt - 1 : -1].argmax(-1).tolist() != tokens[prompt:]:
            sys.exit("hf2q's greedy answer is not transformers'")
        features, states = drafter_dump.features_of(self.drafter, output), output.hidden_states[-1]

        def dflash(anchor: int, count: int) -> list[int]:
            logits = drafter_dump.draft_block(
                self.drafter, self.target, features[:, :anchor], tokens[anchor], count + 1
            )
            return list(logits[0].argmax(-1).tolist())

        def mtp(anchor: int, count: int) -> list[int]:
            links = drafter_dump.draft_chain(
                self.head, self.target, states[:, :anchor], tokens[1 : anchor + 1]
            )
            return [int(logits.argmax()) for logits in itertools.islice(links, count)]

        drafts = {"dflash": dflash, "mtp": mtp}
        return {
            kind: count_rounds(tokens, prompt, most, block, drafts[kind]) for kind, block in BLOCKS.items()
        }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trained", type=Path)
    parser.add_argument("--binary", default="hf2q")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=128)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    reference = Reference(args.trained)

    # Tokens, our rounds and the reference's, by drafter and kind of prompt.
    totals: dict[tuple[str, str], torch.Tensor] = defaultdict(lambda: torch.zeros(3))
    for name, prompt in json.loads((args.trained / "prompts.json").read_text(encoding="utf-8")).items():
        answers = {}
        for kind, block in BLOCKS.items():
            command = [
                args.binary,
                "generate",
                f"{args.trained / 'target'}:f32",
                "--raw",
                "--json",
                "--prompt",
                prompt,
            ]
            command += ["--temperature", "0", "-n", str(args.tokens), "--device", args.device]
            command += ["--speculate", kind, "--block-size", str(block)]
            command += ["--draft", f"{args.trained / 'dflash'}:f32"] if kind == "dflash" else []
            answers[kind] = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        ids, tokens = answers["mtp"]["prompt_tokens"], answers["mtp"]["tokens"]
        if answers["dflash"]["tokens"] != tokens:
            sys.exit(f"the two drafters gave different answers to {name}")
        for kind, rounds in reference.rounds(ids + tokens, len(ids), args.tokens).items():
            later = len(tokens) - 1
            totals[kind, name.split("-")[0]] += torch.tensor(
                [later, later - answers[kind]["accepted"], rounds]
            )

    for (kind, length), (count, ours, theirs) in sorted(totals.items()):
        print(f"{kind}, {length} prompts: {count / ours:.3f} tokens a round, against {count / theirs:.3f}")
    sys.exit(any(abs(theirs / ours - 1) > MOST_GAP for _, ours, theirs in totals.values()))


if __name__ == "__main__":
    main()
