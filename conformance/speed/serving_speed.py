"""Measures the server: throughput beside llama-server, pauses, restarts, and the cost of a grammar."""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

from clients.http_client import arrivals, post
from clients.server_process import serving
from speed.cells import print_cell

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CLIENTS, PROMPT_TOKENS, OUTPUT_TOKENS = 8, 64, 96
LONG_PROMPT = 4000


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.ours = [args.hf2q, "serve", args.model, "--device", "cpu", "--threads", args.threads]

    def load_test(self, url: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            settings = {
                "--backend": f"kind=openai_http,target={url}",
                "--profile": f"kind=concurrent,streams={CLIENTS}",
                "--constraint": f"kind=max_requests,count={CLIENTS}",
                "--data": f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
                "--tokenizer": f"kind=hf_auto,model={self.args.checkpoint}",
                "--output": f"kind=json,path={folder}/report.json",
            }
            command = [
                self.args.peers / "load/bin/guidellm",
                "run",
                "--disable-console",
                *sum(settings.items(), ()),
            ]
            environment = {
                "NO_PROXY": "*",
                "HF_HUB_OFFLINE": "1",
                "GUIDELLM__MAX_WORKER_PROCESSES": "1",
                "GUIDELLM__LOGGING__CONSOLE_LOG_LEVEL": "WARNING",
            }
            subprocess.run(command, check=True, env=os.environ | environment, stdout=subprocess.DEVNULL)
            done = json.loads(Path(folder, "report.json").read_text())["benchmarks"][0]["requests"][
                "successful"
            ]
        tokens = sum(request["output_tokens"] for request in done)
        if tokens != CLIENTS * OUTPUT_TOKENS:
            raise RuntimeError(f"only {tokens} tokens were generated")
        start = min(request["request_start_time"] for request in done)
        return float(tokens / (max(request["request_end_time"] for request in done) - start))

    def throughput(self) -> None:
        peer = [self.args.peers / "build/bin/llama-server", "-m", self.args.model, "-np", CLIENTS, "-c", 4096]
        pairs = []
        for _ in range(self.args.rounds):
            with serving(*self.ours) as url:
                ours = self.load_test(url)
            with serving(*peer, "-t", self.args.threads) as url:
                pairs.append((ours, self.load_test(url)))
        print_cell(f"{CLIENTS} clients at once, against llama-server", 1.0, pairs)

    def long_text(self, url: str) -> str:
        text = (self.args.peers / "llama.cpp/docs/build.md").read_text()
        tokens = post(url, "/tokenize", {"content": text})["tokens"][:LONG_PROMPT]
        return str(post(url, "/detokenize", {"tokens": tokens})["prompt"])

    def pause(self) -> None:
        """The usual step is taken from before the prompt, when the stream's own state is at its shortest."""
        with serving(*self.ours) as url, ThreadPoolExecutor(1) as pool:
            long = {"prompt": self.long_text(url), "max_tokens": 1}
            stream = arrivals(
                url,
                COMPLETIONS,
                {"prompt": "1, 2,", "max_tokens": 4000, "ignore_eos": True, "temperature": 0},
            )
            before = [next(stream)[0] for _ in range(40)]
            reading, during = pool.submit(post, url, COMPLETIONS, long), before[-1:]
            while not reading.done():
                during.append(next(stream)[0])
            reading.result()
        usual, gaps = (
            statistics.median(b - a for a, b in pairwise(before)),
            [b - a for a, b in pairwise(during)],
        )
        print(
            f"beside a prompt of {LONG_PROMPT} tokens, read in {during[-1] - during[0]:.0f} s: a usual step is {1000 * usual:.0f} ms, "
            f"the median pause {statistics.median(gaps) / usual:.1f} steps, and the longest {max(gaps) / usual:.1f}"
        )

    def restart(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.args.peers) as folder:
            waits = []
            for turns in (
                ["Summarise this."],
                ["Summarise this.", "It is about building.", "Thanks. On what?"],
            ):
                with serving(*self.ours, "--kv-persist", folder) as url:
                    said = [
                        {"role": ["user", "assistant"][nth % 2], "content": text}
                        for nth, text in enumerate(turns)
                    ]
                    messages = [{"role": "system", "content": self.long_text(url)}, *said]
                    start = time.monotonic()
                    usage = post(url, CHAT, {"messages": messages, "max_tokens": 1})["usage"]
                    waits.append(time.monotonic() - start)
        cached, (cold, restored) = usage["prompt_tokens_details"]["cached_tokens"], waits
        print(
            f"first token: {cold:.1f} s cold, and {restored:.2f} s for the next turn after a restart, with {cached} of {usage['prompt_tokens']} tokens cached: {cold / restored:.0f}× sooner"
        )

    def grammar(self) -> None:
        person = {
            "type": "object",
            "properties": {
                "name": {"type": "string"},
                "age": {"type": "integer"},
                "story": {"type": "string"},
            },
        }
        schema = {"type": "array", "minItems": 20, "items": person | {"required": ["name", "age", "story"]}}
        body = {
            "messages": [{"role": "user", "content": "List 20 people in JSON."}],
            "max_tokens": 64,
            "seed": 1,
        }
        with serving(*self.ours) as url:

            def speed(own: dict[str, Any]) -> float:
                times = [at for at, _ in arrivals(url, CHAT, body | own)][1:]
                return 63 / (times[-1] - times[0])

            print_cell(
                "with a schema, against none",
                0.9,
                [
                    (speed({"json_schema": schema}), speed({"ignore_eos": True}))
                    for _ in range(3 * self.args.rounds)
                ],
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf2q", "model", "checkpoint", "peers"):
        parser.add_argument(name, type=Path)
    parser.add_argument("rounds", type=int)
    parser.add_argument("threads", type=int)
    parser.add_argument("measures", nargs="+", choices=["throughput", "pause", "restart", "grammar"])
    args = parser.parse_args()
    for measure in args.measures:
        getattr(Bench(args), measure)()


if __name__ == "__main__":
    main()
