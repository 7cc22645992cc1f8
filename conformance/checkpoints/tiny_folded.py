"""Folds a Hadamard rotation into a tiny checkpoint, as Bonsai's are, and has llama.cpp write OUT/folded.gguf.

The folded model computes what the checkpoint does, so the checkpoint's reference holds for it.
"""

import argparse
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from oracles import llama_converter

RUN = 128
MATRICES = re.compile(r"(model\..*_(proj|proj_qkv|proj_z)|lm_head)\.weight")


def rotation() -> torch.Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < RUN:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / RUN**0.5


def signs(width: int) -> torch.Tensor:
    return torch.randint(2, (width,), generator=torch.Generator().manual_seed(width)) * 2 - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peers", "checkpoint", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    folder = args.out / "checkpoint"
    shutil.copytree(args.checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors*", "reference"))
    tensors = {
        k: v.float() for file in args.checkpoint.glob("*.safetensors") for k, v in load_file(file).items()
    }
    roles = {name: "fold-before-matmul" for name in tensors if MATRICES.fullmatch(name)}
    roles |= {name: "inverse-after-lookup" for name in tensors if name.endswith("embed_tokens.weight")}
    for name in roles:
        signed = tensors[name] * signs(tensors[name].shape[-1])
        tensors[name] = (signed.unflatten(-1, (-1, RUN)) @ rotation()).flatten(-2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    is_tied = "lm_head.weight" not in tensors
    widths = {tensors[name].shape[-1] for name in roles}
    # The converter stacks a layer's experts, and takes the stack's name.
    listed = {re.sub(r"experts\.\d+\.", "experts.", name): role for name, role in roles.items()}
    manifest = {
        "schema_version": 3 if is_tied else 2,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "tied_output": is_tied,
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": RUN,
            "sign_mode": "explicit",
        },
        "signs": {str(width): signs(width).tolist() for width in widths},
        "tensors": [{"name": name, "axis": -1, "role": role} for name, role in listed.items()],
    }
    (folder / "hadamard_packing.json").write_text(json.dumps(manifest), encoding="utf-8")
    llama_converter.preload(args.peers)
    llama_converter.convert(args.peers, folder, "f32", args.out / "folded.gguf")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
