"""Sample texts, with the ids that a checkpoint's own tokenizer gives them.

The oracle is the `tokenizers` package, or `sentencepiece` for a folder without `tokenizer.json`.
"""

import random
from pathlib import Path

import sentencepiece
import tokenizers

SAMPLES = {
    "prose": "It's late, and THEY'LL say we're wrong; I'd ask \u201cwhy?\u201d \u2014 twice.\n\n  Dr. O'Neil didn't.\r\n",
    "code": 'def f(x: int) -> str:\n\treturn f"{x!r:>8}"  # ok\n\n\n        if (a<<=2)&&b||!c {\n                    };\n',
    "digits": "3.14159 1,234,567 2024-12-31 0x1F 007 1e-9 12345678901234567890 x2y33 ½ ٣٤٥ ２０２４ Ⅻ m²",
    "CJK": "今天天气很好，我们去公园吧。東京タワーへ行きましょう！ 안녕하세요, 세계. 𠮷野家\u3000ｶﾀｶﾅ",
    "emoji": "ok 👍🏽 👩\u200d👩\u200d👧\u200d👦 🇳🇱 ❤\ufe0f\u200d🔥🦀🦀 1\ufe0f\u20e3",
    "other scripts": "Ελληνικά, по-русски, مرحبا بالعالم, नमस्ते दुनिया, ภาษาไทย, Việt, cafe\u0301, İſ'ſ",
    "white space": "  a \t b\u00a0c\u2003 \n \n\t\n   \x0b\x0c\x85\x1c d\u2028 \u200b  ",
    "control bytes": "a\x00b\x04\x7f\x1b[0m\ufffd\ufdd0\ufeff",
    "accents": "Kyōto Kyoto façade",
    "empty": "",
    "a run of letters": "Z" * 131_072,
    "a run of spaces": " " * 131_072 + "x",
}
MARKERS = (
    "a</s> b<s>c<|im_start|>user\nhi <|im_end|>\n<|start_header_id|> c<|eot_id|><|turn>[SEP] <think><|im_end"
)


def mixtures(count: int) -> dict[str, str]:
    """Slices of the short samples, joined at random, so that every kind of character meets every other."""
    rng, source = random.Random(1), "".join(text for text in SAMPLES.values() if len(text) < 1000)

    def slice_() -> str:
        start = rng.randrange(len(source))
        return source[start : start + rng.randint(1, 6)]

    return {f"mixture {i}": "".join(slice_() for _ in range(20)) for i in range(count)}


def samples(checkpoint: Path, long_text: str) -> list[dict[str, object]]:
    texts = SAMPLES | mixtures(300) | {"a long text": long_text}
    if (checkpoint / "tokenizer.json").exists():
        texts["markers"] = MARKERS
        tokenizer = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
        tokenizer.no_padding()
        tokenizer.no_truncation()
        ids = [tokenizer.encode(text).ids for text in texts.values()]
    else:
        model = sentencepiece.SentencePieceProcessor(model_file=str(checkpoint / "tokenizer.model"))
        # SentencePiece reads no markers, and the outside text holds `<unk>`.
        texts = {name: text.replace("<unk>", "unknown") for name, text in texts.items()}
        ids = [model.encode(text, add_bos=True) for text in texts.values()]
    return [
        {"name": name, "text": text, "ids": ids} for (name, text), ids in zip(texts.items(), ids, strict=True)
    ]
