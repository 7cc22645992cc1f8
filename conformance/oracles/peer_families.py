"""Converts checkpoints with llama.cpp's tools, into OUT/NAME-PRESET.gguf. torch is imported only once."""

import argparse
import importlib
import json
import multiprocessing
import subprocess
from pathlib import Path

from oracles import llama_converter


def convert(peers: Path, checkpoint: Path, outtype: str, file: Path) -> None:
    """For Flash-Next the converter misses transformers' name for the layers that attend, and turns the indexer off."""
    flags = ["--sentence-transformers-dense-modules"] if (checkpoint / "2_Dense").exists() else []
    llama_converter.convert(peers, checkpoint, outtype, file, *flags)
    config = json.loads((checkpoint / "config.json").read_text(encoding="utf-8"))
    if config["model_type"] != "qwen4_exp":
        return
    text = config["text_config"]
    ratios = (
        importlib.import_module("gguf").GGUFReader(file, "r+").fields["qwen4exp.attention.compress_ratios"]
    )
    for kind, part in zip(text["layer_types"], ratios.data, strict=False):
        if kind == "full_attention":
            ratios.parts[part][0] = text["indexer_compress_ratio"]


def quantize(peers: Path, checkpoint: Path, presets: list[str], out: Path) -> None:
    wide = out / f"{checkpoint.name}-auto.gguf"
    convert(peers, checkpoint, "auto", wide)
    for preset in presets:
        # DeepSeek-V4's file is quantized from the start.
        command: list[str | Path] = [peers / "build/bin/llama-quantize", "--allow-requantize", wide]
        subprocess.run([*command, out / f"{checkpoint.name}-{preset}.gguf", preset, "1"], check=True)
    wide.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "presets", type=lambda text: text.split(","), help="`f32`, or a list such as q8_0,q4_k_m"
    )
    parser.add_argument("checkpoints", nargs="+", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    llama_converter.preload(args.peers)
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        if args.presets == ["f32"]:
            direct = [
                (args.peers, path, "f32", args.out / f"{path.name}-f32.gguf") for path in args.checkpoints
            ]
            pool.starmap(convert, direct, chunksize=1)
        else:
            pool.starmap(
                quantize,
                [(args.peers, path, args.presets, args.out) for path in args.checkpoints],
                chunksize=1,
            )


if __name__ == "__main__":
    main()
