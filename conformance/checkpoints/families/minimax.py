"""MiniMax-M2, in FP8."""

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Generators
from .parts import attention, decoder_config, layer_norms, trunk
from .vocabularies import byte_bpe


def minimax_m2(c: Checkpoint) -> None:
    plain = ["<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"]
    ids = byte_bpe(c, "MiniMax-M2.jinja", ["]~!b[", "]~b]", "[e~["], plain, ["[e~["], bos_token="]~!b[")
    c.config = decoder_config(c, 4, 128) | ids
    c.config |= {
        "architectures": ["MiniMaxM2ForCausalLM"],
        "model_type": "minimax_m2",
        "intermediate_size": 256,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 3,
        "rope_theta": 5000000,
        "rotary_dim": 64,
        "scoring_func": "sigmoid",
        "use_qk_norm": True,
        "qk_norm_type": "per_layer",
        "use_routing_bias": True,
        "shared_intermediate_size": 0,
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "float8_e4m3fn",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["gate", "e_score_correction_bias", "lm_head"],
        },
    }
    c.shards = 2
    trunk(c)
    for layer in (f"model.layers.{i}" for i in range(4)):
        layer_norms(c, layer)
        attention(c.fp8, layer, 128)
        c.norm(f"{layer}.self_attn.q_norm", 4 * 128)
        c.norm(f"{layer}.self_attn.k_norm", 2 * 128)
        c.linear(f"{layer}.block_sparse_moe.gate", EXPERTS, HIDDEN, f32=True)
        c.put(f"{layer}.block_sparse_moe.e_score_correction_bias", (EXPERTS,), 0.15, f32=True)
        for expert in range(EXPERTS):
            for matrix in ("w1", "w2", "w3"):
                c.fp8(f"{layer}.block_sparse_moe.experts.{expert}.{matrix}", 256, 256)


CHECKPOINTS: Generators = {"minimax": minimax_m2}
