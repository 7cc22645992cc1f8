"""The served rows of `cargo xtask compare-gpu`: many clients, embeddings and an agent's conversation.

Prints a line of JSON for each cell.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from clients.http_client import arrivals, post
from clients.server_process import first_gpu, serving
from speed.cells import print_cell
from speed.shapes import Json, ids, servable, words

SAMPLING = {"temperature": 0.7, "top_k": 20, "top_p": 0.9}
CLIENTS = (1, 8, 32)
PROMPT, ANSWER = 128, 256
LONG_LIST = {"type": "array", "minItems": 500, "items": {"type": "string"}}
START, TURNS, TURN_ADDS, TURN_WRITES = 20_000, 20, 2_000, 300
INPUT_TOKENS, INPUTS, EMBEDDING_BAR = 256, 64, 200_000
BERT_LARGE = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "vocab_size": 30522,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}


def speed_of(clients: int, client: Callable[[], int]) -> float:
    """The tokens a second of clients that start together."""
    start = time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        tokens = sum(pool.map(lambda _: client(), range(clients)))
    return tokens / (time.monotonic() - start)


def complete(url: str, prompt: list[int], tokens: int, own: Json) -> int:
    body = (
        {"prompt": prompt, "max_tokens": tokens, "stream_options": {"include_usage": True}} | SAMPLING | own
    )
    chunks = [chunk for _, chunk in arrivals(url, "/v1/completions", body)]
    return int(chunks[-1]["usage"]["completion_tokens"])


def throughput(url: str, clients: int, own: Json, tokens: int = ANSWER) -> float:
    return speed_of(clients, lambda: complete(url, ids(PROMPT), tokens, own))


def replay(url: str) -> float:
    """Each turn's prompt has the last one, then a stand-in for its answer, then what the turn adds."""
    complete(url, ids(2 * TURN_ADDS), 8, {})
    prompt, start = ids(START), time.monotonic()
    for _ in range(TURNS):
        prompt += ids(TURN_ADDS)
        if complete(url, prompt, TURN_WRITES, {"ignore_eos": True}) != TURN_WRITES:
            raise RuntimeError("a turn ended early")
        prompt += ids(TURN_WRITES)
    return TURNS * TURN_WRITES / (time.monotonic() - start)


class Table:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.peer_device = first_gpu(args.llama_server)
        self.cells: dict[tuple[str, float], list[list[float]]] = defaultdict(list)

    def add(self, name: str, bar: float, ours: float, against: float) -> None:
        print(f"  {name}: {ours:.1f} and {against:.1f}", file=sys.stderr)
        self.cells[f"serving {name}", bar].append([ours, against])

    def convert(self, name: str, config: Json, preset: str) -> Path:
        return servable(self.args.hf2q, self.args.models / f"{name}-served", config, preset)

    def shape(self, name: str) -> Path:
        return self.convert(name, json.loads((self.args.configs / f"{name}.json").read_text()), "q4_k_m")

    def ours(self, model: Path) -> list[object]:
        return [self.args.hf2q, "serve", model, "--device", "gpu"]

    def peer(self, model: Path) -> list[object]:
        flags = f"--device {self.peer_device} -ngl 999 -fa on -b 4096 -ub 4096"
        return [self.args.llama_server, "-m", model, *flags.split()]

    def allowed(self, model: Path, clients: int) -> float:
        """What `bench` allows: all the prompts read together, and then all the answers written together."""
        flags = f"--device gpu --json -r 2 --sequences {clients} -p {PROMPT} -n {ANSWER} -d {PROMPT}"
        report = json.loads(subprocess.check_output([self.args.hf2q, "bench", model, *flags.split()]))
        return float(ANSWER / (PROMPT / report["prefill_tps"] + ANSWER / report["decode_tps"]))

    def clients(self) -> None:
        model, most = self.shape("Llama-3.1-8B"), CLIENTS[-1]
        with serving(*self.ours(model)) as url:
            throughput(url, most, {}, 32)
            plain = {clients: throughput(url, clients, {}) for clients in CLIENTS}
            penalised = throughput(url, most, {"presence_penalty": 0.5})
            constrained = throughput(url, most, {"json_schema": LONG_LIST})
        with serving(*self.peer(model), "-np", most, "-c", 1024 * most) as url:
            throughput(url, most, {}, 32)
            theirs = throughput(url, most, {})
        for clients, ours in plain.items():
            self.add(f"{clients} at once, against bench", 0.85, ours, self.allowed(model, clients))
        self.add(f"{most} at once, against llama-server", 3.0, plain[most], theirs)
        self.add(f"{most} with a penalty, against none", 0.9, penalised, plain[most])
        self.add(f"{most} with a schema, against none", 0.9, constrained, plain[most])

    def embeddings(self) -> None:
        known = words(10_000)

        def client() -> int:
            # The tokenizer adds a token at each end.
            inputs = [" ".join(random.choices(known, k=INPUT_TOKENS - 2)) for _ in range(INPUTS)]
            replies = [
                post(url, "/v1/embeddings", {"input": inputs, "encoding_format": "base64"}) for _ in range(5)
            ]
            return sum(reply["usage"]["prompt_tokens"] for reply in replies)

        with serving(*self.ours(self.convert("BERT-large", BERT_LARGE, "f16"))) as url:
            client()
            self.add("BERT-large's embeddings, against the bar", 1.0, speed_of(4, client), EMBEDDING_BAR)

    def agent(self) -> None:
        model = self.shape("Qwen3.5-35B-A3B")
        with serving(*self.ours(model), "--speculate", "off") as url:
            ours = replay(url)
        with serving(*self.peer(model), "-np", 1, "-c", 131_072) as url:
            self.add("an agent, against llama-server", 1.5, ours, replay(url))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf2q", "llama_server", "configs", "models"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rounds", type=int)
    table = Table(parser.parse_args())
    for _ in range(table.args.rounds):
        table.clients()
        table.embeddings()
        table.agent()
    for (name, bar), rounds in table.cells.items():
        print_cell(name, bar, rounds)


if __name__ == "__main__":
    main()
