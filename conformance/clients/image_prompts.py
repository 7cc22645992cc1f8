"""Holds the server's prompt for a conversation with images to transformers'."""

import argparse
import json
from pathlib import Path

from clients.http_client import post
from clients.image_client import data_url
from clients.server_process import serving


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf2q", "model", "chat", "pictures"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    chat = json.loads(args.chat.read_text(encoding="utf-8"))
    for message in chat["request"]["messages"]:
        for image in (part["image_url"] for part in message["content"] if "image_url" in part):
            image["url"] = data_url((args.pictures / image["url"]).read_bytes())
    with serving(args.hf2q, "serve", args.model, "--device", "cpu") as url:
        tokens = post(url, "/tokenize", chat["request"])["tokens"]
    if tokens != chat["tokens"]:
        raise SystemExit(f"our prompt is {tokens}, and transformers' is {chat['tokens']}")
    print(f"the {len(tokens)} tokens of a conversation are equal")


if __name__ == "__main__":
    main()
