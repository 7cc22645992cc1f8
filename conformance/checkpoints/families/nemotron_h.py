"""Nemotron-H, Nemotron 3 Nano with its experts, and Nemotron 3 Super, whose experts have a width of their own."""

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Generators
from .parts import decoder_config, mamba, sigmoid_router
from .vocabularies import qwen_tokenizer

HEAD = 128


def network(c: Checkpoint, prefix: str, width: int, outer: int = HIDDEN) -> None:
    c.linear(f"{prefix}.up_proj", width, outer)
    c.linear(f"{prefix}.down_proj", outer, width, 0.7)


def fill(c: Checkpoint, pattern: str, latent: int | None = None) -> None:
    c.config = decoder_config(c, len(pattern), HEAD)
    c.config |= qwen_tokenizer(c, "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16.jinja")
    del c.config["hidden_act"], c.config["rms_norm_eps"]
    c.config |= {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "intermediate_size": 512,
        "layer_norm_epsilon": 1e-5,
        "norm_eps": 1e-5,
        "mamba_num_heads": 8,
        "mamba_head_dim": 64,
        "n_groups": 2,
        "ssm_state_size": 32,
        "conv_kernel": 4,
        "chunk_size": 16,
        "expand": 2,
        "mamba_hidden_act": "silu",
        "mlp_hidden_act": "relu2",
        "mamba_proj_bias": False,
        "mlp_bias": False,
        "use_bias": False,
        "use_conv_bias": True,
        "rope_theta": 10000,
        "torch_dtype": "bfloat16",
    }
    c.put("backbone.embeddings.weight", (c.vocab, HIDDEN), 1.0)
    c.norm("backbone.norm_f", HIDDEN)
    c.linear("lm_head", c.vocab, HIDDEN, 2.0)
    for i, kind in enumerate(pattern):
        c.norm(f"backbone.layers.{i}.norm", HIDDEN)
        mixer = f"backbone.layers.{i}.mixer"
        if kind == "M":
            mamba(c, mixer, 8, 64, 2, 32)
        elif kind == "*":
            for part, heads in (("q", 4), ("k", 2), ("v", 2)):
                c.linear(f"{mixer}.{part}_proj", heads * HEAD, HIDDEN)
            c.linear(f"{mixer}.o_proj", HIDDEN, 4 * HEAD)
        elif kind == "-":
            network(c, mixer, 512)
        else:
            routed(c, mixer, latent)


def routed(c: Checkpoint, mixer: str, latent: int | None) -> None:
    """As in the published model, no block of 256 divides an expert's width."""
    c.config |= {
        "n_routed_experts": EXPERTS,
        "n_shared_experts": 1,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 192,
        "moe_shared_expert_intermediate_size": 384,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    sigmoid_router(c, f"{mixer}.gate")
    network(c, f"{mixer}.shared_experts", 384)
    for expert in range(EXPERTS):
        network(c, f"{mixer}.experts.{expert}", 192, latent or HIDDEN)
    if latent:
        c.config["moe_latent_size"] = latent
        c.linear(f"{mixer}.fc1_latent_proj", latent, HIDDEN)
        c.linear(f"{mixer}.fc2_latent_proj", HIDDEN, latent)


CHECKPOINTS: Generators = {
    "nemotron-h": lambda c: fill(c, "M-M*-"),
    "nemotron-h-moe": lambda c: fill(c, "MEM*E"),
    "nemotron-h-latent": lambda c: fill(c, "M*E", latent=128),
}
