"""Holds a served embedder to the vectors that sentence-transformers gave, and prints the largest error."""

import argparse
import json
import math
from pathlib import Path

from clients.http_client import post

MAX_ERROR = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("vectors", type=Path)
    args = parser.parse_args()
    wanted = json.loads(args.vectors.read_text(encoding="utf-8"))
    reply = post(args.url, "/v1/embeddings", {"input": wanted["texts"], "truncate": True})
    pairs = zip(reply["data"], wanted["vectors"], strict=True)
    errors = [math.dist(item["embedding"], vector) / math.hypot(*vector) for item, vector in pairs]
    if not all(error < MAX_ERROR for error in errors):
        raise SystemExit(f"the vectors' relative errors are {errors}")
    print(f"within {max(errors):.0e} of sentence-transformers")


if __name__ == "__main__":
    main()
