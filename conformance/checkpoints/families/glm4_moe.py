"""GLM-4.6: a dense layer, two with experts, and the MTP block."""

from .checkpoint import EXPERTS, Checkpoint, Config, Generators
from .parts import (
    attention,
    decoder_config,
    experts,
    further_layer,
    head_norms,
    layer_norms,
    mlp,
    sigmoid_router,
    trunk,
)
from .vocabularies import byte_bpe

LAYERS = 3


def glm_tokenizer(c: Checkpoint, template: str) -> Config:
    special = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    plain = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<arg_key>",
        "</arg_key>",
        "<arg_value>",
        "</arg_value>",
    ]
    return byte_bpe(c, template, special, plain, ["<|endoftext|>", "<|user|>", "<|observation|>"])


def glm4_moe(c: Checkpoint) -> None:
    c.config = decoder_config(c, LAYERS, 128) | glm_tokenizer(c, "GLM-4.6.jinja")
    c.config |= {
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "attention_bias": True,
        "use_qk_norm": True,
        "intermediate_size": 512,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 256,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
        "partial_rotary_factor": 0.5,
        "rope_theta": 1000000,
        "rope_scaling": None,
        "torch_dtype": "bfloat16",
    }
    trunk(c)
    for i in range(LAYERS + 1):
        layer = f"model.layers.{i}"
        layer_norms(c, layer)
        attention(c.linear, layer, 128)
        head_norms(c, layer, 128)
        for part, heads in (("q", 4), ("k", 2), ("v", 2)):
            c.put(f"{layer}.self_attn.{part}_proj.bias", (heads * 128,), 0.5)
        if i == 0:
            mlp(c, f"{layer}.mlp", 512)
            continue
        sigmoid_router(c, f"{layer}.mlp.gate")
        experts(c, f"{layer}.mlp.experts", 256, packed=False)
        mlp(c, f"{layer}.mlp.shared_experts", 256)
    further_layer(c, f"model.layers.{LAYERS}")


CHECKPOINTS: Generators = {"glm4-moe": glm4_moe}
