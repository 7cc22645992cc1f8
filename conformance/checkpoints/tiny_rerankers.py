"""Writes small seeded rerankers into OUT/NAME, each with its scores in `expected.json`, as peer_embeddings.py does.

Qwen3-Reranker's come from the steps in its model card, and the others' from sentence-transformers. OUT/NAME.gguf
is llama.cpp's conversion.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import sentence_transformers
import torch

from checkpoints.families import bert, modern_bert, qwen3
from checkpoints.families.checkpoint import HIDDEN, Checkpoint
from checkpoints.tiny_families import load_exact
from oracles import llama_converter
from oracles.peer_embeddings import DOCUMENTS, QUERIES

Scorer = Callable[[str, str], float]
BAR = 1e-3
OPENING = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
CLOSING = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"


def qwen3_reranker(c: Checkpoint) -> Scorer:
    qwen3.qwen(c, 3)
    (c.out / "README.md").write_text("# Qwen3-Reranker-0.6B\n", encoding="utf-8")
    c.write()
    model = load_exact(c)
    answers = [c.tokenizer.token_to_id(answer) for answer in ("yes", "no")]

    def score(query: str, document: str) -> float:
        pair = f"<Instruct>: {INSTRUCTION}\n<Query>: {query}\n<Document>: {document}"
        ids = [token for part in (OPENING, pair, CLOSING) for token in c.tokenizer.encode(part).ids]
        return float(model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1, answers].softmax(0)[0])

    return score


def xlm_roberta_reranker(c: Checkpoint) -> Scorer:
    bert.xlm_roberta(c)
    (c.out / "modules.json").unlink()
    c.stored = {f"roberta.{name}": tensor for name, tensor in c.stored.items() if "pooler" not in name}
    c.config |= {"architectures": ["XLMRobertaForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    c.linear("classifier.dense", HIDDEN, HIDDEN, bias=True, f32=True)
    c.linear("classifier.out_proj", 1, HIDDEN, 4.0, bias=True, f32=True)
    return cross_encoder(c)


def modern_bert_reranker(c: Checkpoint, pooling: str) -> Scorer:
    modern_bert.modern_bert(c)
    (c.out / "modules.json").unlink()
    c.stored = {f"model.{name}": tensor for name, tensor in c.stored.items()}
    c.config |= {"architectures": ["ModernBertForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
    c.config |= {"classifier_pooling": pooling}
    c.linear("head.dense", HIDDEN, HIDDEN, f32=True)
    c.norm("head.norm", HIDDEN, f32=True)
    c.linear("classifier", 1, HIDDEN, 4.0, bias=True, f32=True)
    return cross_encoder(c)


def cross_encoder(c: Checkpoint) -> Scorer:
    c.write()
    model = sentence_transformers.CrossEncoder(str(c.out), device="cpu")
    return lambda query, document: float(
        model.predict([(query, document)], activation_fn=torch.nn.Identity())[0]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    makers: dict[str, Callable[[Checkpoint], Scorer]] = {
        "qwen3": qwen3_reranker,
        "xlm-roberta": xlm_roberta_reranker,
        "modern-bert": partial(modern_bert_reranker, pooling="mean"),
        "modern-bert-cls": partial(modern_bert_reranker, pooling="cls"),
    }
    for name, make in makers.items():
        c = Checkpoint(args.out / name, 0, args.peers)
        c.out.mkdir(parents=True)
        score = make(c)
        scores = {query: [score(query, document) for document in DOCUMENTS] for query in QUERIES}
        expected = {"models": {}, "documents": DOCUMENTS, "scores": scores, "bar": BAR}
        (c.out / "expected.json").write_text(json.dumps(expected), encoding="utf-8")
    for name in ("qwen3", "modern-bert"):
        llama_converter.convert(args.peers, args.out / name, "f32", args.out / f"{name}.gguf")


if __name__ == "__main__":
    main()
