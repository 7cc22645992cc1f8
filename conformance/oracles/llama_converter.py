"""Runs llama.cpp's converter in this process, since importing torch takes longer than converting a small model."""

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock


def add_to_path(peers: Path) -> None:
    """The converter needs its own `gguf` package, which is newer than PyPI's."""
    sys.path[:0] = [str(peers / "llama.cpp"), str(peers / "llama.cpp/gguf-py")]


def preload(peers: Path) -> None:
    """For callers that fork for each conversion, as they must where the converter keeps state in its classes."""
    add_to_path(peers)
    importlib.import_module("torch").set_num_threads(1)
    for module in ("transformers.models.auto.tokenization_auto", "conversion"):
        importlib.import_module(module)


def run(peers: Path, checkpoint: Path, file: Path, *flags: str) -> None:
    script = str(peers / "llama.cpp/convert_hf_to_gguf.py")
    try:
        with mock.patch("sys.argv", [script, str(checkpoint), "--outfile", str(file), *flags]):
            runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"the converter refused {checkpoint}") from stop


def convert(peers: Path, checkpoint: Path, outtype: str, file: Path, *flags: str) -> None:
    run(peers, checkpoint, file, "--outtype", outtype, *flags)
