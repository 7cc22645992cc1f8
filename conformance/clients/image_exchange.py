"""Holds llama-server's answer about an image, from our files, to its answer from its own."""

import argparse
from pathlib import Path

from clients.image_client import ask_about
from clients.server_process import serving

ANSWER_TOKENS = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("models", nargs=2, type=Path, help="each with its projector beside it")
    args = parser.parse_args()
    answers = []
    for model in args.models:
        files = ["-m", model, "--mmproj", model.with_name(f"mmproj-{model.name}")]
        limits = ["-c", 1024, "-t", 1, "--no-warmup", "--image-max-tokens", 70]
        with serving(args.peers / "build/bin/llama-server", *files, *limits) as url:
            reply = ask_about(
                url, args.image.read_bytes(), max_tokens=ANSWER_TOKENS, logprobs=True, top_logprobs=5
            )
        answers.append((reply["usage"]["prompt_tokens"], reply["choices"][0]["logprobs"]["content"]))
    if answers[0] != answers[1] or not answers[0][1]:
        raise SystemExit(f"llama-server's answers differ: {answers}")
    print(f"llama-server gives the same scores from both, after {answers[0][0]} tokens")


if __name__ == "__main__":
    main()
