"""gpt-oss, with experts in MXFP4 as it is published, or in bf16 as transformers saves it."""

from functools import partial

import torch

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Generators
from .parts import attention, decoder_config, layer_norms, trunk
from .vocabularies import byte_bpe

# With this gain, some gates and up projections pass the SwiGLU's limit of 7.
GATE_GAIN = 4


def stack(c: Checkpoint, name: str, outputs: int, gain: float, mxfp4: bool) -> None:
    """The experts' matrices and biases. As in the published models, every matrix has `HIDDEN` inputs."""
    c.put(f"{name}_bias", (EXPERTS, outputs), 0.3)
    if not mxfp4:
        c.put(name, (EXPERTS, HIDDEN, outputs), gain * HIDDEN**-0.5)
        return
    c.fp4(name, EXPERTS * outputs, HIDDEN)
    codes, scales = c.stored.pop(f"{name}.weight"), c.stored.pop(f"{name}.scale")
    scales = (scales.float() * gain).to(scales.dtype)
    c.stored[f"{name}_blocks"] = codes.view(torch.uint8).view(EXPERTS, outputs, -1, 16)
    c.stored[f"{name}_scales"] = scales.view(torch.uint8).view(EXPERTS, outputs, -1)
    c.exact[name] = (c.exact.pop(f"{name}.weight") * gain).view(EXPERTS, outputs, HIDDEN).mT.contiguous()


def gpt_oss(c: Checkpoint, published: bool) -> None:
    markers = ("startoftext", "return", "constrain", "channel", "start", "end", "message", "call")
    special = [f"<|{name}|>" for name in markers]
    ids = byte_bpe(
        c, "openai-gpt-oss-120b.jinja", special, [], ["<|return|>", "<|call|>"], bos_token=special[0]
    )
    c.config = decoder_config(c, 4, 64) | ids
    c.config |= {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "attention_bias": True,
        "intermediate_size": HIDDEN,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 3,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 16,
        "swiglu_limit": 7.0,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 256,
            "truncate": not published,
        },
    }
    if published:
        kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
        c.config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": kept}
    trunk(c)
    for layer in (f"model.layers.{i}" for i in range(4)):
        layer_norms(c, layer)
        attention(partial(c.linear, bias=True), layer, 64)
        c.put(f"{layer}.self_attn.sinks", (4,), 2.0, 2.0)
        c.linear(f"{layer}.mlp.router", EXPERTS, HIDDEN, bias=True)
        stack(c, f"{layer}.mlp.experts.gate_up_proj", 2 * HIDDEN, GATE_GAIN, published)
        stack(c, f"{layer}.mlp.experts.down_proj", HIDDEN, 1 / 8, published)


CHECKPOINTS: Generators = {
    "gpt-oss": partial(gpt_oss, published=True),
    "gpt-oss-bf16": partial(gpt_oss, published=False),
}
