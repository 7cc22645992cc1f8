"""For each name of `tokenizer.ggml.pre` in llama.cpp's sources, the ids that its library gives some texts.

The vocabulary is learned from those texts with no rules at all, so its merges cross every place where a
rule could cut, and a cut in the wrong place shows in the ids. Each name gets a model of a few zeros.
"""

import argparse
import ctypes
import json
import random
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

WIDTH = 8
CONTROL = 3
# A word that no merge makes, which only rules that ignore merges can give.
WHOLE = "qzxj"
# Its rules are for a vocabulary of another kind, and the library aborts on this one.
ABORTS = {"whitespace"}
GEMMA = {"gemma4", "granite-embed-multi-311m"}
# In composed form, and with no letter case outside ASCII: there hf2q follows `tokenizer.json` and llama.cpp does not.
FRAGMENTS = [
    *("the", "The", "PIER", "camelCase", "x", "'s", "'LL", "'", "_", "IMGIMGABZ"),
    *(" ", " ", " ", "  ", "    ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000"),
    *("7", "42", "2024", "1234567", "½", "٣٤٥٦"),
    *(".", ",", "!?", "/", "(", ")", "[", "+=", "$", "`", "|", "—", "“", "。", "，", "€", "🦀"),
    *("東京", "タワー", "안녕", "ㄅ", "مرحبا", "\u200c", "नमस्ते", "ไทย"),
]


class Parameters(ctypes.Structure):
    """Room for `llama_model_params`, which is only handed back as it came."""

    _fields_ = [("bytes", ctypes.c_uint64 * 64)]


def names_in(llama_source: Path) -> list[str]:
    source = (llama_source / "src/llama-vocab.cpp").read_text(encoding="utf-8")
    return sorted(set(re.findall(r'tokenizer_pre\s*==\s*"([^"]+)"', source)))


def learn(texts: list[str], byte_level: bool) -> tuple[list[str], list[str]]:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    else:
        # As in Gemma's vocabulary, no piece joins a line break to anything else.
        texts = "\n".join(texts).replace(" ", "▁").split("\n")
        alphabet = ["\n", *WHOLE]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=2500, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]


def write_model(path: Path, name: str, pieces: list[str], merges: list[str]) -> None:
    import gguf

    tokens = [*pieces, WHOLE, "<mask>", "<s>", "</s>"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(WIDTH)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 3) + [CONTROL] * 3)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(len(tokens) - 2)
    writer.add_eos_token_id(len(tokens) - 1)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": (len(tokens), WIDTH)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (WIDTH,))
    for part in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        shapes[f"blk.0.{part}"] = (WIDTH, WIDTH)
    for tensor, shape in shapes.items():
        writer.add_tensor(f"{tensor}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def open_library(path: Path) -> Any:  # noqa: ANN401
    library = ctypes.CDLL(str(path))
    library.llama_model_default_params.restype = Parameters
    library.llama_model_load_from_file.restype = ctypes.c_void_p
    library.llama_model_get_vocab.restype = ctypes.c_void_p
    library.llama_backend_init()
    return library


def tokenize(library: Any, path: Path, texts: list[str]) -> list[list[int]]:  # noqa: ANN401
    model = ctypes.c_void_p(
        library.llama_model_load_from_file(bytes(path), library.llama_model_default_params())
    )
    if not model:
        raise SystemExit(f"llama.cpp cannot load {path.name}")
    vocabulary = ctypes.c_void_p(library.llama_model_get_vocab(model))
    results, ids = [], (ctypes.c_int32 * 1024)()
    for text in map(str.encode, texts):
        count = library.llama_tokenize(vocabulary, text, len(text), ids, len(ids), True, False)
        results.append(ids[:count])
    library.llama_model_free(model)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("llama_source", "library", "out"):
        parser.add_argument(argument, type=Path)
    args = parser.parse_args()
    sys.path.insert(0, str(args.llama_source / "gguf-py"))
    rng = random.Random(1)
    texts = ["".join(rng.choices(FRAGMENTS, k=12)) for _ in range(200)]
    over_bytes, over_characters = learn(texts, byte_level=True), learn(texts, byte_level=False)
    texts.append(WHOLE)
    library = open_library(args.library)
    args.out.mkdir()
    for name in names_in(args.llama_source):
        path = args.out / f"{name}.gguf"
        write_model(path, name, *(over_characters if name in GEMMA else over_bytes))
        if name in ABORTS:
            continue
        results = zip(texts, tokenize(library, path, texts), strict=True)
        samples = [{"name": repr(text), "text": text, "ids": ids} for text, ids in results]
        path.with_suffix(".json").write_text(json.dumps(samples), encoding="utf-8")


if __name__ == "__main__":
    main()
