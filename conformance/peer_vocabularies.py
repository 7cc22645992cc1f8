"""Makes tokenizer-only checkpoints of each kind, each with llama.cpp's conversion of it as `peer.gguf`.

Llama 2's and Llama 3's files are gated, so they are rebuilt from the vocabularies in llama.cpp's sources.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import gguf
import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2
from transformers.convert_slow_tokenizer import TikTokenConverter


def columns(path: Path, *names: str) -> list[Any]:
    fields = gguf.GGUFReader(path).fields
    return [fields[f"tokenizer.ggml.{name}"].contents() for name in names]


def start(folder: Path, vocab_size: int, **tokenizer_config: str | bool) -> Path:
    folder.mkdir(parents=True)
    transformers.LlamaConfig(vocab_size=vocab_size, architectures=["LlamaForCausalLM"]).save_pretrained(
        folder
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config), encoding="utf-8")
    return folder


def llama3(source: Path, folder: Path) -> None:
    tokens, kinds, merges = columns(source, "tokens", "token_type", "merges")
    normal = {token: id_ for id_, token in enumerate(tokens) if kinds[id_] == gguf.TokenType.NORMAL}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(normal, pairs, ignore_merges=True))
    steps = tokenizers.pre_tokenizers
    split = steps.Split(tokenizers.Regex(TikTokenConverter().pattern), "isolated")
    tokenizer.pre_tokenizer = steps.Sequence(
        [split, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[len(normal) :])
    bos, eos = tokens[len(normal) :][:2]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, len(normal))]
    )
    start(folder, len(tokens), tokenizer_class="PreTrainedTokenizerFast", bos_token=bos, eos_token=eos)
    tokenizer.save(str(folder / "tokenizer.json"))


def llama2(source: Path, model_folder: Path, json_folder: Path) -> None:
    model = sentencepiece_model_pb2.ModelProto()
    for piece, score, kind in zip(*columns(source, "tokens", "scores", "token_type"), strict=True):
        model.pieces.add(piece=piece, score=score, type=kind)
    model.trainer_spec.model_type = model.trainer_spec.BPE
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.name = "identity"
    model.normalizer_spec.remove_extra_whitespaces = False
    for folder in (model_folder, json_folder):
        start(folder, len(model.pieces), tokenizer_class="LlamaTokenizer", add_bos_token=True)
    (model_folder / "tokenizer.model").write_bytes(model.SerializeToString())
    converted = transformers.AutoTokenizer.from_pretrained(model_folder)
    converted.backend_tokenizer.save(str(json_folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("llama_source", "smollm", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    shutil.copytree(args.smollm, args.out / "smollm2", ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    llama3(args.llama_source / "models/ggml-vocab-llama-bpe.gguf", args.out / "llama3")
    llama2(
        args.llama_source / "models/ggml-vocab-llama-spm.gguf",
        args.out / "llama2-model",
        args.out / "llama2-json",
    )
    for folder in sorted(args.out.iterdir()):
        converter = (sys.executable, args.llama_source / "convert_hf_to_gguf.py")
        subprocess.run([*converter, folder, "--vocab-only", "--outfile", folder / "peer.gguf"], check=True)


if __name__ == "__main__":
    main()
