"""FP8 and FP4 as transformers and NVIDIA's ModelOpt write and read them."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from checkpoints.sources import compressed
from checkpoints.sources.base import Cases, Tensors, write_json

# ModelOpt decorates a few functions with TorchScript, which this PyTorch no longer has.
with mock.patch("torch.jit.script", lambda function: function, create=True):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor


def dequantized(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)


def fp8(settings: FineGrainedFP8Config, module: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    del module
    codes, scales = (
        Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert({"x.weight": weight}).values()
    )
    return {"weight": codes, "weight_scale_inv": scales}, dequantized(codes, scales)


def mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """transformers needs a GPU to quantize to MXFP4, though not to read it."""
    stored, _ = compressed.compress(compressed.scheme(*compressed.FORMS["ct-mxfp4"][0]), weight)
    return stored["weight_packed"], stored["weight_scale"]


def deepseek(
    settings: FineGrainedFP8Config, module: str, weight: torch.Tensor
) -> tuple[Tensors, torch.Tensor]:
    if "mlp" in module:
        codes, scales = mxfp4(weight)
        codes, scales = codes.view(torch.int8), scales.view(torch.float8_e8m0fnu)
    else:
        codes, scales = fp8(settings, module, weight)[0].values()
    return {"weight": codes, "scale": scales}, dequantized(codes, scales)


def gpt_oss(module: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    del module
    codes, scales = mxfp4(weight)
    blocks = codes.view(len(codes), -1, 16)
    values = convert_moe_packed_tensors(blocks[None], scales[None], dtype=torch.float32)[0].T
    return {"weight_blocks": blocks, "weight_scales": scales}, values


def modelopt_nvfp4(module: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    del module
    codes, scales, factor = NVFP4QTensor.quantize(weight, 16)
    stored = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    values = codes.dequantize(torch.float32, scale=scales, double_scale=factor, block_sizes={-1: 16})
    return {**stored, "input_scale": torch.tensor(0.25)}, values


def modelopt_fp8(module: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    del module
    codes, scale = FP8QTensor.quantize(weight)
    stored = {"weight": codes._quantized_data, "weight_scale": scale, "input_scale": torch.tensor(0.25)}
    return stored, codes.dequantize(torch.float32, scale=scale)


def write(cases: Cases) -> None:
    tiles, powers = FineGrainedFP8Config(), FineGrainedFP8Config(scale_fmt="ue8m0")
    whole = FineGrainedFP8Config(weight_block_size=None)
    for name, settings, quantize in [
        ("fp8-tiles", tiles, fp8),
        ("fp8-tensor", whole, fp8),
        ("fp8-e8m0", powers, fp8),
        ("deepseek-fp8-fp4", powers, deepseek),
    ]:
        cases.quantized(name, "transformers", settings.to_dict(), partial(quantize, settings))
    cases.quantized("gpt-oss-mxfp4", "transformers", {"quant_method": "mxfp4"}, gpt_oss)
    for algorithm, quantizer in [("NVFP4", modelopt_nvfp4), ("FP8", modelopt_fp8)]:
        folder = cases.quantized(f"modelopt-{algorithm.lower()}", "nvidia-modelopt", None, quantizer)
        described = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm}}
        write_json(folder / "hf_quant_config.json", described)
