"""Talks to a running server of SmolLM2-135M-Instruct through the `openai` package, and fails on a wrong answer."""

import argparse
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
import transformers

from clients.verdict import require

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def chat(**options: object) -> dict[str, Any]:
    return {"model": "any", "messages": QUESTION, "max_tokens": 64, **options}


def check_chat(client: openai.OpenAI, checkpoint: Path) -> None:
    ask = client.chat.completions.create
    reply = ask(**chat(temperature=0))
    text = reply.choices[0].message.content
    require("Paris" in text and reply.choices[0].finish_reason == "stop", "the answer", text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_dict=False)
    require(
        reply.usage.prompt_tokens == len(prompt),
        "prompt tokens, as in transformers",
        reply.usage.prompt_tokens,
    )

    *chunks, last = ask(**chat(temperature=0, stream=True, stream_options={"include_usage": True}))
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    has_same_count = last.usage.total_tokens == reply.usage.total_tokens
    require(streamed == text and has_same_count and len(chunks) > 3, "the same, streamed", streamed)

    def story(seed: int) -> str:
        messages = [{"role": "user", "content": "Tell me a story."}]
        return str(ask(**chat(messages=messages, seed=seed, max_tokens=24)).choices[0].message.content)

    alone = [story(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(story, range(4)))
    require(alone == together and len(set(alone)) > 1, "four seeds, alone and together, begin", together[0])


def check_completions(client: openai.OpenAI) -> None:
    options: dict[str, Any] = {"model": "any", "prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ", 8"}
    text = client.completions.create(**options).choices[0].text
    streamed = "".join(chunk.choices[0].text for chunk in client.completions.create(stream=True, **options))
    require(text == streamed == " 5, 6, 7", "a completion up to its stop string, streamed and not", text)
    model = client.models.list().data[0]
    require(client.models.retrieve(model.id) == model, "the model", model.id)


def refusal(client: openai.OpenAI, **options: object) -> openai.BadRequestError:
    try:
        client.chat.completions.create(**chat(**options))
    except openai.BadRequestError as error:
        return error
    sys.exit("wrong: a bad request was answered")


def check_errors(client: openai.OpenAI) -> None:
    cases: list[tuple[str, dict[str, Any]]] = [
        ("messages", {"messages": "Hello"}),
        ("messages[0].role", {"messages": [{"role": "wizard", "content": "Hello"}]}),
        ("temperature", {"temperature": -1, "stream": True}),
        ("n", {"n": 0}),
    ]
    for param, options in cases:
        error = refusal(client, **options)
        require(error.param == param and param in error.message, "an error", error.body)
    start = time.monotonic()
    error = refusal(client, messages=[{"role": "user", "content": "Z" * 131_072}])
    require(
        error.code == "context_length_exceeded",
        f"131,072 Zs, in {time.monotonic() - start:.2f} s",
        error.body,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("checkpoint", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)  # The package deprecates /v1/completions.
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(
        base_url=f"{args.url}/v1", api_key="none", max_retries=0, timeout=120, http_client=direct
    )
    check_chat(client, args.checkpoint)
    check_completions(client)
    check_errors(client)


if __name__ == "__main__":
    main()
