"""Times a mixture that does not fit, through each engine's server, for `cargo xtask compare-mixture`.

Prints a line of JSON for each cell, with the peer at the settings that are fastest for it.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import time
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import NormalDist

from clients.http_client import arrivals
from clients.server_process import first_gpu, serving
from speed.shapes import Json, ids, servable

SHAPE = "Qwen3.5-35B-A3B"
CONTEXT = 8192
MIB = 1 << 20
# Each share of the experts, and the share of choices that it gets: what llama.cpp's authors report of a real model.
SKEW = ((1 / 8, 0.67), (1 / 8, 0.14), (3 / 4, 0.19))
# Varied tokens choose varied experts.
SAMPLING = {"temperature": 2.0, "top_k": 64, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}
CPU_SHARES = (0, 0.5, 0.95)


@dataclass
class Speeds:
    prefill: float
    decode: float
    # On a GPU the memory that it holds, and otherwise what it read from the disk for each decoded token.
    mib: float


def tensors_of(hf2q: Path, model: Path) -> list[Json]:
    """Each has its `start` in the file too."""
    tensors: list[Json] = json.loads(subprocess.check_output([hf2q, "info", model, "--json"]))["tensors"]
    end = -(-model.stat().st_size // 32) * 32
    for tensor in reversed(tensors):
        tensor["start"] = end = end - -(-tensor["bytes"] // 32) * 32
    return tensors


def skewed(hf2q: Path, even: Path, chosen: int) -> Path:
    """A copy with each router's rows scaled. A longer row has a wider logit, which is among the largest more often."""
    model = even.with_stem(f"{even.stem}-skewed")
    if model.exists():
        return model
    unfinished = shutil.copyfile(even, model.with_suffix(".part"))
    with unfinished.open("r+b") as file:
        for router in (own for own in tensors_of(hf2q, even) if own["name"].endswith("ffn_gate_inp.weight")):
            experts, width = router["shape"]
            scales = []
            for share, choices in SKEW:
                chance = chosen * choices / (share * experts)
                scales += [1 / NormalDist().inv_cdf(1 - chance)] * round(share * experts)
            random.Random(router["name"]).shuffle(scales)
            file.seek(router["start"])
            values = array("f", file.read(router["bytes"]))
            if router["type"] != "f32" or not 0 < max(map(abs, values)) < 1:
                sys.exit(f"{router['name']} is not where {even} should have it")
            file.seek(router["start"])
            file.write(array("f", (value * scales[nth // width] for nth, value in enumerate(values))))
    return unfinished.rename(model)


def answer(url: str, prompt: int, tokens: int) -> tuple[float, float]:
    """The seconds to the first token, and from there to the last."""
    body = {"prompt": ids(prompt), "max_tokens": tokens, "stream_options": {"include_usage": True}} | SAMPLING
    start = time.monotonic()
    times, chunks = zip(*arrivals(url, "/v1/completions", body), strict=True)
    if chunks[-1]["usage"]["completion_tokens"] != tokens:
        raise RuntimeError("an answer ended early")
    return times[0] - start, times[-1] - times[0]


def card_mib() -> float:
    return float(
        subprocess.check_output(
            ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        )
    )


def disk_mib() -> float:
    """What the whole machine has read."""
    counts = dict(line.split() for line in Path("/proc/vmstat").read_text().splitlines())
    return int(counts["pgpgin"]) / 1024


class Contest:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.prompt, self.tokens = (512, 96) if args.cgroup else (4096, 256)
        self.cells: dict[tuple[str, float], list[list[float]]] = defaultdict(list)
        self.settings: list[str] = []
        # For each file, those that won its first round.
        self.winners: dict[Path, list[str]] = {}

    def measure(self, model: Path, command: list[object], flags: str) -> Speeds:
        if self.args.cgroup:
            command = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.args.cgroup, *command]
            # Pages that are already cached would not count against the limit.
            with model.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with serving(*command, *flags.split(), "-t", self.args.threads) as url:
            answer(url, self.prompt, self.tokens)
            prefill = self.prompt / answer(url, self.prompt, 1)[0]
            answer(url, 1, self.tokens // 4)
            before = disk_mib() if self.args.cgroup else 0
            decode = (self.tokens - 1) / answer(url, 1, self.tokens)[1]
            mib = (disk_mib() - before) / self.tokens if self.args.cgroup else card_mib()
        what = "read for each token" if self.args.cgroup else "on the card"
        print(
            f"  {model.name}, {flags}: {prefill:.1f} and {decode:.2f}, with {mib:.0f} MiB {what}",
            file=sys.stderr,
        )
        return Speeds(prefill, decode, mib)

    def ours(self, model: Path) -> Speeds:
        device = "cpu" if self.args.cgroup else "gpu"
        flags = f"--device {device} --memory {self.args.memory} --ctx {CONTEXT} --max-slots 1 --speculate off"
        return self.measure(model, [self.args.hf2q, "serve", model], flags)

    def peer(self, model: Path) -> list[object]:
        command: list[object] = [self.args.llama_server, "-m", model]
        command += f"-c {CONTEXT} -np 1 -b 4096 -ub {self.prompt} -fa on --fit off --cache-ram 0".split()
        if self.args.cgroup:
            return [*command, "--device", "none"]
        return [*command, "--device", first_gpu(self.args.llama_server), "-ngl", 999, "--load-mode", "none"]

    def peer_settings(self, model: Path, allowed_mib: float) -> list[str]:
        """On a GPU, each fills the memory that hf2q was seen to hold."""
        if self.args.cgroup:
            return ["--no-repack"]
        room = allowed_mib - self.measure(model, self.peer(model), "-cmoe").mib
        layers: dict[int, float] = defaultdict(float)
        for tensor in tensors_of(self.args.hf2q, model):
            if "_exps" in tensor["name"]:
                layers[int(tensor["name"].split(".")[1])] += tensor["bytes"] / MIB
        moved = min(first for first in range(len(layers) + 1) if sum(list(layers.values())[first:]) <= room)
        caching = [f"-cmoe --moe-cache-mib {room:.0f} --moe-cache-cpu-share {share}" for share in CPU_SHARES]
        return [f"-ncmoe {moved}", *caching]

    def round(self, name: str, model: Path) -> None:
        ours = self.ours(model)
        if not self.settings:
            self.settings = self.peer_settings(model, max(ours.mib, self.args.memory / MIB))
        tried = {
            flags: self.measure(model, self.peer(model), flags)
            for flags in self.winners.get(model, self.settings)
        }
        prefill = max(tried, key=lambda flags: tried[flags].prefill)
        decode = max(tried, key=lambda flags: tried[flags].decode)
        self.winners[model] = sorted({prefill, decode})
        self.cells[f"{name}, prefill", 1.0 if self.args.cgroup else 1.2].append(
            [ours.prefill, tried[prefill].prefill]
        )
        self.cells[f"{name}, decode", 1.5].append([ours.decode, tried[decode].decode])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("hf2q", "llama_server", "configs", "models"):
        parser.add_argument(name, type=Path)
    for name in ("rounds", "threads", "memory"):
        parser.add_argument(name, type=int)
    parser.add_argument("--cgroup", type=Path)
    parser.add_argument("--layers")
    args = parser.parse_args()
    config = json.loads((args.configs / f"{SHAPE}.json").read_text())
    folder = args.models / "-".join(filter(None, [SHAPE, args.layers, "served"]))
    even = servable(args.hf2q, folder, config, "q4_k_m", *(["--layers", args.layers] if args.layers else []))
    print(f"  the file has {even.stat().st_size / args.memory:.2f} times the memory", file=sys.stderr)
    files = {
        "even routing": even,
        "skewed routing": skewed(args.hf2q, even, config["text_config"]["num_experts_per_tok"]),
    }
    contest = Contest(args)
    for _ in range(args.rounds):
        for name, model in files.items():
            contest.round(name, model)
    for (name, bar), rounds in contest.cells.items():
        print(json.dumps({"name": name, "bar": bar, "rounds": rounds}))


if __name__ == "__main__":
    main()
