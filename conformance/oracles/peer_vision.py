"""Converts checkpoints that see with llama.cpp's converter, into OUT/NAME-TYPE.gguf and OUT/mmproj-NAME-TYPE.gguf."""

import argparse
import multiprocessing
from pathlib import Path

from oracles import llama_converter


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
        pool.starmap(llama_converter.convert, conversions, chunksize=1)


if __name__ == "__main__":
    main()
