"""Dumps transformers' forward pass in f32, as a folder for `hf2q parity --against`."""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

# Longer than a page of state, so that attention has pages to merge.
PROMPT = (
    "The lighthouse keeper counted 1,204 ships that winter, and wrote each name in a green book.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Il a dit que la mer était calme. 海はとても静かだった。 "
    "In spring the book was full, so he rowed to the village to buy another."
)


def dump(checkpoint: Path, out: Path, prompt: str) -> None:
    tokens = AutoTokenizer.from_pretrained(checkpoint)(prompt).input_ids
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    with torch.no_grad():
        result = model(torch.tensor([tokens]), output_hidden_states=True)

    out.mkdir(parents=True, exist_ok=True)
    (out / "tokens.txt").write_text(",".join(map(str, tokens)))
    np.save(out / "logits.npy", result.logits[0].numpy())
    # The last hidden state comes after the final norm, so it is no layer's output.
    embedding, *blocks, _ = result.hidden_states
    np.save(out / "embedding.npy", embedding[0].numpy())
    for layer, block in enumerate(blocks):
        np.save(out / f"block_{layer}.npy", block[0].numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--prompt", default=PROMPT)
    args = parser.parse_args()
    dump(args.checkpoint, args.out, args.prompt)
