"""Granite 3.3, and Granite 4 with experts, without them, and with attention alone."""

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Generators
from .parts import attention, decoder_config, layer_norms, llama_layers, mamba, trunk
from .vocabularies import byte_bpe


def common(c: Checkpoint, layers: int) -> None:
    special = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
    ids = byte_bpe(
        c, "ibm-granite-granite-3.3-2B-Instruct.jinja", special, [], special[:1], bos_token=special[0]
    )
    c.config = decoder_config(c, layers, 64) | ids
    c.config |= {
        "architectures": ["GraniteForCausalLM"],
        "model_type": "granite",
        "intermediate_size": 512,
        "attention_multiplier": 0.25,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.0,
        "mlp_bias": False,
        "rope_theta": 1e7,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    }
    del c.config["head_dim"]
    trunk(c, tied=True)


def granite(c: Checkpoint) -> None:
    common(c, 2)
    llama_layers(c, 2, 64)


def fourth(c: Checkpoint, kinds: list[str], experts: int) -> None:
    common(c, len(kinds))
    width = 256 if experts else 512
    c.config |= {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": kinds,
        "position_embedding_type": "nope" if "mamba" in kinds else "rope",
        "intermediate_size": width,
        "shared_intermediate_size": 512,
        "num_local_experts": experts,
        "num_experts_per_tok": 3 if experts else 0,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_n_groups": 1,
        "mamba_d_state": 32,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_chunk_size": 16,
        "mamba_conv_bias": True,
        "mamba_proj_bias": False,
    }
    for i, kind in enumerate(kinds):
        layer = f"model.layers.{i}"
        layer_norms(c, layer)
        if kind == "mamba":
            mamba(c, f"{layer}.mamba", 8, 64, 1, 32)
        else:
            attention(c.linear, layer, 64)
        c.linear(f"{layer}.shared_mlp.input_linear", 2 * 512, HIDDEN)
        c.linear(f"{layer}.shared_mlp.output_linear", HIDDEN, 512)
        if experts:
            routed = f"{layer}.block_sparse_moe"
            c.linear(f"{routed}.router.layer", experts, HIDDEN)
            c.put(f"{routed}.input_linear.weight", (experts, 2 * width, HIDDEN), HIDDEN**-0.5)
            c.put(f"{routed}.output_linear.weight", (experts, HIDDEN, width), width**-0.5)


CHECKPOINTS: Generators = {
    "granite": granite,
    "granite-hybrid": lambda c: fourth(c, ["mamba", "attention", "mamba"], EXPERTS),
    "granite-hybrid-dense": lambda c: fourth(c, ["mamba", "attention"], 0),
    "granite4": lambda c: fourth(c, ["attention", "attention"], 0),
}
