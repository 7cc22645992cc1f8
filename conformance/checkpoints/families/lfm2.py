"""LFM2, dense and with experts."""

from functools import partial

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Generators
from .parts import decoder_config, numbered_mlp
from .vocabularies import qwen_tokenizer

KINDS = ["conv", "full_attention", "conv"]
# Two thirds of the width is rounded up to 512.
DENSE = {
    "architectures": ["Lfm2ForCausalLM"],
    "model_type": "lfm2",
    "intermediate_size": 700,
    "block_dim": HIDDEN,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
}
MIXTURE = {
    "architectures": ["Lfm2MoeForCausalLM"],
    "model_type": "lfm2_moe",
    "intermediate_size": 512,
    "num_dense_layers": 1,
    "moe_intermediate_size": 256,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "use_expert_bias": True,
}


def mixer(c: Checkpoint, layer: str, kind: str) -> None:
    if kind == "conv":
        c.linear(f"{layer}.conv.in_proj", 3 * HIDDEN, HIDDEN)
        c.put(f"{layer}.conv.conv.weight", (HIDDEN, 1, 3), 0.5)
        c.linear(f"{layer}.conv.out_proj", HIDDEN, HIDDEN)
        return
    for part, heads in (("q", 4), ("k", 2), ("v", 2), ("out", 4)):
        c.linear(f"{layer}.self_attn.{part}_proj", heads * 64, HIDDEN)
    for part in "qk":
        c.norm(f"{layer}.self_attn.{part}_layernorm", 64)


def lfm2(c: Checkpoint, moe: bool = False) -> None:
    ids = qwen_tokenizer(c, "LFM2.5-8B-A1B.jinja" if moe else "LFM2.5-Instruct.jinja")
    c.config = decoder_config(c, len(KINDS), 64) | ids | (MIXTURE if moe else DENSE)
    c.config |= {
        "layer_types": KINDS,
        "conv_L_cache": 3,
        "conv_bias": False,
        "norm_eps": 1e-5,
        "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    }
    for unused in ("head_dim", "hidden_act", "rms_norm_eps", "attention_bias"):
        del c.config[unused]
    c.put("model.embed_tokens.weight", (c.vocab, HIDDEN), 0.125)
    c.norm("model.embedding_norm", HIDDEN)
    for i, kind in enumerate(KINDS):
        layer = f"model.layers.{i}"
        c.norm(f"{layer}.operator_norm", HIDDEN)
        c.norm(f"{layer}.ffn_norm", HIDDEN)
        mixer(c, layer, kind)
        if i == 0 or not moe:
            numbered_mlp(c, f"{layer}.feed_forward", 512)
            continue
        c.linear(f"{layer}.feed_forward.gate", EXPERTS, HIDDEN)
        c.put(f"{layer}.feed_forward.expert_bias", (EXPERTS,), 0.15, f32=True)
        for expert in range(EXPERTS):
            numbered_mlp(c, f"{layer}.feed_forward.experts.{expert}", 256)


CHECKPOINTS: Generators = {"lfm2": lfm2, "lfm2-moe": partial(lfm2, moe=True)}
