"""Runs the `openai` and `anthropic` packages against a real model and a scripted one, and fails on a wrong answer.

The scripted model reasons, calls `weather`, and says `Done.` after a result that has the word `kumquat`.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any, Literal

import anthropic
import openai
import pydantic

from clients.openai_client import QUESTION
from clients.verdict import require


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Lyon"]
    is_large: bool


# Requests are plain JSON, and a reply of the wrong shape should fail when it is read.
Client = Any
SCHEMA = {
    "type": "object",
    "properties": {"zip": {"type": "string", "pattern": "^[0-9]{5}$"}, "days": {"enum": [1, 2, 3]}},
    "required": ["zip", "days"],
}
FUNCTION: dict[str, Any] = {"name": "weather", "description": "The forecast", "parameters": SCHEMA}
ARGUMENTS = {"zip": "01234", "days": 2}
REASONING = "I will look."
TOO_LONG: Any = [{"role": "user", "content": "word " * 9000}]
ASKED: Any = QUESTION


def fits(arguments: dict[str, Any]) -> bool:
    return bool(arguments["zip"].isdigit() and arguments["days"] in (1, 2, 3))


def refusal(kind: type[Exception], ask: Callable[[], object]) -> str:
    try:
        ask()
    except kind as error:
        return f"{error}, with {vars(error)['body']}"
    return "it was answered"


def check_chat(real: Client, scripted: Client) -> None:
    tools = [{"type": "function", "function": FUNCTION}]
    usual = {"model": "any", "messages": ASKED, "temperature": 0}
    parsed = real.chat.completions.parse(response_format=Capital, **usual).choices[0].message.parsed
    require(parsed.city == "Paris", "chat: structured output", parsed)
    forced = real.chat.completions.create(
        tools=tools, tool_choice="required", parallel_tool_calls=False, **usual
    )
    call = forced.choices[0].message.tool_calls[0].function
    require(fits(json.loads(call.arguments)), "chat: a forced call by the real model", call.arguments)

    with scripted.chat.completions.stream(tools=tools, **usual) as stream:
        choice = stream.get_final_completion().choices[0]
    call = choice.message.tool_calls[0]
    got = (choice.message.reasoning_content, json.loads(call.function.arguments), choice.finish_reason)
    require(got == (REASONING, ARGUMENTS, "tool_calls"), "chat: a streamed call", got)
    history = [*ASKED, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "kumquat"}]
    answer = scripted.chat.completions.create(model="any", messages=history, tools=tools).choices[0].message
    require(answer.content == "Done.", "chat: after its result", answer.content)


def check_responses(real: Client, scripted: Client) -> None:
    tools = [{"type": "function", "strict": False, **FUNCTION}]
    usual = {"model": "any", "input": ASKED, "temperature": 0}
    text = real.responses.create(**usual).output_text
    with real.responses.stream(**usual) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    require(
        "Paris" in text and "".join(deltas) == text == final.output_text,
        "responses: text, streamed and not",
        text,
    )
    cached = final.usage.input_tokens_details.cached_tokens
    require(cached == final.usage.input_tokens - 1, "responses: cached tokens of a repeat", cached)
    parsed = real.responses.parse(text_format=Capital, **usual).output_parsed
    require(parsed.city == "Paris", "responses: structured output", parsed)

    with scripted.responses.stream(tools=tools, **usual) as stream:
        output = stream.get_final_response().output
    got = (output[0].content[0].text, json.loads(output[1].arguments))
    require(got == (REASONING, ARGUMENTS), "responses: a streamed call", got)
    result = {"type": "function_call_output", "call_id": output[1].call_id, "output": "kumquat"}
    answer = scripted.responses.create(model="any", input=[*ASKED, *output, result], tools=tools).output_text
    require(answer == "Done.", "responses: after its result", answer)
    error = refusal(openai.BadRequestError, lambda: real.responses.create(model="any", input=TOO_LONG))
    require("context_length_exceeded" in error, "responses: an error", error[:110])


def check_messages(real: Client, scripted: Client) -> None:
    tools = [{"name": "weather", "input_schema": SCHEMA}]
    usual = {"model": "any", "messages": ASKED, "max_tokens": 200, "extra_body": {"temperature": 0}}
    message = real.messages.create(**usual)
    text = message.content[0].text
    with real.messages.stream(**usual) as stream:
        streamed = "".join(stream.text_stream)
        usage = stream.get_final_message().usage
    require(
        "Paris" in text and streamed == text and message.stop_reason == "end_turn", "messages: text", text
    )
    count = real.messages.count_tokens(model="any", messages=ASKED).input_tokens
    require(
        (usage.input_tokens, usage.cache_read_input_tokens) == (1, count - 1), "messages: the count", count
    )
    parsed = real.messages.parse(output_format=Capital, **usual).parsed_output
    require(parsed.city == "Paris", "messages: structured output", parsed)
    call = real.messages.create(
        tools=tools, tool_choice={"type": "tool", "name": "weather"}, **usual
    ).content[0]
    require(fits(call.input), "messages: a forced call by the real model", call.input)

    with scripted.messages.stream(tools=tools, thinking={"type": "adaptive"}, **usual) as stream:
        message = stream.get_final_message()
    got = (message.content[0].thinking, message.content[1].input, message.stop_reason)
    require(got == (REASONING, ARGUMENTS, "tool_use"), "messages: a streamed call", got)
    result = {"type": "tool_result", "tool_use_id": message.content[1].id, "content": "kumquat"}
    history = [
        *ASKED,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    answer = scripted.messages.create(**usual | {"messages": history, "tools": tools}).content[0].text
    require(answer == "Done.", "messages: after its result", answer)
    error = refusal(anthropic.BadRequestError, lambda: real.messages.create(**usual | {"messages": TOO_LONG}))
    require("prompt is too long: " in error, "messages: an error", error[:150])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs=2, help="of the real model, and of the scripted one")
    urls = parser.parse_args().urls
    usual: dict[str, Any] = {"api_key": "none", "max_retries": 0, "timeout": 120}
    clients = [
        openai.OpenAI(base_url=f"{url}/v1", http_client=openai.DefaultHttpxClient(trust_env=False), **usual)
        for url in urls
    ]
    check_chat(*clients)
    check_responses(*clients)
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    check_messages(*(anthropic.Anthropic(base_url=url, http_client=direct, **usual) for url in urls))


if __name__ == "__main__":
    main()
