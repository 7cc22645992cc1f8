"""Tokenizers that llama.cpp's converter accepts. It knows them by a hash, so most are SmolLM2's."""

import io
import json
import shutil
import string
from pathlib import Path

import gguf
import tokenizers
from sentencepiece import SentencePieceTrainer, sentencepiece_model_pb2

from .checkpoint import HIDDEN, Checkpoint, Config

SMALL_VOCAB = 4096
GEMMA_MARKERS = [
    *("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>"),
    *("<|tool_response>", "<tool_response|>", '<|"|>', "<|think|>", "<|channel>", "<channel|>", "<|turn>"),
    *("<turn|>", "<|image>", "<image|>", "<|image|>", "<|audio|>", "<|video|>"),
]


def smollm(c: Checkpoint) -> Path:
    return c.peers / "models/SmolLM2-135M-Instruct/tokenizer.json"


def finish(c: Checkpoint, template: str | None, stop: list[str], add_bos: bool, named: Config) -> Config:
    """Writes the tokenizer's files, and gives the ids that belong in `config.json`."""
    id_of = c.tokenizer.token_to_id
    if add_bos:
        bos = named["bos_token"]
        c.tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{bos} $A", pair=f"{bos} $A {bos}:1 $B:1", special_tokens=[(bos, id_of(bos))]
        )
    c.tokenizer.save(str(c.out / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    c.write_json("tokenizer_config.json", {**usual, "add_bos_token": add_bos, **named})
    if template:
        shutil.copyfile(c.peers / "llama.cpp/models/templates" / template, c.out / "chat_template.jinja")
    ids = {f"{key}_id": id_of(named[key]) for key in ("bos_token", "eos_token") if key in named}
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    c.write_json(
        "generation_config.json", {**ids, "eos_token_id": [id_of(token) for token in stop], **sampling}
    )
    return ids


def published_bpe(c: Checkpoint, name: str) -> tokenizers.Tokenizer:
    """Llama 3's or Qwen2's tokenizer, rebuilt from the vocabulary file in llama.cpp's sources."""
    fields = gguf.GGUFReader(c.peers / f"llama.cpp/models/ggml-vocab-{name}.gguf").fields
    pieces, kinds, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    llama3, c.vocab = name == "llama-bpe", len(pieces)
    normal = {piece: i for i, piece in enumerate(pieces) if kinds[i] == gguf.TokenType.NORMAL}
    pairs = [tuple(merge.split(" ")) for merge in merges]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(normal, pairs, ignore_merges=llama3))
    digits = r"\p{N}{1,3}" if llama3 else r"\p{N}"
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
    pattern = rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pre = tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = pre.Sequence(
        [
            pre.Split(tokenizers.Regex(pattern), "isolated"),
            pre.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    if not llama3:
        tokenizer.normalizer = tokenizers.normalizers.NFC()
    # The file is Llama 3.0's, and 3.1 gave names to these reserved rows.
    renamed = {128008: "<|eom_id|>", 128010: "<|python_tag|>"} if llama3 else {}
    tokenizer.add_special_tokens(
        [renamed.get(i, piece) for i, piece in enumerate(pieces) if kinds[i] == gguf.TokenType.CONTROL]
    )
    return tokenizer


def byte_bpe(
    c: Checkpoint,
    template: str | None,
    special: list[str],
    plain: list[str],
    stop: list[str],
    published: str | None = None,
    **named: object,
) -> Config:
    """SmolLM2's tokenizer, or a `published` one, with a family's markers appended."""
    c.tokenizer = published_bpe(c, published) if published else tokenizers.Tokenizer.from_file(str(smollm(c)))
    c.tokenizer.add_special_tokens(special)
    c.tokenizer.add_tokens([tokenizers.AddedToken(token, normalized=False) for token in plain])
    # The hash covers an added BOS, and SmolLM2 adds none.
    return finish(c, template, stop, published == "llama-bpe", {"eos_token": stop[0], **named})


def qwen_tokenizer(c: Checkpoint, template: str, published: str | None = None, pin: bool = False) -> Config:
    """For Qwen2 and Qwen3.5, transformers puts their own pre-tokenizer on any vocabulary, unless `pin`."""
    special = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    plain = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
    pinned = {"auto_map": {"AutoTokenizer": [None, None]}} if pin else {}
    stop = ["<|im_end|>", "<|endoftext|>"]
    return byte_bpe(c, template, special, plain, stop, published, pad_token="<|endoftext|>", **pinned)


def small_vocabulary(c: Checkpoint, markers: list[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Pieces and merges in SentencePiece's spelling, made from SmolLM2's first ASCII merges."""
    characters = ["\n", "\u2581", *map(chr, range(33, 127)), "\n\n"]
    pieces = markers + [f"<0x{byte:02X}>" for byte in range(256)] + characters
    vocab, merges = {piece: i for i, piece in enumerate(pieces)}, [("\n", "\n")]
    for merge in json.loads(smollm(c).read_text(encoding="utf-8"))["model"]["merges"]:
        a, b = (
            part.replace("\u0120", "\u2581")
            for part in (merge.split(" ") if isinstance(merge, str) else merge)
        )
        if len(vocab) < SMALL_VOCAB and a in vocab and b in vocab and a + b not in vocab:
            vocab[a + b] = len(vocab)
            merges.append((a, b))
    return vocab, merges


def use_byte_fallback(
    c: Checkpoint, vocab: dict[str, int], merges: list[tuple[str, str]], like_gemma: bool
) -> None:
    """Gemma puts no space before a text."""
    model = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    c.tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    escape = tokenizers.normalizers.Replace(" ", "\u2581")
    if like_gemma:
        c.tokenizer.normalizer = escape
        c.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        c.tokenizer.normalizer = tokenizers.normalizers.Sequence(
            [tokenizers.normalizers.Prepend("\u2581"), escape]
        )
    c.tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )


def sentencepiece(
    c: Checkpoint,
    template: str,
    markers: list[str],
    stop: list[str],
    like_gemma: bool = False,
    **named: object,
) -> Config:
    """A small `tokenizer.model` that starts with the `markers`, and the `tokenizer.json` that transformers makes of it."""
    c.vocab = SMALL_VOCAB
    vocab = small_vocabulary(c, markers)[0]
    model = sentencepiece_model_pb2.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.add_dummy_prefix = not like_gemma
    model.normalizer_spec.remove_extra_whitespaces = False
    kind = model.SentencePiece
    kinds = [kind.UNKNOWN if marker == "<unk>" else kind.CONTROL for marker in markers] + [kind.BYTE] * 256
    for piece, i in vocab.items():
        model.pieces.add(piece=piece, score=-i, type=kinds[i] if i < len(kinds) else kind.NORMAL)
    (c.out / "tokenizer.model").write_bytes(model.SerializeToString())

    cuts = [
        (piece[:at], piece[at:]) for piece in list(vocab)[len(kinds) :] for at in range(len(piece) - 1, 0, -1)
    ]
    use_byte_fallback(c, vocab, [(a, b) for a, b in cuts if a in vocab and b in vocab], like_gemma)
    c.tokenizer.add_special_tokens(markers)
    usual = {
        "tokenizer_class": "GemmaTokenizer" if like_gemma else "LlamaTokenizer",
        "added_tokens_decoder": {vocab[marker]: {"content": marker, "special": True} for marker in markers},
        "unk_token": "<unk>",
        "eos_token": stop[0],
    }
    return finish(c, template, stop, True, usual | named)


def gemma_tokenizer(c: Checkpoint) -> Config:
    """A BPE of Gemma 4's kind."""
    use_byte_fallback(c, *small_vocabulary(c, GEMMA_MARKERS), like_gemma=True)
    c.tokenizer.add_special_tokens(GEMMA_MARKERS)
    named: Config = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk", "mask")}
    named |= {"tokenizer_class": "GemmaTokenizer", "extra_special_tokens": GEMMA_MARKERS[5:]}
    return finish(c, "google-gemma-4-31B-it.jinja", ["<eos>", "<turn|>", "<|tool_response>"], True, named)


def wordpiece(c: Checkpoint) -> None:
    """all-MiniLM's tokenizer."""
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.txt"):
        shutil.copyfile(c.peers / "models/all-MiniLM-L6-v2" / name, c.out / name)
    c.tokenizer = tokenizers.Tokenizer.from_file(str(c.out / "tokenizer.json"))
    c.tokenizer.no_padding()


def unigram(c: Checkpoint) -> None:
    """A small model of XLM-R's kind, with its pieces in fairseq's order.

    It is saved as transformers saves it, with no `sentencepiece.bpe.model`. From that file llama.cpp loses `<mask>`.
    """
    lines = (c.peers / "llama.cpp/docs/build.md").read_text(encoding="utf-8").splitlines()
    settings = {"vocab_size": 500, "character_coverage": 1.0, "num_threads": 1, "minloglevel": 2}
    trained = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, string.printable]), model_writer=trained, **settings
    )
    model = sentencepiece_model_pb2.ModelProto.FromString(trained.getvalue())
    first = ["<s>", "<pad>", "</s>", "<unk>"]
    learned = [(piece.piece, piece.score) for piece in model.pieces[3:]]
    pieces = [*((marker, 0.0) for marker in first), *learned, ("<mask>", 0.0)]
    c.tokenizer, c.vocab = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, unk_id=3)), len(pieces)
    c.tokenizer.add_special_tokens([*first, "<mask>"])
    c.tokenizer.normalizer = tokenizers.normalizers.Precompiled(model.normalizer_spec.precompiled_charsmap)
    pre = tokenizers.pre_tokenizers
    c.tokenizer.pre_tokenizer = pre.Sequence([pre.WhitespaceSplit(), pre.Metaspace()])
    c.tokenizer.decoder = tokenizers.decoders.Metaspace()
    c.tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> </s> $B </s>", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    c.tokenizer.save(str(c.out / "tokenizer.json"))
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "unk", "mask")}
    named |= {"bos_token": "<s>", "cls_token": "<s>", "eos_token": "</s>", "sep_token": "</s>"}
    usual = {
        "tokenizer_class": "XLMRobertaTokenizer",
        "model_max_length": 512,
        "clean_up_tokenization_spaces": True,
    }
    c.write_json("tokenizer_config.json", usual | named)


def mean_pooling(c: Checkpoint) -> None:
    """The files of sentence-transformers that choose it."""
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate([("", "Transformer"), ("1_Pooling", "Pooling")])
    ]
    c.write_json("modules.json", modules)
    pooling = {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    c.write_json("1_Pooling/config.json", {"word_embedding_dimension": HIDDEN, **pooling})
