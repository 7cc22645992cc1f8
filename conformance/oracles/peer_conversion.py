"""Converts checkpoints with llama.cpp's tools, and lists GGUF files with llama.cpp's own reader.

A listing is JSON. `tensors` maps each name to its type, shape and SHA-256, and `metadata` maps each
key to its type and its value, or to the SHA-256 of a long value. Where llama-quantize refuses a case,
the listing holds only `refused`, with its reason.

A case is a preset, alone or with `+gguf` or `+dat` for an importance matrix in that format.
"""

import argparse
import hashlib
import importlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np

from oracles import llama_converter

# This runs in the peers' environment.
PEERS = Path(sys.prefix).parent
llama_converter.add_to_path(PEERS)
gguf = importlib.import_module("gguf")

FLOAT_PRESETS = ("f32", "f16", "bf16")
REFUSALS = re.compile("requires an imatrix|no tensor type fallback is defined")
# Enough for four chunks of 512 tokens, and quick to run.
CORPUS_CHARACTERS = 9000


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


def run(*command: str | Path) -> str | None:
    """The reason, if the command refuses its task. Any other failure ends the script."""
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode == 0:
        return None
    if refusal := REFUSALS.search(result.stderr):
        return refusal.group()
    sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr[-2000:]}")


def calibrate(wide: Path, out: Path) -> None:
    """Leaves `corpus.txt`, and its importance matrix as `imatrix.gguf` and `imatrix.dat`."""
    text = (PEERS / "llama.cpp/docs/build.md").read_text(encoding="utf-8")
    (out / "corpus.txt").write_text(text[:CORPUS_CHARACTERS], encoding="utf-8")
    tool = (PEERS / "build/bin/llama-imatrix", "-m", wide)
    run(*tool, "-f", out / "corpus.txt", "--no-ppl", "-o", out / "imatrix.gguf")
    run(*tool, "--in-file", out / "imatrix.gguf", "--output-format", "dat", "-o", out / "unfinished.dat")
    (out / "unfinished.dat").rename(out / "imatrix.dat")


def convert(checkpoint: Path, out: Path, cases: list[str]) -> None:
    """Leaves the listing `CASE.json` in `out` for each case that lacks one."""
    cases = [case for case in cases if not (out / f"{case}.json").exists()]
    if not cases:
        return
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        wide = Path(scratch, "wide.gguf")
        llama_converter.convert(PEERS, checkpoint, "auto", wide)
        if any("+" in case for case in cases) and not (out / "imatrix.dat").exists():
            calibrate(wide, out)

        def keep(case: str, refusal: str | None = None) -> None:
            made, unfinished = Path(scratch, f"{case}.gguf"), Path(scratch, f"{case}.json")
            text = json.dumps({"refused": refusal}) if refusal else listing(made)
            unfinished.write_text(text, encoding="utf-8")
            unfinished.rename(out / f"{case}.json")
            made.unlink(missing_ok=True)

        def quantize(case: str) -> str | None:
            preset, _, form = case.partition("+")
            imatrix = ("--imatrix", out / f"imatrix.{form}") if form else ()
            files = (wide, Path(scratch, f"{case}.gguf"))
            return run(PEERS / "build/bin/llama-quantize", *imatrix, *files, preset, *threads)

        for case in (case for case in cases if case in FLOAT_PRESETS):
            llama_converter.convert(PEERS, checkpoint, case, Path(scratch, f"{case}.gguf"))
            keep(case)
        quantized = [case for case in cases if case not in FLOAT_PRESETS]
        # Much of a short run is a start on one thread, so many cases run side by side.
        threads = ("1",) if len(quantized) > 1 else ()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            for case, refusal in zip(quantized, pool.map(quantize, quantized), strict=True):
                keep(case, refusal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    reading = commands.add_parser("list", help="print the listings, as a JSON array")
    reading.add_argument("files", nargs="+", type=Path)
    making = commands.add_parser("convert", help="write a listing for each case into OUT")
    making.add_argument("--job", nargs=3, action="append", metavar=("CHECKPOINT", "OUT", "CASE,CASE"))
    args = parser.parse_args()
    if args.command == "list":
        print(f"[{','.join(listing(file) for file in args.files)}]")
        return
    for checkpoint, out, cases in args.job:
        convert(Path(checkpoint), Path(out), cases.split(","))


if __name__ == "__main__":
    main()
