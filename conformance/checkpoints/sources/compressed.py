"""Each format of compressed-tensors, written and read by its own compressors."""

from functools import partial
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from checkpoints.sources.base import Cases, Config, Tensors

FP8: Config = {"type": "float", "num_bits": 8}
FP4: Config = {"type": "float", "num_bits": 4}
MX: Config = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
NV: Config = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
ASYMMETRIC: Config = {"symmetric": False}
ROWS: Config = {"strategy": "channel"}

# A format and its settings for attention, and others for the feed-forward if there are two.
FORMS: dict[str, list[tuple[str, Config]]] = {
    "ct-fp8-tensor": [("float-quantized", {**FP8, "strategy": "tensor"})],
    "ct-fp8-rows": [("float-quantized", {**FP8, **ROWS})],
    "ct-fp8-ragged-tiles": [("float-quantized", {**FP8, "strategy": "block", "block_structure": [96, 256]})],
    "ct-int8-rows": [("int-quantized", {"num_bits": 8, **ROWS})],
    "ct-int8-asymmetric": [("int-quantized", {"num_bits": 8, "group_size": 64, **ASYMMETRIC})],
    "ct-pack-4": [("pack-quantized", {"num_bits": 4, "group_size": 128})],
    "ct-pack-4-asymmetric": [("pack-quantized", {"num_bits": 4, "group_size": 32, **ASYMMETRIC})],
    "ct-pack-4-shuffled": [("pack-quantized", {"num_bits": 4, "group_size": 64})],
    "ct-pack-3-and-5": [
        ("pack-quantized", {"num_bits": 3, "group_size": 32, **ASYMMETRIC}),
        ("pack-quantized", {"num_bits": 5, **ROWS, **ASYMMETRIC}),
    ],
    # Both have sixteen words to a group, so only `weight_shape` tells them apart.
    "ct-pack-4-and-8": [
        ("pack-quantized", {"num_bits": 4, "group_size": 128}),
        ("pack-quantized", {"num_bits": 8, "group_size": 64}),
    ],
    "ct-mxfp4": [("mxfp4-pack-quantized", {**FP4, **MX})],
    "ct-mxfp8": [("mxfp8-quantized", {**FP8, **MX})],
    "ct-nvfp4": [("nvfp4-pack-quantized", {**FP4, **NV})],
}


def scheme(form: str, settings: Config, target: str = "Linear") -> QuantizationScheme:
    return QuantizationScheme(targets=[target], weights=QuantizationArgs(**settings), format=form)


def observe(weight: torch.Tensor, args: QuantizationArgs) -> Tensors:
    rows, columns = weight.shape
    whole = (rows, columns) if args.strategy == "tensor" else (1, args.group_size or columns)
    largest = partial(
        torch.nn.functional.max_pool2d, kernel_size=args.block_structure or whole, ceil_mode=True
    )
    low, high = -largest(-weight[None])[0], largest(weight[None])[0]
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    found = (
        {"weight_global_scale": generate_gparam(low.min(), high.max())}
        if args.strategy == "tensor_group"
        else {}
    )
    scale, zero = calculate_qparams(low, high, args, found.get("weight_global_scale"))
    return {**found, "weight_scale": scale.bfloat16(), "weight_zero_point": zero}


def compress(chosen: QuantizationScheme, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    compressor: Any = BaseCompressor.get_value_from_registry(chosen.format)
    stored = compressor.compress({"weight": weight, **observe(weight, chosen.weights)}, chosen)
    scale = stored["weight_scale"]
    if "weight_global_scale" not in stored:
        # The library computes in the scales' type.
        wide = {**stored, "weight_scale": scale.float() if scale.is_floating_point() else scale}
        return stored, compressor.decompress(wide, chosen)["weight"]
    # Its NVFP4 reader always rounds to bf16, so it gives only the codes, and its formula is applied in f32.
    ones = {"weight_packed": stored["weight_packed"], "weight_scale": torch.ones(scale.shape)}
    codes = compressor.decompress(ones, chosen)["weight"].float()
    values = dequantize(codes, scale.float(), args=chosen.weights, global_scale=stored["weight_global_scale"])
    return {**stored, "input_global_scale": torch.tensor([3.0])}, values


def quantize(
    schemes: list[QuantizationScheme], shuffled: bool, module: str, weight: torch.Tensor
) -> tuple[Tensors, torch.Tensor]:
    chosen = schemes[-1 if "mlp" in module else 0]
    stored, values = compress(chosen, weight)
    if shuffled:
        # The library no longer writes `weight_g_idx`, so its columns are moved here.
        order, bits = torch.randperm(weight.shape[1]), chosen.weights.num_bits
        codes = unpack_from_int32(stored["weight_packed"], bits, weight.shape)
        stored["weight_packed"] = pack_to_int32(codes[:, order], bits)
        stored["weight_g_idx"], values = (order // chosen.weights.group_size).int(), values[:, order]
    return stored, values


def write(cases: Cases) -> None:
    for name, forms in FORMS.items():
        targets = ["Linear"] if len(forms) == 1 else ["re:.*self_attn.*", "re:.*mlp.*"]
        schemes = [scheme(*form, target) for form, target in zip(forms, targets, strict=True)]
        groups = {f"group_{index}": each.model_dump(mode="json") for index, each in enumerate(schemes)}
        settings = {"quant_method": "compressed-tensors", "format": forms[0][0], "config_groups": groups}
        cases.quantized(name, "compressed-tensors", settings, partial(quantize, schemes, "shuffled" in name))
