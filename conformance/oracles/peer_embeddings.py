"""Writes sample texts with sentence-transformers' embeddings and scores of them, as JSON."""

import argparse
import json
from pathlib import Path

import sentence_transformers
import torch

STORY = "The ferry left the north pier with 51 crates of pears, a piano and one very patient goat. "
TEXTS = [
    "Kyōto",
    "Kyoto",
    "façade",
    "",
    "query: how much protein should a female eat",
    "It's late, and THEY'LL say we're wrong; I'd ask \u201cwhy?\u201d \u2014 twice.\r\n",
    'def f(x: int) -> str:\n\treturn f"{x!r:>8}"  # ok',
    "今天天气很好，我们去公园吧。 по-русски 👍🏽 Ελληνικά",
    "one [SEP] two",
    STORY * 8,
    # Longer than any of these models reads.
    STORY * 40,
]
QUERIES = ["How many people live in Berlin?", "what do goats eat"]
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "New York City is famous for the Metropolitan Museum of Art.",
    "In 2014, the city state Berlin had 37,368 live births, a record number since 1991.",
    "Goats are browsers: they prefer the leaves of shrubs and trees to grass.",
    "A goat's milk makes a soft, sharp cheese.",
    STORY * 40,
]


def embeddings(folder: Path) -> dict[str, object]:
    model = sentence_transformers.SentenceTransformer(str(folder), device="cpu")
    vectors = model.encode(TEXTS, batch_size=2, normalize_embeddings=True)
    ids = [
        model.tokenizer(text, truncation=True, max_length=model.max_seq_length).input_ids for text in TEXTS
    ]
    return {"length": model.max_seq_length, "vectors": vectors.tolist(), "ids": ids}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("reranker", type=Path)
    parser.add_argument("embedders", nargs="+", type=Path)
    args = parser.parse_args()
    reranker = sentence_transformers.CrossEncoder(str(args.reranker), device="cpu")
    scores = {
        query: reranker.predict(
            [(query, text) for text in DOCUMENTS], batch_size=1, activation_fn=torch.nn.Identity()
        ).tolist()
        for query in QUERIES
    }
    models = {folder.name: embeddings(folder) for folder in args.embedders}
    result = {"texts": TEXTS, "models": models, "documents": DOCUMENTS, "scores": scores}
    args.out.write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main()
