"""Runs llama.cpp's converter in this process, since importing torch takes longer than converting a small model."""

import contextlib
import importlib
import json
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


def is_dense_nemotron(checkpoint: Path) -> bool:
    path = checkpoint / "config.json"
    config = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    return config.get("model_type") == "nemotron_h" and "num_experts_per_tok" not in config


def with_plain_config() -> contextlib.AbstractContextManager[object]:
    """Makes the converter fall back to `config.json` as it is written.

    transformers fills in settings for experts, by which the converter would take a dense Nemotron for a mixture,
    and write a file that no engine loads.
    """
    return mock.patch(
        "conversion.base.AutoConfig", mock.Mock(from_pretrained=mock.Mock(side_effect=ValueError))
    )


def run(peers: Path, checkpoint: Path, file: Path, *flags: str) -> None:
    script = str(peers / "llama.cpp/convert_hf_to_gguf.py")
    try:
        reading = with_plain_config() if is_dense_nemotron(checkpoint) else contextlib.nullcontext()
        with reading, mock.patch("sys.argv", [script, str(checkpoint), "--outfile", str(file), *flags]):
            runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"the converter refused {checkpoint}") from stop


def convert(peers: Path, checkpoint: Path, outtype: str, file: Path, *flags: str) -> None:
    run(peers, checkpoint, file, "--outtype", outtype, *flags)
