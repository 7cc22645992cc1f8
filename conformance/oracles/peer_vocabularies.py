"""Makes tokenizer-only checkpoints of each kind, with what the peers make of them.

Each folder gets `samples.json`, with its own tokenizer's ids. One that llama.cpp's converter knows gets
`peer.gguf`, and one with a chat template gets `chat.json`, with transformers' ids for a conversation.
The families' own files are gated or out of reach, so they are rebuilt from the vocabularies in
llama.cpp's sources. Where those have none, the family's rules and markers are put on GPT-2's vocabulary.
"""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import normalizers, pre_tokenizers
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

from oracles import llama_converter, peer_tokens

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
OPENER, ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
MINIMAX = (
    f"{OPENER}{UPPER}*{LOWER}+{ENDING}|{OPENER}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    (
        "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
        "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
    ),
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hi 👋"},
    {"role": "assistant", "content": "Hello there"},
    {"role": "user", "content": "Will it rain?"},
]


@dataclass
class Maker:
    folder: Path
    args: argparse.Namespace

    def vocabulary(self) -> Any:  # noqa: ANN401
        return json.loads((self.args.vocabularies / f"{self.folder.name}.json").read_text(encoding="utf-8"))

    def template(self, name: str) -> str:
        return str((self.args.llama_source / f"models/templates/{name}.jinja").read_text(encoding="utf-8"))

    def start(self, size: int, **tokenizer_config: object) -> None:
        config = transformers.LlamaConfig(vocab_size=size, architectures=["LlamaForCausalLM"])
        config.bos_token_id = config.eos_token_id = None
        config.save_pretrained(self.folder)
        (self.folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config), encoding="utf-8")

    def copy(self, name: str) -> None:
        ignored = shutil.ignore_patterns("*.safetensors", ".*")
        shutil.copytree(self.args.models / name, self.folder, ignore=ignored)

    def byte_level(
        self, patterns: list[str], markers: list[str], template: str, nfc: bool = False, llama: bool = False
    ) -> None:
        """No end token is named but the first marker, which is not the one that ends a turn."""
        source = self.vocabulary()
        kinds = dict(zip(source["tokens"], source["kinds"], strict=True))
        normal = {token: id_ for id_, token in enumerate(kinds) if kinds[token] == NORMAL}
        pairs = [tuple(merge.split(" ")) for merge in source["merges"]]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(normal, pairs, ignore_merges=llama))
        tokenizer.normalizer = normalizers.NFC() if nfc else normalizers.Sequence([])
        splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
        spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, spell])
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens([token for token in kinds if kinds[token] == CONTROL] + markers)
        tokenizer.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in ("<think>", "</think>")])
        first = markers[0]
        if llama:
            known = [(first, tokenizer.token_to_id(first))]
            tokenizer.post_processor = tokenizers.processors.TemplateProcessing(f"{first} $A", None, known)
        named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": first, "eos_token": first}
        self.start(tokenizer.get_vocab_size() + 7, chat_template=template, **named)
        tokenizer.save(str(self.folder / "tokenizer.json"))

    def llama2(self, as_json: bool) -> None:
        source, model = self.vocabulary(), sentencepiece_model_pb2.ModelProto()
        for piece, score, kind in zip(source["tokens"], source["scores"], source["kinds"], strict=True):
            model.pieces.add(piece=piece, score=score, type=kind)
        model.trainer_spec.model_type = model.trainer_spec.BPE
        model.trainer_spec.byte_fallback = True
        model.normalizer_spec.name = "identity"
        model.normalizer_spec.remove_extra_whitespaces = False
        named = {"bos_token": "<s>", "eos_token": "</s>"}
        self.start(len(model.pieces), tokenizer_class="LlamaTokenizer", add_bos_token=True, **named)
        (self.folder / "tokenizer.model").write_bytes(model.SerializeToString())
        if as_json:
            converted = transformers.AutoTokenizer.from_pretrained(self.folder)
            converted.backend_tokenizer.save(str(self.folder / "tokenizer.json"))
            (self.folder / "tokenizer.model").unlink()

    def gemma4(self, whole: bool) -> None:
        """Cut down, it keeps the markers, the first pieces and the commonest single characters."""
        source = self.vocabulary()
        kinds = dict(zip(source["tokens"], source["kinds"], strict=True))
        markers = [token for token, kind in kinds.items() if kind in (CONTROL, USER_DEFINED)]
        singles = [token for token in kinds if len(token) == 1][:2000]
        pieces = list(kinds) if whole else dict.fromkeys(source["tokens"][:20_000] + singles + markers)
        vocab = {token: id_ for id_, token in enumerate(pieces)}
        pairs = [tuple(merge.split(" ")) for merge in source["merges"]]
        pairs = [(a, b) for a, b in pairs if a in vocab and b in vocab and a + b in vocab]
        template = self.template("google-gemma-4-31B-it")
        transformers.GemmaTokenizer(
            vocab, pairs, add_bos_token=True, extra_special_tokens=markers[5:], chat_template=template
        ).save_pretrained(self.folder)
        config = transformers.Gemma4TextConfig(vocab_size=len(vocab), architectures=["Gemma4ForCausalLM"])
        config.save_pretrained(self.folder)

    def cased(self) -> None:
        self.copy("all-MiniLM-L6-v2")
        tokenizer = tokenizers.Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
        tokenizer.save(str(self.folder / "tokenizer.json"))
        (self.folder / "tokenizer_config.json").unlink()


def qwen(maker: Maker, pattern: str, template: str) -> None:
    maker.byte_level([pattern], ["<|im_start|>", "<|im_end|>"], maker.template(template), nfc=True)


def llama3(maker: Maker) -> None:
    template = maker.template("meta-llama-Llama-3.1-8B-Instruct")
    maker.byte_level([TikTokenConverter().pattern], ["<|begin_of_text|>"], template, llama=True)


def deepseek(maker: Maker) -> None:
    markers = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
    maker.byte_level(DEEPSEEK, markers, maker.args.deepseek_template.read_text(encoding="utf-8"))


# How each is made, and whether llama.cpp's converter knows its vocabulary.
KINDS: dict[str, tuple[Callable[[Maker], None], bool]] = {
    "smollm2": (lambda m: m.copy("SmolLM2-135M-Instruct"), True),
    "llama3": (llama3, True),
    "llama2-model": (lambda m: m.llama2(as_json=False), True),
    "llama2-json": (lambda m: m.llama2(as_json=True), True),
    "qwen3": (lambda m: qwen(m, tokenization_qwen2.PRETOKENIZE_REGEX, "Qwen-Qwen3-0.6B"), True),
    "qwen35": (lambda m: qwen(m, tokenization_qwen3_5.PRETOKENIZE_REGEX, "Qwen3.5-4B"), False),
    "minimax-m2": (
        lambda m: m.byte_level([MINIMAX], ["]~!b[", "]~b]", "[e~["], m.template("MiniMax-M2")),
        False,
    ),
    "deepseek4": (deepseek, False),
    "gemma4": (lambda m: m.gemma4(whole=True), True),
    "gemma4-cut": (lambda m: m.gemma4(whole=False), True),
    "bert": (lambda m: m.copy("all-MiniLM-L6-v2"), True),
    "bert-cased": (Maker.cased, False),
}


def write_chat(folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        chat = {"variables": {"messages": CHAT, "add_generation_prompt": True}, "ids": ids}
        (folder / "chat.json").write_text(json.dumps(chat | {"answer": CHAT[2]["content"]}), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("llama_source", "models", "vocabularies", "deepseek_template", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("names", nargs="+", choices=KINDS)
    parser.add_argument("--text", type=Path, help="a long text to add to the samples")
    parser.add_argument("--characters", type=int, help="how much of that text")
    args = parser.parse_args()
    long_text = args.text.read_text(encoding="utf-8")[: args.characters] if args.text else ""
    llama_converter.add_to_path(args.llama_source.parent)
    for name in args.names:
        folder, (make, is_known) = args.out / name, KINDS[name]
        make(Maker(folder, args))
        (folder / "samples.json").write_text(
            json.dumps(peer_tokens.samples(folder, long_text)), encoding="utf-8"
        )
        write_chat(folder)
        if is_known:
            llama_converter.run(args.llama_source.parent, folder, folder / "peer.gguf", "--vocab-only")


if __name__ == "__main__":
    main()
