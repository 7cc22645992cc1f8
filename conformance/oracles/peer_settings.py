"""Makes tokenizer-only checkpoints whose settings outrank their files, with the ids that transformers gives.

Each folder gets `samples.json`. The files are SmolLM2's, all-MiniLM's, or a small vocabulary in Llama 2's layout.
"""

import argparse
import base64
import json
import shutil
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from tokenizers import normalizers
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from oracles import peer_tokens

ROWS = 50_000
MARKERS = "a</s> b<s>c<|im_start|>user\nhi <|im_end|>\n [A] x[B]the<|endoftext|>[SEP] 東京"
LISTS = ["vocab.json", "merges.txt"]
SMOLLM, MINILM, LLAMA2 = "SmolLM2-135M-Instruct", "all-MiniLM-L6-v2", "llama2"
RSTRIP = {"2": {"content": "<|im_end|>", "special": True, "rstrip": True, "normalized": False}}
NAMED = {"pad_token": "[A]", "sep_token": "the", "extra_special_tokens": ["[B]"]}
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# transformers loads an empty vocabulary for Qwen3.5 from the two lists, so it is no oracle for that.
# The source and which of its files, the type of model, and the class with its settings.
CASES: dict[str, tuple[str, list[str], str, str | None, dict[str, Any]]] = {
    "lists-gpt2": (SMOLLM, LISTS, "llama", "GPT2Tokenizer", {}),
    "lists-gpt2-bos": (SMOLLM, LISTS, "llama", "GPT2Tokenizer", {"add_bos_token": True}),
    "lists-qwen2": (SMOLLM, LISTS, "qwen2", "GPT2Tokenizer", {}),
    "lists-qwen3": (SMOLLM, LISTS, "qwen3", None, NAMED),
    "named-tokens": (SMOLLM, ["tokenizer.json"], "llama", "TokenizersBackend", NAMED),
    "habits": (SMOLLM, ["tokenizer.json"], "llama", "TokenizersBackend", {"added_tokens_decoder": RSTRIP}),
    "not-legacy": (LLAMA2, ["tokenizer.json"], "llama", "LlamaTokenizer", {"legacy": False}),
    "legacy": (LLAMA2, ["tokenizer.json"], "llama", "LlamaTokenizer", {"legacy": True}),
    "no-prefix": (LLAMA2, ["tokenizer.json"], "llama", "LlamaTokenizer", {"add_prefix_space": False}),
    "mistral": (LLAMA2, ["tokenizer.json"], "mistral", "LlamaTokenizer", {"legacy": False}),
    "ideographs": (MINILM, ["tokenizer.json"], "bert", "BertTokenizer", {"tokenize_chinese_chars": False}),
    "list-bert": (MINILM, ["vocab.txt"], "bert", "BertTokenizer", {"strip_accents": False}),
}


def write_llama2(folder: Path, texts: list[str]) -> None:
    specials = ["<unk>", "<s>", "</s>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True, unk_token="<unk>"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    first = specials + [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=900, special_tokens=first))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][len(specials) :]
    folder.mkdir(parents=True)
    (folder / "tokenizer.json").write_text(json.dumps(saved), encoding="utf-8")


def write_tekken(folder: Path, models: Path, texts: dict[str, str]) -> None:
    """SmolLM2's tokens as `tekken.json` alone. Mistral's library puts BOS before a text, and transformers does not."""
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    merges = json.loads((models / SMOLLM / "tokenizer.json").read_text(encoding="utf-8"))["model"]["merges"]
    joined = (bytes(byte_of[character] for character in "".join(merge).replace(" ", "")) for merge in merges)
    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), *joined])
    special = ["<unk>", "<s>", "</s>", "<pad>", "[SEP]"]
    file = {
        "config": {"pattern": TEKKEN, "default_vocab_size": 40_000, "default_num_special_tokens": 100},
        "vocab": [
            {"rank": i, "token_bytes": base64.b64encode(token).decode()} for i, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": i, "token_str": token, "is_control": True} for i, token in enumerate(special)
        ],
    }
    folder.mkdir()
    (folder / "tekken.json").write_text(json.dumps(file), encoding="utf-8")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "mistral", "vocab_size": ROWS}), encoding="utf-8"
    )
    tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"))
    samples = [
        {"name": name, "text": text, "ids": [1, *tokenizer.encode(text)]} for name, text in texts.items()
    ]
    (folder / "samples.json").write_text(json.dumps(samples), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for argument in ("models", "out"):
        parser.add_argument(argument, type=Path)
    args = parser.parse_args()
    texts = {name: text for name, text in peer_tokens.SAMPLES.items() if len(text) < 1000}
    texts |= peer_tokens.mixtures(50) | {"markers": MARKERS}
    write_llama2(args.out / LLAMA2, list(texts.values()))
    for name, (source, files, model_type, class_, settings) in CASES.items():
        folder = args.out / name
        folder.mkdir()
        for file in files:
            shutil.copyfile((args.out if source == LLAMA2 else args.models) / source / file, folder / file)
        config = {"model_type": model_type, "vocab_size": ROWS}
        (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
        settings = settings | ({"tokenizer_class": class_} if class_ else {})
        (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        samples = [
            {"name": label, "text": text, "ids": tokenizer.encode(text)} for label, text in texts.items()
        ]
        (folder / "samples.json").write_text(json.dumps(samples), encoding="utf-8")
    shutil.rmtree(args.out / LLAMA2)
    write_tekken(args.out / "tekken", args.models, texts)


if __name__ == "__main__":
    main()
