"""Times conversion to each family of presets, to MLX and from each kind of source. Prints a line of JSON a job.

The peers' converters run in this process, so their imports are not counted: on a few layers those would be most of
their time. Each side's output is on the disk when its time ends.
"""

import argparse
import contextlib
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import mlx_lm
import numpy as np
import torch

from oracles import llama_converter
from speed import convert_sources

# One preset for each encoder.
PLAIN = ["f16", "q8_0", "q4_0", "q4_1", "q2_k", "q3_k_m", "q4_k_m", "q5_k_m", "q6_k", "iq4_xs", "iq3_s"]
WEIGHTED = ["q4_1", "q4_k_m", "iq3_xxs", "iq2_m", "iq2_xs", "iq2_xxs", "iq1_m", "iq1_s"]
LLAMA = "llama.cpp"


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.source, self.wide, self.out = scratch / "source", scratch / "wide.gguf", scratch / "out"
        self.kind = ""
        self.shapes: dict[str, torch.Size] = {}
        self.converter_seconds: list[float] = []

    def clock(self) -> float:
        return sum(os.times()[:4]) if self.args.cpu_time else time.perf_counter()

    def timed(self, work: Callable[[], object]) -> float:
        self.out.mkdir()
        start = self.clock()
        with contextlib.redirect_stdout(sys.stderr):
            work()
        for path in self.out.rglob("*.*"):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        seconds = self.clock() - start
        shutil.rmtree(self.out)
        return seconds

    def use(self, kind: str) -> None:
        if kind != self.kind:
            shutil.rmtree(self.source, ignore_errors=True)
            self.shapes = convert_sources.write(self.args.checkpoint, self.args.layers, kind, self.source)
            self.kind, self.converter_seconds = kind, []
            os.sync()

    def converter(self, nth: int) -> float:
        """Leaves `wide`. Every preset of a source shares this step of a round."""
        while len(self.converter_seconds) <= nth:
            convert = partial(llama_converter.convert, self.args.peers, self.source, "auto", self.wide)
            self.converter_seconds.append(self.timed(convert))
            os.sync()
        return self.converter_seconds[nth]

    def program(self, *words: object) -> float:
        def run() -> None:
            done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
            if done.returncode:
                raise RuntimeError(f"{words} failed:\n{done.stderr[-3000:]}")

        return self.timed(run)

    def ours(self, source: Path, *flags: object, name: str = "ours.gguf") -> float:
        return self.program(self.args.binary, "convert", source, "--no-config", "-o", self.out / name, *flags)

    def quantizer(self, preset: str, *flags: object) -> float:
        program = self.args.peers / "build/bin/llama-quantize"
        threads = len(os.sched_getaffinity(0))
        return self.program(program, *flags, self.wide, self.out / "theirs.gguf", preset, threads)

    def imatrix(self) -> Path:
        """Made-up importances, spread as a real model's are."""
        path, random = self.scratch / "imatrix.gguf", np.random.default_rng(0)
        writer = gguf.GGUFWriter(path, "imatrix")
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["none"])
        writer.add_uint32("imatrix.chunk_count", 1)
        writer.add_uint32("imatrix.chunk_size", 512)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self.args.layers)
        for name, shape in self.shapes.items():
            if name.endswith("_proj.weight"):
                known = names.get_name(name, try_suffixes=[".weight"])
                writer.add_tensor(f"{known}.in_sum2", random.lognormal(size=(1, shape[1])).astype(np.float32))
                writer.add_tensor(f"{known}.counts", np.ones((1, 1), np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def to_gguf(self, preset: str, weighted: bool, nth: int) -> list[float]:
        flags = ["--imatrix", self.imatrix()] if weighted else []
        theirs = self.converter(nth) + self.quantizer(preset, *flags)
        return [self.ours(self.source, "--quant", preset, *flags), theirs]

    def from_gguf(self, nth: int) -> list[float]:
        self.converter(nth)
        return [self.ours(self.wide, "--quant", "q4_k_m"), self.quantizer("q4_k_m")]

    def to_mlx(self, bits: int | None, _nth: int) -> list[float]:
        form = {"quantize": True, "q_bits": bits} if bits else {"dequantize": True}
        theirs = self.timed(partial(mlx_lm.convert, str(self.source), str(self.out / "theirs"), **form))
        quant = f"q{bits}" if bits else "bf16"
        return [self.ours(self.source, "--format", "mlx", "--quant", quant, name="ours"), theirs]

    def jobs(self) -> list[tuple[str, str, str, Callable[[int], list[float]]]]:
        """The source, the output, the peer, and what gives both sides' seconds in a round."""
        return [
            *(("bf16", preset, LLAMA, partial(self.to_gguf, preset, False)) for preset in PLAIN),
            *(("bf16", f"{name}, imatrix", LLAMA, partial(self.to_gguf, name, True)) for name in WEIGHTED),
            *(("bf16", f"MLX q{bits}", "mlx-lm", partial(self.to_mlx, bits)) for bits in (4, 8)),
            ("GGUF", "q4_k_m", LLAMA, self.from_gguf),
            *(
                (kind, "q8_0", LLAMA, partial(self.to_gguf, "q8_0", False))
                for kind in ("f16", "f32", "FP8", "GPTQ")
            ),
            # llama.cpp's converter reads neither in a dense model.
            *((kind, "MLX bf16", "mlx-lm", partial(self.to_mlx, None)) for kind in ("AWQ", "MXFP4")),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peers", "binary", "checkpoint"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--cpu-time", action="store_true")
    parser.add_argument("--job", action="append", default=[])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    threads = torch.get_num_threads()
    llama_converter.preload(args.peers)
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory(dir=args.peers) as scratch:
        bench = Bench(args, Path(scratch))
        # Most of the converter's imports wait for its first run.
        llama_converter.convert(args.peers, args.checkpoint, "auto", bench.wide, "--vocab-only")
        for source, output, peer, one_round in bench.jobs():
            name = f"convert {source} to {output}"
            if args.job and not any(part in name for part in args.job):
                continue
            bench.use("bf16" if source == "GGUF" else source)
            millions = sum(shape.numel() for shape in bench.shapes.values()) / 1e6
            rounds = [[millions / seconds for seconds in one_round(nth)] for nth in range(args.rounds)]
            print(json.dumps({"name": name, "peer": peer, "rounds": rounds}), flush=True)


if __name__ == "__main__":
    main()
