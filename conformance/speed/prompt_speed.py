"""Times what the server does with a long agent request before the model's first step.

The model is a tiny Qwen3.5, whose recurrent state makes hf2q render a conversation several times. It has that
family's template and SmolLM2's tokenizer. The agent has read llama.cpp's source, a piece at each turn.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from clients.http_client import post
from clients.server_process import serving
from speed.cells import print_cell, seconds
from speed.shapes import Json

TINY_HYBRID = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25, "rope_theta": 1e7},
    "vocab_size": 49152,
    "eos_token_id": 2,
}
TOOLS, RESULT_CHARACTERS = 24, 1200
SYSTEM, QUESTION = "You are a coding agent.", "Find out how the KV cache is laid out."
CHAT, MESSAGES, COUNT = "/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"
CACHED_SECONDS = 0.1
REPEATS = 5


def converted(args: argparse.Namespace, folder: Path) -> Path:
    for name in ("tokenizer.json", "special_tokens_map.json"):
        shutil.copy(args.peers / "models/SmolLM2-135M-Instruct" / name, folder)
    shutil.copy(args.peers / "llama.cpp/models/templates/Qwen3.5-4B.jinja", folder / "chat_template.jinja")
    (folder / "config.json").write_text(json.dumps(TINY_HYBRID))
    model = folder / "tiny.gguf"
    command = [args.hf2q, "convert", folder, "--random-weights", "--quant", "q8_0", "-o", model]
    subprocess.run(command, check=True, capture_output=True)
    return model


class Conversation:
    """One conversation, in the words of each protocol."""

    def __init__(self, source: str, turns: int) -> None:
        fields = {
            name: {"type": "string", "description": f"The {name} to use."} for name in ("path", "range")
        }
        schema = {"type": "object", "properties": fields, "required": ["path"]}
        self.tools: list[Json] = [
            {"name": f"read_{nth}", "description": "Reads a part of a file. " * 20, "parameters": schema}
            for nth in range(TOOLS)
        ]
        self.turns = [
            (
                f"call_{nth}",
                f"read_{nth % TOOLS}",
                {"path": f"src/file_{nth}.cpp"},
                source[nth * RESULT_CHARACTERS : (nth + 1) * RESULT_CHARACTERS],
            )
            for nth in range(turns)
        ]

    def chat(self, spells_arguments: bool = True) -> Json:
        messages: list[Json] = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
        for call_id, name, arguments, result in self.turns:
            function = {"name": name, "arguments": json.dumps(arguments) if spells_arguments else arguments}
            call = {"id": call_id, "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call_id, "content": result})
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        return {"model": "tiny", "messages": messages, "tools": tools}

    def messages(self) -> Json:
        messages: list[Json] = [{"role": "user", "content": QUESTION}]
        for call_id, name, arguments, result in self.turns:
            call = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": call_id, "content": result}
            messages += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [answer]}]
        tools = [
            {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            for tool in self.tools
        ]
        return {"model": "tiny", "system": SYSTEM, "messages": messages, "tools": tools, "max_tokens": 1}

    def responses(self) -> Json:
        items: list[Json] = [{"role": "user", "content": QUESTION}]
        for call_id, name, arguments, result in self.turns:
            call = {"call_id": call_id, "name": name, "arguments": json.dumps(arguments)}
            items.append({"type": "function_call"} | call)
            items.append({"type": "function_call_output", "call_id": call_id, "output": result})
        tools = [{"type": "function"} | tool for tool in self.tools]
        return {"model": "tiny", "instructions": SYSTEM, "input": items, "tools": tools}

    def requests(self) -> dict[str, Json]:
        """Each asks for one token."""
        return {
            CHAT: self.chat() | {"max_tokens": 1},
            MESSAGES: self.messages(),
            "/v1/responses": self.responses() | {"max_output_tokens": 1},
            "/api/chat": self.chat(spells_arguments=False) | {"stream": False, "options": {"num_predict": 1}},
        }


def count(url: str, conversation: Conversation) -> int:
    return int(post(url, COUNT, conversation.messages())["input_tokens"])


def of_length(url: str, source: str, tokens: int) -> Conversation:
    """Adds turns until it has at least so many tokens."""
    turns = 1
    while (found := count(url, Conversation(source, turns))) < tokens:
        turns += max(1, (tokens - found) // RESULT_CHARACTERS)
    return Conversation(source, turns)


def median_seconds(url: str, path: str, body: Json) -> float:
    return statistics.median(seconds(partial(post, url, path, body)) for _ in range(REPEATS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf2q", type=Path)
    parser.add_argument("peers", type=Path)
    for name in ("rounds", "threads", "tokens"):
        parser.add_argument(name, type=int)
    args = parser.parse_args()
    source = "".join(path.read_text() for path in sorted(args.peers.glob("llama.cpp/src/llama-*.cpp")))
    with tempfile.TemporaryDirectory() as folder:
        model = converted(args, Path(folder))
        with serving(args.hf2q, "serve", model, "--device", "cpu", "--threads", args.threads) as ours:
            conversation = of_length(ours, source, args.tokens)
            with serving(args.peers / "build/bin/llama-server", "-m", model, "-c", 512) as theirs:
                tokens, their_tokens = count(ours, conversation), count(theirs, conversation)
                if abs(tokens - their_tokens) > tokens / 100:
                    raise SystemExit(f"the prompts have {tokens} and {their_tokens} tokens")
                rounds = [
                    [tokens / median_seconds(url, COUNT, conversation.messages()) for url in (ours, theirs)]
                    for _ in range(args.rounds)
                ]
            print_cell("rendering and tokenizing, against llama-server", 1.0, rounds, f"{tokens} tokens")
            for path, body in conversation.requests().items():
                post(ours, path, body)
                waits = [median_seconds(ours, path, body) for _ in range(args.rounds)]
                rounds = [[1 / wait, 1 / CACHED_SECONDS] for wait in waits]
                note = f"{1000 * statistics.median(waits):.0f} ms, with one step"
                print_cell(f"cached requests a second, {path}, against 10", 1.0, rounds, note)


if __name__ == "__main__":
    main()
