"""MLX's modes, quantized and saved by mlx-lm and read back by MLX."""

import mlx.core as mx
import numpy as np
import torch
from mlx_lm.models import llama
from mlx_lm.utils import quantize_model, save_model

from checkpoints.sources.base import CONFIG, Cases, Config, Tensors, model

# The other widths, each in a module of its own. The head is left in bf16.
MIXED: dict[str, Config | bool] = {
    "q_proj": {"bits": 2, "group_size": 32},
    "k_proj": {"bits": 3, "group_size": 128},
    "o_proj": {"bits": 5, "group_size": 64},
    "gate_proj": {"bits": 6, "group_size": 32},
    "down_proj": {"bits": 8, "group_size": 128},
    "lm_head": False,
}


def decoded(quantized: llama.Model, values: Tensors) -> Tensors:
    for name, module in quantized.named_modules():
        if "scales" in module:
            # MLX computes in the scales' type.
            parts = [module[part] for part in ("scales", "biases") if module.get(part) is not None]
            wide = [part if part.dtype == mx.uint8 else part.astype(mx.float32) for part in parts]
            settings = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode}
            weight = mx.dequantize(module.weight, *wide, **settings, dtype=mx.float32)
            values[f"{name}.weight"] = torch.from_numpy(np.array(weight))
    return values


def write(cases: Cases) -> None:
    for name, mode, bits, group, overrides in [
        ("mlx-4", "affine", 4, 64, {}),
        ("mlx-mixed", "affine", 4, 64, MIXED),
        ("mlx-mxfp4", "mxfp4", 4, 32, {"v_proj": {"bits": 8, "group_size": 64, "mode": "affine"}}),
        ("mlx-mxfp8", "mxfp8", 8, 32, {}),
        ("mlx-nvfp4", "nvfp4", 4, 16, {}),
    ]:
        values, made = model().state_dict(), llama.Model(llama.ModelArgs.from_dict(CONFIG))
        made.load_weights(
            [(key, mx.array(value.float().numpy()).astype(mx.bfloat16)) for key, value in values.items()]
        )
        made, config = quantize_model(
            made,
            dict(CONFIG),
            group,
            bits,
            mode=mode,
            quant_predicate=lambda path, _, overrides=overrides: overrides.get(path.rpartition(".")[2], True),
        )
        save_model(cases.folder(name, "source", config), made)
        cases.expect(name, "mlx", decoded(made, values))
