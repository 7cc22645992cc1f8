"""The first layers of a Llama checkpoint, stored as each kind of source. They are for timing: the codes are crude."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
Config = dict[str, Any]
GROUP = 128


def noise(*shape: int) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def scales(*shape: int) -> torch.Tensor:
    return (0.01 + 0.01 * torch.rand(shape)).half()


def fp8(weight: torch.Tensor) -> Tensors:
    scale = float(weight.abs().max()) / 448
    tiles = torch.full([size // GROUP for size in weight.shape], scale)
    return {"weight": (weight.float() / scale).to(torch.float8_e4m3fn), "weight_scale_inv": tiles}


def gptq(weight: torch.Tensor) -> Tensors:
    outputs, inputs = weight.shape
    return {
        "qweight": noise(inputs // 8, outputs),
        "qzeros": torch.full((inputs // GROUP, outputs // 8), 0x77777777, dtype=torch.int32),
        "scales": scales(inputs // GROUP, outputs),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }


def awq(weight: torch.Tensor) -> Tensors:
    outputs, inputs = weight.shape
    return {
        "qweight": noise(inputs, outputs // 8),
        "qzeros": noise(inputs // GROUP, outputs // 8),
        "scales": scales(inputs // GROUP, outputs),
    }


def mxfp4(weight: torch.Tensor) -> Tensors:
    outputs, inputs = weight.shape
    return {
        "weight": noise(outputs, inputs // 8).view(torch.uint32),
        "scales": torch.randint(119, 123, (outputs, inputs // 32), dtype=torch.uint8),
    }


def settings(method: str, **rest: object) -> Config:
    return {"quantization_config": {"quant_method": method, **rest}}


FLOATS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
QUANTIZED: dict[str, tuple[Callable[[torch.Tensor], Tensors], Config]] = {
    "FP8": (fp8, settings("fp8", weight_block_size=[GROUP, GROUP], activation_scheme="dynamic")),
    "GPTQ": (gptq, settings("gptq", bits=4, group_size=GROUP, desc_act=False, checkpoint_format="gptq")),
    "AWQ": (awq, settings("awq", bits=4, group_size=GROUP, version="GEMM")),
    "MXFP4": (mxfp4, {"quantization": {"group_size": 32, "bits": 4, "mode": "mxfp4"}}),
}


def write(checkpoint: Path, layers: int, kind: str, folder: Path) -> dict[str, torch.Size]:
    """Returns the shape of each weight."""
    folder.mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(checkpoint / name, folder / name)
    config = json.loads((checkpoint / "config.json").read_text(encoding="utf-8"))
    dtype = FLOATS.get(kind, torch.bfloat16)
    config |= {"num_hidden_layers": layers, "torch_dtype": str(dtype).removeprefix("torch.")}
    quantize, described = QUANTIZED.get(kind, (None, {}))
    (folder / "config.json").write_text(json.dumps(config | described), encoding="utf-8")

    torch.manual_seed(0)
    stored: Tensors = {}
    shapes = {}
    with safe_open(checkpoint / "model.safetensors", "pt") as weights:
        for name in weights.keys():  # noqa: SIM118
            if name.startswith("model.layers.") and int(name.split(".")[2]) >= layers:
                continue
            weight = weights.get_tensor(name).to(dtype)
            shapes[name] = weight.shape
            parts = quantize(weight) if quantize and name.endswith("_proj.weight") else {"weight": weight}
            stored |= {name.removesuffix("weight") + ending: part for ending, part in parts.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "mlx" if kind == "MXFP4" else "pt"})
    return shapes
