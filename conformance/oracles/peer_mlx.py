"""Converts checkpoints with mlx-lm, and measures MLX folders with it. It takes a JSON list of jobs."""

import argparse
import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm import convert, load
from mlx_lm.utils import dequantize_model

Job = dict[str, Any]


def loadable(source: Path, scratch: Path) -> Path:
    """The checkpoint, as mlx-lm can open it."""
    config = json.loads((source / "config.json").read_text())
    # Its Gemma looks for this outside the text's settings.
    config.setdefault("vocab_size", config.get("text_config", {}).get("vocab_size"))
    tokenizer = json.loads((source / "tokenizer_config.json").read_text())
    tokenizer.pop("auto_map", None)
    changed = {"config.json": config, "tokenizer_config.json": tokenizer}
    for file in source.iterdir():
        if file.name in changed:
            (scratch / file.name).write_text(json.dumps(changed[file.name]))
        elif config["model_type"] == "deepseek_v3" and file.suffix == ".safetensors":
            # It knows the MTP block only by the number that it has in the published model.
            block = f"model.layers.{config['num_hidden_layers']}."
            kept = {name: array for name, array in mx.load(str(file)).items() if not name.startswith(block)}
            mx.save_safetensors(str(scratch / file.name), kept)
        else:
            (scratch / file.name).symlink_to(file.resolve())
    return scratch


def logits(model: Any, reference: Path) -> Any:  # noqa: ANN401
    """In f32 throughout, so that decoded weights are not rounded again."""
    tokens = [int(token) for token in (reference / "tokens.txt").read_text().split(",")]
    model.set_dtype(mx.float32)
    return np.array(dequantize_model(model)(mx.array([tokens]))[0])


def perplexity(folder: Path, text: str) -> float:
    model, tokenizer = load(str(folder))
    tokens = mx.array(tokenizer.encode(text))
    scores = model(tokens[None, :-1])[0].astype(mx.float32)
    chosen = mx.take_along_axis(scores, tokens[1:, None], axis=-1)[:, 0]
    return float(mx.exp(mx.mean(mx.logsumexp(scores, axis=-1) - chosen)))


def make(job: Job) -> Job:
    """Writes `out`, with the logits for the tokens of `reference` or the perplexity of `text` in it."""
    out = Path(job["out"])
    with tempfile.TemporaryDirectory() as scratch:
        source = loadable(Path(job["source"]), Path(scratch))
        convert(str(source), str(out), quantize=True, q_bits=job["bits"], q_group_size=job["group"])
    if "reference" in job:
        (out / "reference").mkdir()
        (out / "reference/tokens.txt").write_text((Path(job["reference"]) / "tokens.txt").read_text())
        np.save(out / "reference/logits.npy", logits(load(str(out))[0], out / "reference"))
    if "text" in job:
        (out / "perplexity.txt").write_text(str(perplexity(out, job["text"])))
    return {}


def tensors(folder: Path) -> dict[str, Any]:
    return {
        name: array
        for file in folder.glob("model*.safetensors")
        for name, array in mx.load(str(file)).items()
    }


def same(ours: Any, theirs: Any) -> bool:  # noqa: ANN401
    alike = (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return alike and bool(mx.array_equal(ours.view(mx.uint8), theirs.view(mx.uint8)))


def measure(job: Job) -> Job:
    """Compares `folder` with the tensors of `peer` and the logits of `reference`, and scores `text`."""
    folder, result = Path(job["folder"]), dict[str, Any]()
    if "peer" in job:
        ours, theirs = tensors(folder), tensors(Path(job["peer"]))
        result["tensors"] = len(theirs)
        result["differing"] = [
            name for name in theirs if name not in ours or not same(ours[name], theirs[name])
        ]
    if "text" in job:
        result["perplexity"] = perplexity(folder, job["text"])
        return result
    model, _ = load(str(folder))
    if "reference" in job:
        reference = Path(job["reference"])
        result["difference"] = float(
            np.abs(logits(model, reference) - np.load(reference / "logits.npy")).max()
        )
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["make", "measure"])
    parser.add_argument("jobs", type=json.loads)
    args = parser.parse_args()
    with contextlib.redirect_stdout(sys.stderr):
        results = [(make if args.task == "make" else measure)(job) for job in args.jobs]
    print(json.dumps(results))
