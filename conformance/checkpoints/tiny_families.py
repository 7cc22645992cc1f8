"""Writes small seeded checkpoints of each family, with transformers' f32 pass over a prompt.

OUT/NAME has the checkpoint, `prompt.txt`, and a `reference` folder for `hf2q parity --against`. Windows, the
indexer's choice and other limits are shrunk so that the prompt reaches them. `scripts` must be on PYTHONPATH.
"""

import argparse
import json
import multiprocessing
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

import reference_dump
from checkpoints.families.checkpoint import Checkpoint
from checkpoints.families.deepseek4 import deepseek4
from checkpoints.families.encoders import bert, nomic_bert
from checkpoints.families.gemma4 import gemma4
from checkpoints.families.llama import llama
from checkpoints.families.minimax import minimax_m2
from checkpoints.families.qwen import qwen, qwen35

FAMILIES: dict[str, Callable[[Checkpoint], None]] = {
    "llama": llama,
    "llama-vocab": partial(llama, published="llama-bpe"),
    "qwen2": partial(qwen, version=2),
    "qwen2-moe": partial(qwen, version=2, moe=True),
    "qwen3": partial(qwen, version=3),
    "qwen3-vocab": partial(qwen, version=3, published="qwen2"),
    "qwen3-moe": partial(qwen, version=3, moe=True),
    "qwen35": qwen35,
    "qwen35-moe": partial(qwen35, moe=True),
    "gemma4-dense": gemma4,
    "gemma4-moe": partial(gemma4, moe=True),
    "gemma4-e": partial(gemma4, small=True),
    "deepseek4": deepseek4,
    "deepseek4-exact": partial(deepseek4, exact=True),
    "minimax-m2": minimax_m2,
    "bert": bert,
    "nomic-bert": nomic_bert,
}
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
    odd = [*account["unexpected_keys"], *account["missing_keys"]]
    if account["mismatched_keys"] or any(all(part not in name for part in c.ignored) for name in odd):
        raise ValueError(f"{c.out.name}: transformers does not agree with the tensors' names: {account}")
    return model


def write(c: Checkpoint) -> None:
    c.out.mkdir(parents=True)
    FAMILIES[c.out.name](c)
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
    parser.add_argument("names", nargs="+", choices=FAMILIES)
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # The reference then does not depend on the count of cores.
    torch.set_num_threads(1)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.map(
            write, [Checkpoint(args.out / name, args.seed, args.peers) for name in args.names], chunksize=1
        )


if __name__ == "__main__":
    main()
