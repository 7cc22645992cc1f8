"""GPTQ and AWQ, packed and unpacked by AutoGPTQ's and AutoAWQ's own layers."""

import importlib
import importlib.util
import sys
from functools import partial
from types import ModuleType

import torch

from checkpoints.sources.base import Cases, Tensors, write_json


def import_alone(name: str) -> ModuleType:
    """Skips the `__init__` of the packages above a module. These two need an older transformers."""
    parts = name.split(".")
    for package in (".".join(parts[:depth]) for depth in range(1, len(parts))):
        if package not in sys.modules:
            spec = importlib.util.find_spec(package)
            assert spec, f"{package} is not installed"
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def grid(
    weight: torch.Tensor, bits: int, groups: torch.Tensor
) -> tuple[torch.nn.Linear, torch.Tensor, torch.Tensor]:
    """A layer whose weights lie within the codes' range, with its scales and its zero points from 1 up."""
    most, shape = 2**bits - 1, (len(weight), int(groups.max()) + 1)
    scales = ((0.5 + torch.rand(shape)) * weight.abs().max() / most).half().float()
    zeros = torch.randint(1, most + 1, shape).float()
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.copy_((torch.randint(most + 1, weight.shape) - zeros[:, groups]) * scales[:, groups])
    return layer, scales, zeros


def gptq(
    bits: int, group: int, shuffled: bool, v2: bool, module: str, weight: torch.Tensor
) -> tuple[Tensors, torch.Tensor]:
    del module
    outputs, inputs = weight.shape
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // (
        group if group > 0 else inputs
    )
    layer, scales, zeros = grid(weight, bits, groups)
    linear = import_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    packed = linear(bits, group, inputs, outputs, False)
    packed.pack(layer, scales, zeros.clone(), groups.int())
    values = packed(torch.eye(inputs)).T
    stored = {**packed.state_dict(), "scales": packed.scales.half()}
    if v2:
        # AutoGPTQ stores one less than it is given, and the second version stores the zero points themselves.
        packed.pack(layer, scales, zeros + 1, groups.int())
        stored["qzeros"] = packed.qzeros
    return stored, values


def awq(module: str, weight: torch.Tensor) -> tuple[Tensors, torch.Tensor]:
    del module
    gemm = import_alone("awq.modules.linear.gemm")
    layer, scales, zeros = grid(weight, 4, torch.arange(weight.shape[1]) // 128)
    packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T, zeros=zeros.T)
    return packed.state_dict(), gemm.dequantize_gemm(
        packed.qweight, packed.qzeros, packed.scales.float(), 4, 128
    ).T


def write(cases: Cases) -> None:
    for name, bits, group, shuffled, v2 in [
        ("gptq-2", 2, 32, False, False),
        ("gptq-3-shuffled", 3, 64, True, False),
        ("gptq-4", 4, 128, False, False),
        ("gptq-4-shuffled-ragged", 4, 256, True, False),
        ("gptq-4-v2", 4, 64, False, True),
        ("gptq-8-rows", 8, -1, False, False),
    ]:
        settings = {"bits": bits, "group_size": group, "desc_act": shuffled}
        named = {**settings, "quant_method": "gptq", "checkpoint_format": "gptq_v2" if v2 else "gptq"}
        # The oldest checkpoints keep their settings in a file of their own.
        apart = bits == 3
        folder = cases.quantized(
            name, "auto-gptq", None if apart else named, partial(gptq, bits, group, shuffled, v2)
        )
        if apart:
            write_json(folder / "quantize_config.json", settings)
    cases.quantized(
        "awq", "autoawq", {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}, awq
    )
