"""Converts a checkpoint with llama.cpp's tools, and lists GGUF files with llama.cpp's own reader.

A listing is JSON. `tensors` maps each name to its type, shape and SHA-256, and `metadata` maps each
key to its type and its value, or to the SHA-256 of a long value.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

FLOAT_PRESETS = ("f32", "f16", "bf16")


def listing(path: Path) -> str:
    # The reader takes a slice for each token, and slices of a memmap cost many times those of a plain array.
    with mock.patch("numpy.memmap", return_value=np.asarray(np.memmap(path, mode="r"))):
        reader = gguf.GGUFReader(path)
    tensors = {
        tensor.name: f"{tensor.tensor_type.name} {tensor.shape.tolist()} {hashlib.sha256(tensor.data).hexdigest()}"
        for tensor in reader.tensors
    }
    metadata = {}
    for key, field in reader.fields.items():
        value = json.dumps(field.contents())
        shown = value if len(value) <= 80 else hashlib.sha256(value.encode()).hexdigest()
        metadata[key] = f"{'/'.join(kind.name for kind in field.types)} {shown}"
    return json.dumps({"tensors": tensors, "metadata": metadata}, indent=1)


def run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")


def convert(peers: Path, checkpoint: Path, out: Path, presets: list[str]) -> None:
    """Leaves the listing `PRESET.json` in `out` for each preset."""
    converter = (sys.executable, peers / "llama.cpp/convert_hf_to_gguf.py", checkpoint)
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        wide, made = Path(scratch, "wide.gguf"), Path(scratch, "made.gguf")
        run(*converter, "--outtype", "auto", "--outfile", wide)
        for preset in presets:
            if preset in FLOAT_PRESETS:
                run(*converter, "--outtype", preset, "--outfile", made)
            else:
                run(peers / "build/bin/llama-quantize", wide, made, preset)
            (out / f"{preset}.json").write_text(listing(made), encoding="utf-8")
            made.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    reading = commands.add_parser("list", help="print the listings, as a JSON array")
    reading.add_argument("files", nargs="+", type=Path)
    making = commands.add_parser("convert", help="write a listing for each preset into OUT")
    for name in ("peers", "checkpoint", "out"):
        making.add_argument(name, type=Path)
    making.add_argument("presets", nargs="+")
    args = parser.parse_args()
    if args.command == "list":
        print(f"[{','.join(listing(file) for file in args.files)}]")
    else:
        convert(args.peers, args.checkpoint, args.out, args.presets)


if __name__ == "__main__":
    main()
