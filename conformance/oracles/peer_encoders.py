"""Encodes and decodes rows with GGML's own library, and times its encoders.

The folder gets `values` (f32 rows), `importance.N` (one row each) and `noise` (random bytes). Each type
gets `TYPE.plain` and `TYPE.N` (encodings of `values`), `TYPE.decoded` (of the last of those) and `TYPE.noise`
(the decoding of as many whole blocks as `noise` holds).
"""

import argparse
import ctypes
import json
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

COLUMNS = 2048
NOISE_BYTES = 1 << 15


class Traits(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("block_len", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("block_bytes", ctypes.c_size_t),
        ("is_quantized", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)),
    )


class Codec:
    def __init__(self, library: ctypes.CDLL, type_id: int) -> None:
        library.ggml_get_type_traits.restype = ctypes.POINTER(Traits)
        library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
        self.library, self.type_id = library, type_id
        self.traits = library.ggml_get_type_traits(type_id).contents
        self.name = self.traits.name.decode().lower()
        self.requires_importance = library.ggml_quantize_requires_imatrix(type_id)

    def encode(self, rows: Floats, importance: Floats | None) -> Bytes:
        if importance is None and self.requires_importance:
            importance = np.ones(COLUMNS, np.float32)
        out = np.zeros(rows.size // self.traits.block_len * self.traits.block_bytes, np.uint8)
        source, target = ctypes.c_void_p(rows.ctypes.data), ctypes.c_void_p(out.ctypes.data)
        weights = None if importance is None else ctypes.c_void_p(importance.ctypes.data)
        self.library.ggml_quantize_chunk(
            self.type_id, source, target, *map(ctypes.c_int64, (0, *rows.shape)), weights
        )
        return out

    def decode(self, blocks: Bytes) -> Floats:
        if not self.traits.to_float:
            return blocks.view(np.float32)
        out = np.zeros(blocks.size // self.traits.block_bytes * self.traits.block_len, np.float32)
        self.traits.to_float(blocks.ctypes.data, out.ctypes.data, out.size)
        return out


def real_rows(checkpoint: Path, count: int) -> Floats:
    """Rows from all over the bf16 matrices of a checkpoint."""
    data = np.memmap(checkpoint / "model.safetensors", mode="r")
    start = 8 + int(data[:8].view("<u8")[0])
    spans = [
        entry["data_offsets"]
        for entry in json.loads(bytes(data[8:start])).values()
        if len(entry.get("shape", ())) == 2
    ]
    random = np.random.default_rng(0)
    rows = []
    for begin, end in (spans[nth] for nth in random.integers(len(spans), size=count)):
        matrix = data[start + begin : start + end].view("<u2").reshape(-1, COLUMNS)
        rows.append(matrix[random.integers(len(matrix))])
    return (np.array(rows).astype(np.uint32) << 16).view(np.float32)


def hard_rows(random: np.random.Generator) -> Iterator[NDArray[np.float64]]:
    def normal() -> NDArray[np.float64]:
        return random.normal(size=COLUMNS)

    def runs(choices: Sequence[float], length: int) -> NDArray[np.float64]:
        return np.repeat(random.choice(choices, COLUMNS // length), length)

    yield runs([0.0, -0.0], 1)
    yield from (runs([0.0, 0.25, -0.25, 3.0, -1e-3], length) for length in (16, 32, 256))
    yield from (normal() * size for size in (1e-5, 1e-7, 1e-12, 1e-15, 1e-17, 1e-37, 1e-41, 300, 1e4, 1e8))
    yield from (normal() * runs([0, 1e-9, 1e-4, 1e-2, 1], length) for length in (1, 16, 32))
    yield from (sign * (1 + spread * normal()) for sign in (1, -1) for spread in (1e-7, 1e-5, 1e-2, 0.3))
    yield from (np.round(normal() * steps) / 8 for steps in (0.6, 2, 5, 20))
    yield normal() * runs([1] * 200 + [1000], 1)
    yield normal() * runs([0] * 20 + [1], 1)
    yield random.standard_cauchy(COLUMNS)
    yield 2.0 ** runs(list(range(-20, 11)), 32) * runs([1, -1, 1 - 2**-24, 0.75, -0.3125], 1)


def importances(random: np.random.Generator) -> list[Floats]:
    """Like a real model's; far more lopsided; and with zeros, alone and in whole groups and blocks."""
    usual, lopsided, holes = (
        random.lognormal(-2, spread, COLUMNS).astype(np.float32) for spread in (1, 5, 1)
    )
    holes[random.random(COLUMNS) < 0.3] = 0
    holes[:304] = holes[544:575] = 0
    return [usual, lopsided, holes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="libggml-base")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rounds", type=int, help="each adds 32 real rows and a set of hard ones")
    parser.add_argument("type_ids", type=int, nargs="+")
    args = parser.parse_args()

    random, library = np.random.default_rng(1), ctypes.CDLL(args.library)
    real, weights = real_rows(args.checkpoint, 32 * args.rounds), importances(random)
    hard = [row for _ in range(args.rounds) for row in hard_rows(random)]
    values = np.concatenate([real, np.array(hard, np.float32)])
    noise = random.integers(256, size=NOISE_BYTES, dtype=np.uint8)
    args.folder.mkdir()
    values.tofile(args.folder / "values")
    noise.tofile(args.folder / "noise")
    for nth, importance in enumerate(weights):
        importance.tofile(args.folder / f"importance.{nth}")

    for codec in (Codec(library, type_id) for type_id in args.type_ids):
        for label, given in [("plain", None), *enumerate(weights)]:
            encoded = codec.encode(values, given)
            encoded.tofile(args.folder / f"{codec.name}.{label}")
        codec.decode(encoded).tofile(args.folder / f"{codec.name}.decoded")
        codec.decode(noise).tofile(args.folder / f"{codec.name}.noise")
        times = []
        for given in (None, weights[0]):
            start = time.thread_time_ns()
            codec.encode(real, given)
            times.append((time.thread_time_ns() - start) / real.size)
        print(f"{codec.name:8} {times[0]:7.2f} ns a weight, {times[1]:7.2f} with importances", flush=True)


if __name__ == "__main__":
    main()
