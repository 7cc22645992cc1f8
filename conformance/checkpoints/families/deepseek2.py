"""GLM-4.7-Flash in bf16 and DeepSeek-V3 in FP8: a dense layer, two with experts, and the MTP block."""

from collections.abc import Callable

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Config, Generators
from .glm4_moe import glm_tokenizer
from .parts import decoder_config, further_layer, layer_norms, sigmoid_router, trunk
from .vocabularies import byte_bpe

LAYERS = 3
HEADS = 4
RANK = 256
STILL, TURNED, VALUE = 64, 32, 128


def fill(c: Checkpoint, linear: Callable[[str, int, int], None], own: Config) -> None:
    c.config = decoder_config(c, LAYERS, 0) | own
    del c.config["head_dim"]
    c.config |= {
        "num_key_value_heads": HEADS,
        "q_lora_rank": RANK,
        "kv_lora_rank": RANK,
        "qk_nope_head_dim": STILL,
        "qk_rope_head_dim": TURNED,
        "v_head_dim": VALUE,
        "intermediate_size": 512,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 256,
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 1,
        "torch_dtype": "bfloat16",
    }
    trunk(c)
    for i in range(LAYERS + 1):
        layer = f"model.layers.{i}"
        layer_norms(c, layer)
        linear(f"{layer}.self_attn.q_a_proj", RANK, HIDDEN)
        c.norm(f"{layer}.self_attn.q_a_layernorm", RANK)
        linear(f"{layer}.self_attn.q_b_proj", HEADS * (STILL + TURNED), RANK)
        linear(f"{layer}.self_attn.kv_a_proj_with_mqa", RANK + TURNED, HIDDEN)
        c.norm(f"{layer}.self_attn.kv_a_layernorm", RANK)
        linear(f"{layer}.self_attn.kv_b_proj", HEADS * (STILL + VALUE), RANK)
        linear(f"{layer}.self_attn.o_proj", HIDDEN, HEADS * VALUE)
        networks = {"mlp": 512}
        if i > 0:
            sigmoid_router(c, f"{layer}.mlp.gate")
            networks = {f"mlp.experts.{expert}": 256 for expert in range(EXPERTS)} | {
                "mlp.shared_experts": 256
            }
        for name, width in networks.items():
            linear(f"{layer}.{name}.gate_proj", width, HIDDEN)
            linear(f"{layer}.{name}.up_proj", width, HIDDEN)
            linear(f"{layer}.{name}.down_proj", HIDDEN, width)
    further_layer(c, f"model.layers.{LAYERS}")


def glm4_moe_lite(c: Checkpoint) -> None:
    own = {
        "architectures": ["Glm4MoeLiteForCausalLM"],
        "model_type": "glm4_moe_lite",
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 1.0,
        "rope_theta": 1000000,
        "rope_scaling": None,
        # The published config lacks it, and llama.cpp infers it only from the real sizes.
        "scoring_func": "sigmoid",
    }
    fill(c, c.linear, own | glm_tokenizer(c, "GLM-4.7-Flash.jinja"))


def deepseek3(c: Checkpoint) -> None:
    bar, low = "\uff5c", "\u2581"
    bos, eos = (f"<{bar}{word}{low}of{low}sentence{bar}>" for word in ("begin", "end"))
    roles = [f"<{bar}{role}{bar}>" for role in ("User", "Assistant")]
    ids = byte_bpe(c, "deepseek-ai-DeepSeek-V3.1.jinja", [bos, eos, *roles], [], [eos], bos_token=bos)
    yarn = {"factor": 40, "original_max_position_embeddings": 256, "beta_fast": 32, "beta_slow": 1}
    own = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "ep_size": 1,
        "moe_layer_freq": 1,
        "max_position_embeddings": 10240,
        "rope_theta": 10000,
        "rope_scaling": {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0, **yarn},
        "quantization_config": {
            "activation_scheme": "dynamic",
            "fmt": "e4m3",
            "quant_method": "fp8",
            "weight_block_size": [128, 128],
        },
    }
    fill(c, c.fp8, own | ids)


CHECKPOINTS: Generators = {"glm4-moe-lite": glm4_moe_lite, "deepseek3": deepseek3}
