"""Models that servers can run, with random weights and made-up vocabularies of the real sizes."""

import itertools
import json
import random
import string
import subprocess
import sys
from pathlib import Path
from typing import Any

Json = dict[str, Any]


def words(count: int) -> list[str]:
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in (2, 3, 4))
    return ["".join(letters) for letters in itertools.islice(itertools.chain(*spellings), count)]


def special(index: int, content: str) -> Json:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": index, "content": content, "special": True} | flags


def byte_pairs(config: Json) -> tuple[Json, Json]:
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, shown), *map(chr, range(256, 512 - len(shown))), *words(config["vocab_size"] - 256)]
    tokens[config["eos_token_id"]] = "<|end|>"
    vocab = {token: index for index, token in enumerate(tokens)}
    merges = [f"{token[:-1]} {token[-1]}" for token in tokens[256:] if token[:-1] in vocab]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {
        "added_tokens": [special(config["eos_token_id"], "<|end|>")],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
    return tokenizer, {"eos_token": "<|end|>"}


def word_pieces(config: Json) -> tuple[Json, Json]:
    names = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    letters = string.ascii_lowercase + string.digits
    tokens = [*names.values(), *string.punctuation, *letters, *(f"##{letter}" for letter in letters)]
    tokens += words(config["vocab_size"] - len(tokens))
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": True}
    pieces = {"unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    tokenizer = {
        "added_tokens": [special(index, name) for index, name in enumerate(names.values())],
        "normalizer": {"type": "BertNormalizer"} | normalizer,
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
        "model": {"type": "WordPiece", "vocab": {token: index for index, token in enumerate(tokens)}}
        | pieces,
    }
    return tokenizer, names


def ids(count: int) -> list[int]:
    return [random.randrange(300, 2000) for _ in range(count)]


def servable(hf2q: Path, folder: Path, config: Json, preset: str, *flags: str) -> Path:
    """Converts the model into `folder`, unless it is there."""
    model = folder / f"{preset}.gguf"
    if not model.exists():
        vocabulary = word_pieces if config["model_type"] == "bert" else byte_pairs
        tokenizer, names = vocabulary(config.get("text_config", config))
        folder.mkdir(exist_ok=True)
        for stem, content in {"config": config, "tokenizer": tokenizer, "tokenizer_config": names}.items():
            (folder / f"{stem}.json").write_text(json.dumps(content))
        flags += ("--random-weights", "--text-only", "--quant", preset, "-o")
        subprocess.run([hf2q, "convert", folder, *flags, model], check=True, stdout=sys.stderr)
    return model
