"""Qwen3-Next, and Qwen3.5: dense, with experts, and with its tower, whose heads of 72 channels fit no vector or tile."""

from functools import partial

from .checkpoint import HIDDEN, Checkpoint, Config, Generators
from .parts import attention, decoder_config, head_norms, layer_norms, tower, trunk
from .qwen3 import MIXTURE, SHARED, feed_forward, qwen_tower
from .vocabularies import qwen_tokenizer

KINDS = ["linear_attention"] * 3 + ["full_attention"]


def delta_net(
    c: Checkpoint, net: str, key_heads: int, value_heads: int, dim: int, is_next: bool = False
) -> None:
    channels = (2 * key_heads + value_heads) * dim
    inputs = {"qkv": channels, "z": value_heads * dim, "a": value_heads, "b": value_heads}
    if is_next:
        inputs = {"qkvz": channels + value_heads * dim, "ba": 2 * value_heads}
    for name, rows in inputs.items():
        c.linear(f"{net}.in_proj_{name}", rows, HIDDEN)
    c.linear(f"{net}.out_proj", HIDDEN, value_heads * dim)
    c.put(f"{net}.conv1d.weight", (channels, 1, 4), 0.5)
    # The decay is slow, so that old tokens still count.
    c.put(f"{net}.A_log", (value_heads,), 1.0, -1.5, f32=not is_next)
    c.put(f"{net}.dt_bias", (value_heads,), 1.0, -1.0)
    c.norm(f"{net}.norm", dim, f32=True)


def blocks(c: Checkpoint, prefix: str, config: Config, moe: bool) -> None:
    """The layers, and the MTP block."""
    is_next = config["model_type"] == "qwen3_next"
    sizes = config["linear_num_key_heads"], config["linear_num_value_heads"], config["linear_key_head_dim"]
    layers = [(f"{prefix}.layers.{i}", kind) for i, kind in enumerate(KINDS)]
    for layer, kind in [*layers, ("mtp.layers.0", "full_attention")]:
        layer_norms(c, layer, 0.0)
        if kind == "full_attention":
            attention(c.linear, layer, 256, gated=True)
            head_norms(c, layer, 256, 0.0)
        else:
            delta_net(c, f"{layer}.linear_attn", *sizes, is_next)
        # One checkpoint may have both layouts of experts.
        feed_forward(c, layer, moe, shared=True, packed=not is_next and not layer.startswith("mtp."))
    c.linear("mtp.fc", HIDDEN, 2 * HIDDEN)
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        c.norm(f"mtp.{name}", HIDDEN, 0.0)
    # The prompt is longer than the 64 tokens that transformers' delta rule takes at once.
    c.prompt_tokens = 80
    c.ignored += ("mtp.",)


def qwen35(c: Checkpoint, moe: bool = False) -> None:
    key_heads, value_heads, dim = 2, 4 if moe else 6, 128
    model_type = "qwen3_5_moe" if moe else "qwen3_5"
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text = decoder_config(c, 4, 256) | qwen_tokenizer(c, "Qwen3.5-4B.jinja", pin=True)
    text |= MIXTURE | SHARED if moe else {"intermediate_size": 512}
    text |= {
        "model_type": f"{model_type}_text",
        "dtype": "bfloat16",
        "layer_types": KINDS,
        "full_attention_interval": 4,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": dim,
        "linear_value_head_dim": dim,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {**rope, "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    c.config = {
        "architectures": [f"Qwen3_5{'Moe' if moe else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": text,
        "vision_config": {"depth": 1, "hidden_size": 128, "num_heads": 2, "out_hidden_size": HIDDEN},
    }
    trunk(c, "model.language_model", gain=0.0)
    tower(c, "model.visual", "patch_embed.proj.bias", (128,))
    blocks(c, "model.language_model", text, moe)
    c.shards = 2


def qwen35_vl(c: Checkpoint) -> None:
    qwen35(c)
    c.ignored = ("mtp.",)
    qwen_tower(c, 72, [], 1 << 20)


def qwen3_next(c: Checkpoint) -> None:
    c.config = decoder_config(c, 4, 256) | qwen_tokenizer(c, "Qwen3-Coder.jinja") | MIXTURE | SHARED
    c.config |= {
        "architectures": ["Qwen3NextForCausalLM"],
        "model_type": "qwen3_next",
        "torch_dtype": "bfloat16",
        "intermediate_size": 512,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
    }
    trunk(c, gain=0.0)
    blocks(c, "model", c.config, moe=True)


CHECKPOINTS: Generators = {
    "qwen3-next": qwen3_next,
    "qwen35": qwen35,
    "qwen35-moe": partial(qwen35, moe=True),
    "qwen35-vl": qwen35_vl,
}
