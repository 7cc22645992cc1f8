"""Writes small seeded checkpoints of each family, with transformers' f32 pass over a prompt.

OUT/NAME has the checkpoint, `prompt.txt`, and a `reference` folder for `hf2q parity --against`. Windows, the
indexer's choice and other limits are shrunk so that the prompt reaches them.
"""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import reference_dump
from checkpoints.families import fill
from checkpoints.families.checkpoint import Checkpoint

SENTENCE = (
    "On day {} the ferry left the north pier at {} o'clock, carrying {} crates of pears, "
    "a piano and one very patient goat. Nobody asked where the tide had gone. "
)


def load_exact(c: Checkpoint) -> torch.nn.Module:
    """transformers reads the published names itself, which checks them."""
    with tempfile.TemporaryDirectory(dir=c.out) as folder:
        config = {
            key: value
            for key, value in c.config.items()
            if key not in ("quantization_config", "expert_dtype")
        }
        Path(folder, "config.json").write_text(json.dumps(config), encoding="utf-8")
        save_file(c.exact, Path(folder, "model.safetensors"), {"format": "pt"})
        model, account = reference_dump.load(folder)
    c.require_names(account)
    return model


def write(c: Checkpoint, family: str) -> None:
    c.out.mkdir(parents=True)
    fill(c, family)
    c.write()
    model = load_exact(c)
    text = "".join(SENTENCE.format(i + 1, 7 * i % 12 + 1, 37 * i + 14) for i in range(12))
    # An encoder's tokenizer appends a token.
    last = c.prompt_tokens - (1 if reference_dump.is_decoder(model.config) else 2)
    text = text[: c.tokenizer.encode(text).offsets[last][1]]
    (c.out / "prompt.txt").write_text(text, encoding="utf-8")
    reference_dump.dump(model, c.tokenizer.encode(text).ids, c.out / "reference")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("seed", type=int)
    parser.add_argument("variants", nargs="+", type=Path, metavar="FAMILY/NAME")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # The reference then does not depend on the count of cores.
    torch.set_num_threads(1)
    jobs = [
        (Checkpoint(args.out / each.name, args.seed, args.peers), each.parent.name) for each in args.variants
    ]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(write, jobs, chunksize=1)


if __name__ == "__main__":
    main()
