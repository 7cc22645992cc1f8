"""Writes a small Llama in every format that hf2q reads, each with its own library, and what it must decode to.

Where llama.cpp's converter reads the format too, its files are kept beside the case as `peer-PRESET.gguf`.
"""

import argparse
import subprocess
from pathlib import Path
from unittest import mock

import torch

from checkpoints.sources import apple, compressed, floats, trained, words
from checkpoints.sources.base import Cases
from oracles import llama_converter

# The converter decodes these, and `llama-quantize` goes on from there.
DECODED_BY_PEER = [
    "bin",
    "ct-fp8-ragged-tiles",
    "ct-fp8-rows",
    "ct-pack-4-asymmetric",
    "fp8-tiles",
    "gptq-4",
    "gptq-4-shuffled-ragged",
    "gptq-4-v2",
    "gptq-8-rows",
]
# The converter keeps their codes, with a scale for each tensor.
KEPT_BY_PEER = ["ct-nvfp4", "fp8-tensor", "modelopt-fp8", "modelopt-nvfp4"]


def convert_with_peer(peers: Path, case: Path, out: Path) -> None:
    # It accepts only tokenizers that it knows, and only tensors are compared.
    with mock.patch("conversion.llama.LlamaModel.set_vocab"):
        llama_converter.convert(peers, case / "source", "auto", out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("tokenizer", type=Path, help="a SmolLM2 checkpoint")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    cases = Cases(args.out, args.tokenizer)
    for library in (apple, compressed, floats, trained, words):
        library.write(cases)
    llama_converter.add_to_path(args.peers)
    for name in DECODED_BY_PEER + KEPT_BY_PEER:
        case = args.out / name
        converted = case / ("peer-copy.gguf" if name in KEPT_BY_PEER else "wide.gguf")
        convert_with_peer(args.peers, case, converted)
        for preset in ("q8_0", "q4_k_m"):
            quantize = [args.peers / "build/bin/llama-quantize", "--allow-requantize"]
            subprocess.run([*quantize, converted, case / f"peer-{preset}.gguf", preset], check=True)


if __name__ == "__main__":
    main()
