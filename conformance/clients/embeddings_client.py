"""Asks a running server for embeddings and rankings through the `openai` package, and compares them.

The expected values are the output of peer_embeddings.py.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import openai

from clients.verdict import require

MIN_COSINE = 0.9999
# A real model's scores run from about -11 to 9.
MAX_SCORE_DIFFERENCE = 0.02


def cosine(a: list[float], b: list[float]) -> float:
    return sum(x * y for x, y in zip(a, b, strict=True)) / (math.hypot(*a) * math.hypot(*b))


def check_embeddings(client: openai.OpenAI, model: str, texts: list[str], want: dict[str, Any]) -> None:
    reply = client.embeddings.create(
        model=model, input=texts, extra_body={"truncate_prompt_tokens": want["length"]}
    )
    vectors = [item.embedding for item in reply.data]
    cosines = [cosine(ours, theirs) for ours, theirs in zip(vectors, want["vectors"], strict=True)]
    require(all(each >= MIN_COSINE for each in cosines), f"{model}: the lowest cosine is {min(cosines):.7f}")
    tokens = sum(len(ids) for ids in want["ids"])
    require(
        reply.usage.prompt_tokens == tokens,
        f"{model}: the usage is {reply.usage.prompt_tokens} of {tokens} tokens",
    )
    if want["ids"][0] == want["ids"][1]:
        require(vectors[0] == vectors[1], f"{model}: {texts[0]} and {texts[1]} have one vector")

    short = client.embeddings.create(
        model=model, input=want["ids"][:5], encoding_format="float", dimensions=64
    )
    cosines = [
        cosine(item.embedding, whole[:64])
        for item, whole in zip(short.data, want["vectors"][:5], strict=True)
    ]
    require(
        all(each >= MIN_COSINE for each in cosines),
        f"{model}: from token ids, in 64 dimensions, {min(cosines):.7f}",
    )


def check_ranking(
    client: openai.OpenAI, query: str, documents: list[str], want: list[float], bar: float
) -> None:
    body = {"query": query, "documents": documents, "truncate": True}
    reply: Any = client.post("/rerank", cast_to=object, body=body)
    order = [result["index"] for result in reply["results"]]
    require(order == sorted(range(len(want)), key=lambda index: -want[index]), f"{query!r} ranks {order}")
    worst = max(abs(result["relevance_score"] - want[result["index"]]) for result in reply["results"])
    require(worst <= bar, f"its scores are within {worst:.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("expected", type=Path)
    args = parser.parse_args()
    expected = json.loads(args.expected.read_text(encoding="utf-8"))
    client = openai.OpenAI(base_url=f"{args.url}/v1", api_key="none", max_retries=0)
    served = {model.id.split("/")[-1]: model.id for model in client.models.list()}
    for name, want in expected["models"].items():
        check_embeddings(client, served[name], expected["texts"], want)
    for query, scores in expected["scores"].items():
        check_ranking(client, query, expected["documents"], scores, expected.get("bar", MAX_SCORE_DIFFERENCE))


if __name__ == "__main__":
    main()
