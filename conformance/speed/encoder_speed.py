"""Times embeddings and reranking through hf2q's server, beside transformers in this process.

hf2q gets a checkpoint's folder and no other setting. transformers runs in f32 on batches of inputs sorted by length,
at whichever batch size is fastest. Both times include tokenizing.
"""

import argparse
import base64
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

from clients.http_client import post
from clients.server_process import serving
from speed.cells import print_cell, seconds

EMBEDDER, RERANKER = "all-MiniLM-L6-v2", "ms-marco-MiniLM-L6-v2"
# The fewest and the most words of an input, and the share of the inputs' count that it takes.
KINDS = {"sentences": (5, 25, 1.0), "passages": (40, 120, 0.25)}
QUERY = "How do I build it for a GPU?"
BATCH_SIZES = (8, 16, 32, 64)
MIN_COSINE, MAX_SCORE_DIFFERENCE = 0.9999, 0.02
EMBEDDING_BAR = 2.0


def texts_of(peers: Path, kind: str, inputs: int) -> list[str]:
    fewest, most, share = KINDS[kind]
    prose = "".join(path.read_text() for path in sorted(peers.glob("llama.cpp/docs/**/*.md")))
    words = [word for word in prose.split() if word.strip(".,").isalpha()]
    random = np.random.default_rng(0)
    lengths = random.integers(fewest, most + 1, max(1, int(inputs * share)))
    starts = random.integers(0, len(words) - most, len(lengths))
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


class Peer:
    def __init__(self, folder: Path, reranks: bool) -> None:
        kind = transformers.AutoModelForSequenceClassification if reranks else transformers.AutoModel
        self.model = kind.from_pretrained(folder, dtype=torch.float32).eval()
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.reranks = reranks

    def batch(self, texts: list[str]) -> torch.Tensor:
        parts = [[QUERY] * len(texts), texts] if self.reranks else [texts]
        inputs = self.tokenizer(*parts, padding=True, return_tensors="pt")
        output = self.model(**inputs)
        if self.reranks:
            return torch.flatten(output.logits)
        sums = (output.last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(sums)

    def run(self, texts: list[str], batch_size: int) -> np.ndarray:
        order = np.argsort([len(ids) for ids in self.tokenizer(texts)["input_ids"]])
        batches = np.split(order, range(batch_size, len(order), batch_size))
        with torch.inference_mode():
            results = torch.cat([self.batch([texts[nth] for nth in batch]) for batch in batches])
        return np.asarray(results)[np.argsort(order)]

    def fastest(self, texts: list[str]) -> int:
        self.run(texts[: BATCH_SIZES[-1]], BATCH_SIZES[-1])
        return min(BATCH_SIZES, key=lambda size: seconds(partial(self.run, texts, size)))


def embed(url: str, texts: list[str]) -> np.ndarray:
    """In base64, as OpenAI's SDK asks for them."""
    data = post(url, "/v1/embeddings", {"input": texts, "encoding_format": "base64"})["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data])


def rerank(url: str, texts: list[str]) -> np.ndarray:
    results = post(url, "/v1/rerank", {"query": QUERY, "documents": texts})["results"]
    return np.array([result["relevance_score"] for result in sorted(results, key=lambda of: of["index"])])


def agreement(ours: np.ndarray, theirs: np.ndarray, reranks: bool) -> str:
    """A speed counts only with the right answers."""
    if reranks:
        difference = np.abs(ours - theirs).max()
        finding, agrees = f"scores within {difference:.4f}", difference <= MAX_SCORE_DIFFERENCE
    else:
        cosine = (ours.astype(float) * theirs).sum(1).min()
        finding, agrees = f"lowest cosine {cosine:.6f}", cosine >= MIN_COSINE
    if not agrees:
        raise SystemExit(f"hf2q and transformers disagree: {finding}")
    return finding


def measure(args: argparse.Namespace, reranks: bool) -> None:
    folder = args.peers / "models" / (RERANKER if reranks else EMBEDDER)
    peer = Peer(folder, reranks)
    ask: Callable[[str, list[str]], np.ndarray] = rerank if reranks else embed
    with (
        tempfile.TemporaryDirectory() as cache,
        serving(
            args.hf2q, "serve", folder, "--device", "cpu", "--threads", args.threads, "--cache-dir", cache
        ) as url,
    ):
        for kind in ["passages"] if reranks else KINDS:
            texts = texts_of(args.peers, kind, args.inputs)
            batch_size = peer.fastest(texts)
            sides = partial(ask, url, texts), partial(peer.run, texts, batch_size)
            finding = agreement(sides[0](), sides[1](), reranks)
            rounds = [[len(texts) / seconds(side) for side in sides] for _ in range(args.rounds)]
            name = f"{kind} {'reranked' if reranks else 'embedded'} a second, against transformers"
            print_cell(name, 1.0 if reranks else EMBEDDING_BAR, rounds, f"{finding}; batches of {batch_size}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf2q", type=Path)
    parser.add_argument("peers", type=Path)
    for name in ("rounds", "threads", "inputs"):
        parser.add_argument(name, type=int)
    parser.add_argument("job", choices=["embeddings", "reranking"])
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.disable_progress_bar()
    measure(args, args.job == "reranking")


if __name__ == "__main__":
    main()
