"""DeepSeek-V4, in FP8 and FP4."""

from functools import partial

import torch

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Config, Generators
from .parts import decoder_config
from .vocabularies import byte_bpe

RATIOS = [0, 4, 128, 4]
HEAD, HEADS, INDEX_HEADS = 512, 4, 16
SETTINGS: Config = {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 1048576,
    "num_key_value_heads": 1,
    "q_lora_rank": 256,
    "qk_rope_head_dim": 64,
    "o_groups": 2,
    "o_lora_rank": 128,
    "sliding_window": 16,
    "compress_ratios": [*RATIOS, 0],
    "compress_rope_theta": 160000,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "index_head_dim": 128,
    "index_n_heads": INDEX_HEADS,
    "index_topk": 8,
    "hc_mult": 4,
    "hc_eps": 1e-6,
    "hc_sinkhorn_iters": 20,
    "moe_intermediate_size": 256,
    "n_routed_experts": EXPERTS,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "num_hash_layers": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "swiglu_limit": 1.5,
    "num_nextn_predict_layers": 1,
    "expert_dtype": "fp4",
    "quantization_config": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
}


def fp8(c: Checkpoint, name: str, rows: int, columns: int) -> None:
    c.fp8(name, rows, columns, byte_scales=True)


def connection(c: Checkpoint, name: str, shares: int, scales: int) -> None:
    c.put(f"{name}_fn", (shares, 4 * HIDDEN), (4 * HIDDEN) ** -0.5, f32=True)
    c.put(f"{name}_base", (shares,), 0.5, f32=True)
    c.put(f"{name}_scale", (scales,), 0.2, 0.7, f32=True)


def compressor(c: Checkpoint, name: str, ratio: int, dim: int) -> None:
    width = dim * (2 if ratio == 4 else 1)
    c.linear(f"{name}.wkv", width, HIDDEN)
    c.linear(f"{name}.wgate", width, HIDDEN)
    c.put(f"{name}.ape", (ratio, width), 1.0, f32=True)
    c.norm(f"{name}.norm", dim)


def attention(c: Checkpoint, attn: str, ratio: int) -> None:
    fp8(c, f"{attn}.wq_a", 256, HIDDEN)
    fp8(c, f"{attn}.wq_b", HEADS * HEAD, 256)
    fp8(c, f"{attn}.wkv", HEAD, HIDDEN)
    fp8(c, f"{attn}.wo_a", 2 * 128, HEADS * HEAD // 2)
    fp8(c, f"{attn}.wo_b", HIDDEN, 2 * 128)
    c.norm(f"{attn}.q_norm", 256)
    c.norm(f"{attn}.kv_norm", HEAD)
    c.put(f"{attn}.attn_sink", (HEADS,), 1.0, 1.0, f32=True)
    if ratio:
        compressor(c, f"{attn}.compressor", ratio, HEAD)
    if ratio == 4:
        compressor(c, f"{attn}.indexer.compressor", ratio, 128)
        fp8(c, f"{attn}.indexer.wq_b", INDEX_HEADS * 128, 256)
        c.linear(f"{attn}.indexer.weights_proj", INDEX_HEADS, HIDDEN)


def mixture(c: Checkpoint, ffn: str, hashed: bool) -> None:
    c.linear(f"{ffn}.gate", EXPERTS, HIDDEN, 2.0)
    if hashed:
        name = f"{ffn}.gate.tid2eid"
        table = c.rng(name).random((c.vocab, EXPERTS)).argsort(1)[:, :3].copy()
        c.stored[name] = c.exact[name] = torch.from_numpy(table)
    else:
        c.put(f"{ffn}.gate.bias", (EXPERTS,), 0.3, f32=True)
    for matrix in ("w1", "w2", "w3"):
        fp8(c, f"{ffn}.shared_experts.{matrix}", 256, 256)
        for expert in range(EXPERTS):
            c.fp4(f"{ffn}.experts.{expert}.{matrix}", 256, 256)


def deepseek4(c: Checkpoint, exact: bool = False) -> None:
    """Conversion rounds FP8 to Q8_0, so the reference does too. `exact` stores f32, which nothing rounds."""
    begin, end = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
    plain = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
    # The published checkpoint has no chat template.
    ids = byte_bpe(c, None, [begin, end], plain, [end], bos_token=begin, pad_token=end)
    c.config = decoder_config(c, len(RATIOS), HEAD) | SETTINGS | ids
    c.put("embed.weight", (c.vocab, HIDDEN), 1.0)
    c.linear("head", c.vocab, HIDDEN, 2.0)
    for top in ("", "mtp.0."):
        c.norm(f"{top}norm", HIDDEN)
        connection(c, f"{top}hc_head", 4, 1)
    for part in "eh":
        fp8(c, f"mtp.0.{part}_proj", HIDDEN, HIDDEN)
        c.norm(f"mtp.0.{part}norm", HIDDEN)
    for layer, ratio in [*((f"layers.{i}", ratio) for i, ratio in enumerate(RATIOS)), ("mtp.0", 0)]:
        for part in ("attn", "ffn"):
            c.norm(f"{layer}.{part}_norm", HIDDEN)
            connection(c, f"{layer}.hc_{part}", 24, 3)
        attention(c, f"{layer}.attn", ratio)
        mixture(c, f"{layer}.ffn", hashed=layer == "layers.0")
    if exact:
        packed = {name: tensor for name, tensor in c.stored.items() if ".experts." in name}
        c.stored = c.exact | packed
    for name, tensor in c.stored.items():
        if tensor.dtype == torch.float8_e4m3fn:
            c.round_reference_to_q8_0(name)
    # The prompt has two whole blocks of 128, and tokens that see them.
    c.prompt_tokens = 272
    c.ignored = ("mtp.",)
    c.shards = 2


CHECKPOINTS: Generators = {
    "deepseek4": deepseek4,
    "deepseek4-exact": partial(deepseek4, exact=True),
}
