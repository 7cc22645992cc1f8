"""Saves tiny checkpoints again with other tools, into OUT/TOOL/NAME, each beside the result that it must give.

`transformers` holds a checkpoint, and `fused` a GGUF file of llama.cpp's. `embedder` holds a model with no head
that sentence-transformers saved, with its vectors. `mlx` holds an adapter, and what mlx-lm fuses of it.
"""

import argparse
import json
import multiprocessing
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx_lm
import sentence_transformers
import torch
import transformers
from mlx.utils import tree_flatten
from mlx_lm import fuse
from mlx_lm.tuner.utils import linear_to_lora_layers
from safetensors.torch import load_file, save_file
from sentence_transformers.sentence_transformer import modules

import reference_dump
from oracles import llama_converter

STORY = "The ferry left the north pier with 51 crates of pears, a piano and one very patient goat. "
# The last is longer than the embedders read.
TEXTS = ["Kyoto, in Japan", " Where did the tide go?\n", STORY, STORY * 4]
MAX_TOKENS = 64
PROMPT = {"prompts": {"query": "Find this: "}, "default_prompt_name": "query"}
# The three tables sample each tool's settings. `cargo test` loads every decoder headless, and with fused QKV.
# Each one's pooling, its other settings, and whether its chat template is kept.
EMBEDDERS: dict[str, tuple[dict[str, Any], dict[str, Any], bool]] = {
    "llama": ({"pooling_mode": "mean", "include_prompt": False}, PROMPT, False),
    "qwen2": ({"pooling_mode": "lasttoken"}, PROMPT, True),
    "qwen3-moe": ({"pooling_mode": "lasttoken"}, {"truncate_dim": 32}, False),
    "qwen35": ({"pooling_mode": "lasttoken"}, {}, True),
    "gemma4-e": ({"pooling_mode": "mean"}, {"similarity_fn_name": "dot"}, False),
    "bert": ({"pooling_mode": "cls", "include_prompt": False}, PROMPT, False),
    "embedding-gemma": ({"pooling_mode": "mean"}, PROMPT, False),
    "nomic-bert": ({"pooling_mode": "mean"}, {"truncate_dim": 32}, False),
}
# The outputs of each `Dense` module, and whether it has a bias and a tanh, as it does by default.
DENSE = {"embedding-gemma": [(512, False), (96, True)]}
FUSED = ["llama", "qwen2", "qwen35", "gemma4"]
# Each one's checkpoint, its kind of training, and the bits of its base.
ADAPTERS: dict[str, tuple[str, str, int | None]] = {
    "llama-lora": ("llama", "lora", None),
    "llama-4bit": ("llama", "lora", 4),
    "qwen2-dora": ("qwen2", "dora", None),
    "qwen3-moe-lora": ("qwen3-moe", "lora", None),
    "gemma4-moe-lora": ("gemma4-moe", "lora", None),
    "qwen35-moe-full": ("qwen35-moe", "full", None),
}


def copy_text_files(source: Path, out: Path) -> None:
    for pattern in ("tokenizer*", "chat_template*", "*processor_config.json"):
        for file in source.glob(pattern):
            shutil.copyfile(file, out / file.name)


def by_transformers(source: Path, out: Path) -> None:
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    settings = {}
    if "quantization_config" in config:
        is_mxfp4 = config["quantization_config"]["quant_method"] == "mxfp4"
        quantization = transformers.Mxfp4Config if is_mxfp4 else transformers.FineGrainedFP8Config
        settings["quantization_config"] = quantization(dequantize=True)
    kind = getattr(transformers, config["architectures"][0])
    # Conversion keeps DeepSeek-V4's stored types, and only f32 ones are computed in f32.
    dtype = torch.float32 if source.name.startswith("deepseek") else torch.bfloat16
    model = kind.from_pretrained(source, dtype=dtype, **settings)
    model.save_pretrained(out)
    copy_text_files(source, out)
    tokens = reference_dump.token_ids((source / "reference/tokens.txt").read_text(encoding="utf-8"))
    reference_dump.dump(reference_dump.load(out)[0], tokens, out / "reference")


def by_sentence_transformers(source: Path, out: Path) -> None:
    pooling, settings, chats = EMBEDDERS[source.name]
    plain = out.with_name(f"{out.name}-plain")
    transformers.AutoModel.from_pretrained(source, dtype=torch.float32).save_pretrained(plain)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.chat_template = tokenizer.chat_template if chats else None
    tokenizer.save_pretrained(plain)
    with mock.patch("transformers.AutoProcessor.from_pretrained", transformers.AutoTokenizer.from_pretrained):
        encoder = modules.Transformer(str(plain), max_seq_length=MAX_TOKENS)
    parts = [encoder, modules.Pooling(encoder.get_embedding_dimension(), **pooling)]
    torch.manual_seed(0)
    for outputs, is_usual in DENSE.get(source.name, []):
        activation = torch.nn.Tanh() if is_usual else torch.nn.Identity()
        parts.append(modules.Dense(parts[-1].get_embedding_dimension(), outputs, is_usual, activation))
    model = sentence_transformers.SentenceTransformer(modules=parts, device="cpu", **settings)
    model.save(str(out), create_model_card=False)
    shutil.rmtree(plain)
    is_cosine = "similarity_fn_name" not in settings
    vectors = model.encode(TEXTS, batch_size=1, normalize_embeddings=is_cosine)
    (out / "vectors.json").write_text(json.dumps({"texts": TEXTS, "vectors": vectors.tolist()}))


def write_base(source: Path, out: Path, dtype: torch.dtype | None) -> None:
    """The publisher's layout, without the draft block, which hf2q would keep and mlx-lm drop."""
    out.mkdir(parents=True)
    copy_text_files(source, out)
    stored = {key: value for file in source.glob("*.safetensors") for key, value in load_file(file).items()}
    kept = {key: value.to(dtype or value.dtype) for key, value in stored.items() if "mtp." not in key}
    save_file(kept, out / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    # mlx-lm's wrapper of Gemma looks for this outside the text's settings.
    config["vocab_size"] = config.get("text_config", config)["vocab_size"]
    (out / "config.json").write_text(json.dumps(config))


def by_mlx_lm(tiny: Path, out: Path) -> None:
    name, kind, bits = ADAPTERS[out.name]
    base = out / "base"
    if bits:
        mlx_lm.convert(str(tiny / name), str(base), quantize=True, q_bits=bits, dtype="float32")
    else:
        # mlx-lm takes DoRA's norms in the weights' type, and bf16 would move them by 1%.
        write_base(tiny / name, base, torch.float32 if kind == "dora" else None)
    model = mlx_lm.load(str(base))[0]
    model.freeze()
    lora = {"rank": 4, "dropout": 0.0, "scale": 3.0}
    if kind == "full":
        model.layers[-1].unfreeze()
    else:
        linear_to_lora_layers(model, 2, lora, use_dora=kind == "dora")
    mx.random.seed(0)
    trained = {
        key: (value + 0.05 * mx.random.normal(value.shape)).astype(value.dtype)
        for key, value in dict(tree_flatten(model.trainable_parameters())).items()
    }
    adapter = out / "adapters"
    adapter.mkdir(parents=True)
    mx.save_safetensors(str(adapter / "adapters.safetensors"), trained)
    # A path that holds wherever the cases are moved.
    config = {"model": "../base", "fine_tune_type": kind, "num_layers": 2, "lora_parameters": lora}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    words = ["--model", base, "--adapter-path", adapter, "--save-path", out / "fused", "--dequantize"]
    with mock.patch("sys.argv", ["fuse", *map(str, words)]):
        fuse.main()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("tiny", type=Path, help="the folder that holds the tiny checkpoints")
    parser.add_argument("out", type=Path)
    parser.add_argument("resaved", nargs="+", help="the checkpoints that transformers saves again")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    (args.out / "fused").mkdir(parents=True)
    llama_converter.preload(args.peers)
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        files = [
            (args.peers, args.tiny / n, "f32", args.out / f"fused/{n}.gguf", "--fuse-qkv")
            for n in FUSED
            if n in args.resaved
        ]
        pool.starmap(llama_converter.convert, files, chunksize=1)
    for name in args.resaved:
        by_transformers(args.tiny / name, args.out / "transformers" / name)
    for name in EMBEDDERS.keys() & args.resaved:
        by_sentence_transformers(args.tiny / name, args.out / "embedder" / name)
    for name, (base, *_) in ADAPTERS.items():
        if base in args.resaved:
            by_mlx_lm(args.tiny, args.out / "mlx" / name)


if __name__ == "__main__":
    main()
