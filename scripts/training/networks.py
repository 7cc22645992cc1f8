"""A small Qwen3.5 with its MTP head, and a DFlash drafter, as functions of their checkpoints' tensors.

transformers computes the same, but its delta rule is too slow to train with unless further packages are built.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from .text import VOCABULARY

HIDDEN, FFN, HEADS, KEY_HEADS, HEAD = 256, 768, 4, 2, 64
TAPS, CHUNK, EPS, THETA = 4, 128, 1e-6, 10000.0
LAYERS, DRAFT_LAYERS, BLOCK = 16, 3, 16
KINDS = (["linear_attention"] * 3 + ["full_attention"]) * (LAYERS // 4)
TARGET_LAYERS = [3, 7, 11, 14]
SHAPE = {
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KEY_HEADS,
    "head_dim": HEAD,
    "vocab_size": VOCABULARY,
    "rms_norm_eps": EPS,
    "hidden_act": "silu",
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}


def target_config(end: int) -> dict[str, Any]:
    return SHAPE | {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "num_hidden_layers": LAYERS,
        "layer_types": KINDS,
        "linear_conv_kernel_dim": TAPS,
        "linear_key_head_dim": HEAD,
        "linear_value_head_dim": HEAD,
        "linear_num_key_heads": HEADS,
        "linear_num_value_heads": HEADS,
        "mtp_num_hidden_layers": 1,
        "eos_token_id": end,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": THETA,
            "partial_rotary_factor": 0.5,
            "mrope_interleaved": True,
            "mrope_section": [6, 5, 5],
        },
    }


def drafter_config(mask: int) -> dict[str, Any]:
    return SHAPE | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "num_hidden_layers": DRAFT_LAYERS,
        "layer_types": ["full_attention"] * DRAFT_LAYERS,
        "num_target_layers": LAYERS,
        "block_size": BLOCK,
        "rope_theta": THETA,
        "dflash_config": {"mask_token_id": mask, "target_layer_ids": TARGET_LAYERS},
    }


@dataclass
class Network:
    """A tensor is made when it is first used. Qwen3.5 stores a gain's distance from 1, and Qwen3 the gain."""

    device: str
    gain_offset: float
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def tensor(self, name: str, shape: tuple[int, ...], deviation: float, mean: float = 0.0) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = (torch.randn(shape) * deviation + mean).to(self.device).requires_grad_()
        return self.tensors[name]

    def linear(self, name: str, x: Tensor, outputs: int) -> Tensor:
        is_residual = name.endswith(("o_proj", "out_proj", "down_proj"))
        deviation = x.shape[-1] ** -0.5 * (0.2 if is_residual else 0.7)
        return F.linear(x, self.tensor(f"{name}.weight", (outputs, x.shape[-1]), deviation))

    def norm(self, name: str, x: Tensor, offset: float | None = None) -> Tensor:
        offset = self.gain_offset if offset is None else offset
        gain = self.tensor(f"{name}.weight", x.shape[-1:], 0.0, 1.0 - offset) + offset
        return F.rms_norm(x.float(), x.shape[-1:], gain, EPS)

    def heads(self, name: str, x: Tensor, count: int, size: int = HEAD) -> Tensor:
        return self.linear(name, x, count * size).unflatten(-1, (count, size)).transpose(1, 2)

    def feed_forward(self, layer: str, x: Tensor) -> Tensor:
        h = self.norm(f"{layer}.post_attention_layernorm", x)
        gate, up = (self.linear(f"{layer}.mlp.{part}_proj", h, FFN) for part in ("gate", "up"))
        return x + self.linear(f"{layer}.mlp.down_proj", F.silu(gate) * up, HIDDEN)

    def memory(self, attn: str, h: Tensor, positions: Tensor, turned: int) -> tuple[Tensor, Tensor]:
        keys = self.norm(f"{attn}.k_norm", self.heads(f"{attn}.k_proj", h, KEY_HEADS))
        return rope(keys, positions, turned), self.heads(f"{attn}.v_proj", h, KEY_HEADS)


def rope(x: Tensor, positions: Tensor, turned: int) -> Tensor:
    angles = positions[..., None] * THETA ** -(torch.arange(0, turned, 2, device=x.device) / turned)
    a, b, rest = x.split([turned // 2, turned // 2, HEAD - turned], -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos(), rest], -1)


def attend(q: Tensor, k: Tensor, v: Tensor, seen: Tensor | None = None) -> Tensor:
    k, v = (part.repeat_interleave(HEADS // KEY_HEADS, 1).to(v.dtype) for part in (k, v))
    return F.scaled_dot_product_attention(q.to(v.dtype), k, v, seen, is_causal=seen is None)


def gated_attention(net: Network, attn: str, h: Tensor) -> Tensor:
    positions = torch.arange(h.shape[1], device=h.device)
    q, gate = net.heads(f"{attn}.q_proj", h, HEADS, 2 * HEAD).chunk(2, -1)
    q = rope(net.norm(f"{attn}.q_norm", q), positions, HEAD // 2)
    attended = attend(q, *net.memory(attn, h, positions, HEAD // 2)) * gate.sigmoid()
    return net.linear(f"{attn}.o_proj", attended.transpose(1, 2).flatten(2), HIDDEN)


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Within a chunk, the rows' corrections to the state solve one triangular system."""
    q, k, v, beta = (part.float().unflatten(2, (-1, CHUNK)) for part in (q, k, v, beta[..., None]))
    decay = log_decay.unflatten(2, (-1, CHUNK)).cumsum(-1)[..., None]
    between = (decay - decay.mT).clamp(max=0).exp().tril()
    system = (beta * k @ k.mT * between).tril(-1)
    sides = torch.cat([beta * v, beta * k * decay.exp()], -1)
    fresh, recalled = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True).chunk(
        2, -1
    )
    last = decay[..., -1:, :]
    parts = (fresh, recalled, q * decay.exp(), q @ k.mT * between, (k * (last - decay).exp()).mT, last.exp())
    state, results = q.new_zeros(*q.shape[:2], HEAD, HEAD), []
    for new, recall, read, within, write, fade in zip(*(part.unbind(2) for part in parts), strict=True):
        corrections = new - recall @ state
        results.append(read @ state + within @ corrections)
        state = state * fade + write @ corrections
    return torch.cat(results, 2)


def delta_net(net: Network, mixer: str, h: Tensor) -> Tensor:
    width = 3 * HEADS * HEAD
    taps = net.tensor(f"{mixer}.conv1d.weight", (width, 1, TAPS), 0.4)
    mixed = F.conv1d(
        F.pad(net.linear(f"{mixer}.in_proj_qkv", h, width).mT, (TAPS - 1, 0)), taps, groups=width
    )
    q, k, v = F.silu(mixed).float().unflatten(1, (-1, HEAD)).mT.chunk(3, 1)
    q, k = (part * (part.square().sum(-1, True) + EPS).rsqrt() for part in (q, k))
    alpha, beta = (net.linear(f"{mixer}.in_proj_{part}", h, HEADS).float() for part in "ab")
    rate, bias = (
        net.tensor(f"{mixer}.A_log", (HEADS,), 1.0, -1.0),
        net.tensor(f"{mixer}.dt_bias", (HEADS,), 0.5, -2.0),
    )
    with torch.autocast(h.device.type, enabled=False):
        read = delta_rule(
            q * HEAD**-0.5, k, v, (-rate.exp() * F.softplus(alpha + bias)).mT, beta.sigmoid().mT
        )
    gated = net.norm(f"{mixer}.norm", read, 0.0) * F.silu(net.heads(f"{mixer}.in_proj_z", h, HEADS))
    return net.linear(f"{mixer}.out_proj", gated.transpose(1, 2).flatten(2), HIDDEN)


def layer(net: Network, name: str, kind: str, x: Tensor) -> Tensor:
    h = net.norm(f"{name}.input_layernorm", x)
    if kind == "full_attention":
        return net.feed_forward(name, x + gated_attention(net, f"{name}.self_attn", h))
    return net.feed_forward(name, x + delta_net(net, f"{name}.linear_attn", h))


def embed(target: Network, tokens: Tensor) -> Tensor:
    return F.embedding(tokens, target.tensor("model.embed_tokens.weight", (VOCABULARY, HIDDEN), 0.5))


def logits(target: Network, states: Tensor) -> Tensor:
    return target.linear("lm_head", states, VOCABULARY).float()


def trunk(target: Network, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The states after the last norm, and the features that the drafter reads."""
    streams = [embed(target, tokens)]
    for number, kind in enumerate(KINDS):
        streams.append(layer(target, f"model.layers.{number}", kind, streams[-1]))
    return target.norm("model.norm", streams[-1]), torch.cat([streams[i + 1] for i in TARGET_LAYERS], -1)


def mtp(target: Network, tokens: Tensor, states: Tensor) -> Tensor:
    """Each token comes with the state before it. The result predicts the token after it."""
    pair = [
        target.norm("mtp.pre_fc_norm_embedding", embed(target, tokens)),
        target.norm("mtp.pre_fc_norm_hidden", states),
    ]
    joined = target.linear("mtp.fc", torch.cat(pair, -1), HIDDEN).float()
    return target.norm("mtp.norm", layer(target, "mtp.layers.0", "full_attention", joined))


def dflash(drafter: Network, x: Tensor, features: Tensor, anchors: Tensor) -> Tensor:
    """`x` holds a block for each anchor. A block sees itself, and the features before its anchor."""
    past = torch.arange(features.shape[1], device=x.device)
    positions = (anchors[:, None] + torch.arange(BLOCK, device=x.device)).flatten()
    owner = torch.arange(len(anchors), device=x.device).repeat_interleave(BLOCK)
    seen = torch.cat([past < anchors[owner, None], owner == owner[:, None]], 1)
    context = drafter.norm("hidden_norm", drafter.linear("fc", features, HIDDEN))
    for name in (f"layers.{number}" for number in range(DRAFT_LAYERS)):
        h, attn = drafter.norm(f"{name}.input_layernorm", x), f"{name}.self_attn"
        q = rope(drafter.norm(f"{attn}.q_norm", drafter.heads(f"{attn}.q_proj", h, HEADS)), positions, HEAD)
        k, v = drafter.memory(attn, torch.cat([context, h], 1), torch.cat([past, positions]), HEAD)
        attended = attend(q, k, v, seen).transpose(1, 2).flatten(2)
        x = drafter.feed_forward(name, x + drafter.linear(f"{attn}.o_proj", attended, HIDDEN))
    return drafter.norm("norm", x)
