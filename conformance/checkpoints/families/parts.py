"""The tensors and settings that most decoders share."""

from collections.abc import Callable

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Config

PATCH = 16
TOWER_FFN = 176
# The sizes of a tower that hf2q leaves out.
UNUSED_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def decoder_config(c: Checkpoint, layers: int, head: int) -> Config:
    """Four query heads over two key heads."""
    return {
        "hidden_size": HIDDEN,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "tie_word_embeddings": False,
        "vocab_size": c.vocab,
    }


def trunk(c: Checkpoint, prefix: str = "model", gain: float = 1.0, tied: bool = False) -> None:
    c.put(f"{prefix}.embed_tokens.weight", (c.vocab, HIDDEN), 0.125 if tied else 1.0)
    c.norm(f"{prefix}.norm", HIDDEN, gain)
    if not tied:
        c.linear("lm_head", c.vocab, HIDDEN, 2.0)


def layer_norms(c: Checkpoint, layer: str, gain: float = 1.0) -> None:
    c.norm(f"{layer}.input_layernorm", HIDDEN, gain)
    c.norm(f"{layer}.post_attention_layernorm", HIDDEN, gain)


def attention(linear: Callable[[str, int, int], None], layer: str, head: int, gated: bool = False) -> None:
    linear(f"{layer}.self_attn.q_proj", (8 if gated else 4) * head, HIDDEN)
    linear(f"{layer}.self_attn.k_proj", 2 * head, HIDDEN)
    linear(f"{layer}.self_attn.v_proj", 2 * head, HIDDEN)
    linear(f"{layer}.self_attn.o_proj", HIDDEN, 4 * head)


def head_norms(c: Checkpoint, layer: str, head: int, gain: float = 1.0) -> None:
    c.norm(f"{layer}.self_attn.q_norm", head, gain)
    c.norm(f"{layer}.self_attn.k_norm", head, gain)


def mlp(c: Checkpoint, prefix: str, width: int) -> None:
    c.linear(f"{prefix}.gate_proj", width, HIDDEN)
    c.linear(f"{prefix}.up_proj", width, HIDDEN)
    c.linear(f"{prefix}.down_proj", HIDDEN, width)


def experts(c: Checkpoint, prefix: str, width: int, packed: bool) -> None:
    if packed:
        c.put(f"{prefix}.gate_up_proj", (EXPERTS, 2 * width, HIDDEN), HIDDEN**-0.5)
        c.put(f"{prefix}.down_proj", (EXPERTS, HIDDEN, width), width**-0.5)
        return
    for expert in range(EXPERTS):
        mlp(c, f"{prefix}.{expert}", width)


def tower(c: Checkpoint, prefix: str, tensor: str, shape: tuple[int, ...]) -> None:
    """One tensor of an image tower, which a text model must pass over."""
    c.put(f"{prefix}.{tensor}", shape, 0.5)
    c.ignored += (prefix,)


def llama_layers(c: Checkpoint, count: int, head: int, prefix: str = "model") -> None:
    for layer in (f"{prefix}.layers.{i}" for i in range(count)):
        layer_norms(c, layer)
        attention(c.linear, layer, head)
        mlp(c, f"{layer}.mlp", 512)


def sandwich_norms(c: Checkpoint, layer: str, gain: float) -> None:
    for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        c.norm(f"{layer}.{name}_layernorm", HIDDEN, gain)


def numbered_mlp(c: Checkpoint, prefix: str, width: int) -> None:
    c.linear(f"{prefix}.w1", width, HIDDEN)
    c.linear(f"{prefix}.w3", width, HIDDEN)
    c.linear(f"{prefix}.w2", HIDDEN, width)


def mamba(c: Checkpoint, prefix: str, heads: int, head: int, groups: int, state: int) -> None:
    """Its heads remember from a few tokens to the whole prompt."""
    inner = heads * head
    mixed = inner + 2 * groups * state
    c.linear(f"{prefix}.in_proj", inner + mixed + heads, HIDDEN)
    c.put(f"{prefix}.conv1d.weight", (mixed, 1, 4), 0.5)
    c.put(f"{prefix}.conv1d.bias", (mixed,), 0.2)
    c.put(f"{prefix}.A_log", (heads,), 1.5, -1.0)
    c.put(f"{prefix}.dt_bias", (heads,), 0.5, -1.0)
    c.put(f"{prefix}.D", (heads,), 0.3, 1.0)
    c.norm(f"{prefix}.norm", inner)
    c.linear(f"{prefix}.out_proj", HIDDEN, inner)


def sigmoid_router(c: Checkpoint, prefix: str) -> None:
    c.linear(prefix, EXPERTS, HIDDEN)
    c.put(f"{prefix}.e_score_correction_bias", (EXPERTS,), 0.15, f32=True)


def further_layer(c: Checkpoint, block: str) -> None:
    """What makes a layer an MTP block, in GLM and DeepSeek-V3."""
    for name in ("enorm", "hnorm", "shared_head.norm"):
        c.norm(f"{block}.{name}", HIDDEN)
    c.linear(f"{block}.eh_proj", HIDDEN, 2 * HIDDEN)
    c.put(f"{block}.embed_tokens.weight", (c.vocab, HIDDEN), 1.0)
    c.linear(f"{block}.shared_head.head", c.vocab, HIDDEN, 2.0)
    c.ignored += (block,)
