"""A checkpoint under construction. A tensor's values depend only on the seed and on its name."""

import json
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import tokenizers
import torch
from safetensors.torch import save_file

HIDDEN = 256
# SmolLM2's 49152 tokens, a family's markers, and then unused rows, as in real checkpoints.
VOCAB = 49408
# More than ten, so that sorting their names as text gives the wrong order.
EXPERTS = 12
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]

Config = dict[str, Any]


@dataclass
class Checkpoint:
    out: Path
    seed: int
    peers: Path
    config: Config = field(default_factory=dict)
    # What goes into the files, and the same weights decoded to f32.
    stored: dict[str, torch.Tensor] = field(default_factory=dict)
    exact: dict[str, torch.Tensor] = field(default_factory=dict)
    tokenizer: tokenizers.Tokenizer = None
    prompt_tokens: int = 48
    vocab: int = VOCAB
    shards: int = 1
    # Parts of the names that transformers may leave unread, or may miss.
    ignored: tuple[str, ...] = ()

    def rng(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    def draw(self, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0) -> torch.Tensor:
        return torch.from_numpy(self.rng(name).standard_normal(shape, dtype=np.float32)) * std + mean

    def put(
        self, name: str, shape: tuple[int, ...], std: float, mean: float = 0.0, f32: bool = False
    ) -> None:
        self.stored[name] = self.draw(name, shape, std, mean).to(torch.float32 if f32 else torch.bfloat16)
        self.exact[name] = self.stored[name].float()

    def linear(
        self, name: str, rows: int, columns: int, gain: float = 1.0, bias: bool = False, f32: bool = False
    ) -> None:
        self.put(f"{name}.weight", (rows, columns), gain / math.sqrt(columns), f32=f32)
        if bias:
            self.put(f"{name}.bias", (rows,), 0.2, f32=f32)

    def norm(self, name: str, width: int, mean: float = 1.0, bias: bool = False, f32: bool = False) -> None:
        self.put(f"{name}.weight", (width,), 0.2 * (mean or 1.0), mean, f32)
        if bias:
            self.put(f"{name}.bias", (width,), 0.2, f32=f32)

    def fp8(self, name: str, rows: int, columns: int, byte_scales: bool = False) -> None:
        """E4M3 codes, with a scale for each tile of 128 by 128."""
        tiles = (math.ceil(rows / 128), math.ceil(columns / 128))
        scale = self.draw(f"{name}/scale", tiles, 0.5).exp2() / (64 * math.sqrt(columns))
        if byte_scales:
            scale = scale.log2().round().exp2()
            self.stored[f"{name}.scale"] = scale.to(torch.float8_e8m0fnu)
        else:
            self.stored[f"{name}.weight_scale_inv"] = scale
        codes = self.draw(name, (rows, columns), 64.0).clamp(-448, 448).to(torch.float8_e4m3fn)
        self.stored[f"{name}.weight"] = codes
        self.exact[f"{name}.weight"] = (
            codes.float() * torch.kron(scale, torch.ones(128, 128))[:rows, :columns]
        )

    def round_reference_to_q8_0(self, name: str) -> None:
        kind = gguf.GGMLQuantizationType.Q8_0
        blocks = gguf.quants.quantize(self.exact[name].numpy(), kind)
        self.exact[name] = torch.from_numpy(gguf.quants.dequantize(blocks, kind))

    def fp4(self, name: str, rows: int, columns: int) -> None:
        """E2M1 codes, two to a byte, with a power of two for each 32 columns."""
        codes = self.rng(name).integers(0, 16, (rows, columns), dtype=np.uint8)
        exponent = self.draw(f"{name}/scale", (rows, columns // 32), 0.5) - math.log2(3 * math.sqrt(columns))
        scale = exponent.round().exp2()
        self.stored[f"{name}.weight"] = torch.from_numpy((codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int8))
        self.stored[f"{name}.scale"] = scale.to(torch.float8_e8m0fnu)
        self.exact[f"{name}.weight"] = torch.tensor(E2M1)[codes.astype(np.int64)] * scale.repeat_interleave(
            32, 1
        )

    def require_names(self, account: dict[str, Any]) -> None:
        """Fails unless transformers, by its `account` of loading, took the tensors under these names."""
        odd = [*account["unexpected_keys"], *account["missing_keys"]]
        if account["mismatched_keys"] or any(all(part not in name for part in self.ignored) for name in odd):
            raise ValueError(
                f"{self.out.name}: transformers does not agree with the tensors' names: {account}"
            )

    def write_json(self, name: str, value: object) -> None:
        path = self.out / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")

    def write(self) -> None:
        self.write_json("config.json", self.config)
        if self.shards == 1:
            save_file(self.stored, self.out / "model.safetensors", {"format": "pt"})
            return
        names, homes = sorted(self.stored), {}
        step = math.ceil(len(names) / self.shards)
        for index in range(self.shards):
            file, part = f"model-{index + 1:05}-of-{self.shards:05}.safetensors", names[index * step :][:step]
            save_file({name: self.stored[name] for name in part}, self.out / file, {"format": "pt"})
            homes.update(dict.fromkeys(part, file))
        size = sum(tensor.numel() * tensor.element_size() for tensor in self.stored.values())
        self.write_json(
            "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": homes}
        )


# Each fills the checkpoint of one variant in its family's `checks.toml`.
Generators = dict[str, Callable[[Checkpoint], None]]
