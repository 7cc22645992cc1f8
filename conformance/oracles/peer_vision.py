"""Converts checkpoints that see with llama.cpp's converter, into OUT/NAME-TYPE.gguf and OUT/mmproj-NAME-TYPE.gguf."""

import argparse
import multiprocessing
import shutil
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

from oracles import llama_converter


def convert(peers: Path, checkpoint: Path, outtype: str, file: Path, *flags: str) -> None:
    """Pixtral's projector needs a row of the embedding, which the converter drops under its published name."""
    if not flags or '"pixtral"' not in (checkpoint / "config.json").read_text(encoding="utf-8"):
        llama_converter.convert(peers, checkpoint, outtype, file, *flags)
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for path in checkpoint.glob("*.json"):
            shutil.copyfile(path, copy / path.name)
        tensors = load_file(checkpoint / "model.safetensors")
        tensors["model.embed_tokens.weight"] = tensors.pop("language_model.model.embed_tokens.weight")
        save_file(tensors, copy / "model.safetensors")
        llama_converter.convert(peers, copy, outtype, file, *flags)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("checkpoints", nargs="+", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    llama_converter.preload(args.peers)
    files = [("", "f32", []), ("mmproj-", "f32", ["--mmproj"]), ("mmproj-", "f16", ["--mmproj"])]
    conversions = [
        (args.peers, path, outtype, args.out / f"{prefix}{path.name}-{outtype}.gguf", *flags)
        for path in args.checkpoints
        for prefix, outtype, flags in files
    ]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.starmap(convert, conversions, chunksize=1)


if __name__ == "__main__":
    main()
