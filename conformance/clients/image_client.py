"""Shows an image to a server, through Chat Completions."""

import base64
from typing import Any

from clients.http_client import post


def data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def ask_about(url: str, png: bytes, **fields: object) -> dict[str, Any]:
    image = {"type": "image_url", "image_url": {"url": data_url(png)}}
    message = {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}
    return post(
        url, "/v1/chat/completions", {"messages": [message], "temperature": 0, "max_tokens": 1, **fields}
    )
