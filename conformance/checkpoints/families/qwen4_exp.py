"""Qwen3.8-Flash-Next, with its n-gram table in shards, and an indexer whose budget the prompt passes."""

import torch
import transformers
from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextNGramEmbedding

from .checkpoint import HIDDEN, Checkpoint, Config, Generators
from .parts import attention, decoder_config, head_norms, tower
from .qwen3 import MIXTURE, SHARED, feed_forward
from .qwen35 import KINDS, delta_net
from .vocabularies import qwen_tokenizer

PREFIX = "model.language_model"
STREAMS = 4
WIDE = STREAMS * HIDDEN
RANK = 96
# With the published four, two blocks often score exactly 0, and each engine breaks the tie in its own way.
INDEX_HEADS = 8
SHARDS = 12


def connection(c: Checkpoint, module: str, injects: bool = True) -> None:
    c.norm(f"{module}.hc_norm", WIDE, 0.0)
    c.linear(f"{module}.input_mix_weight_down", RANK, WIDE, STREAMS)
    c.linear(f"{module}.input_mix_weight_up", WIDE, RANK, 2.0)
    if injects:
        c.linear(f"{module}.block_inject_weight", STREAMS, WIDE, STREAMS)


def ngrams(c: Checkpoint, text: Config, layer: int) -> None:
    ple = f"{PREFIX}.layers.{layer}.ple"
    table = Qwen4ExpTextNGramEmbedding(transformers.Qwen4ExpTextConfig(**text), HIDDEN, layer)
    buffers: dict[str, torch.Tensor] = dict(table.named_buffers())
    for name, values in buffers.items():
        c.stored[f"{ple}.ple_embedding.{name}"] = c.exact[f"{ple}.ple_embedding.{name}"] = values
    for nth, shard in enumerate(table.ngram_embedding.weight.chunk(SHARDS)):
        c.put(f"{ple}.ple_embedding.ngram_embedding.shard_{nth}.weight", tuple(shard.shape), 1.0)
    c.linear(f"{ple}.key_proj", WIDE, HIDDEN)
    c.linear(f"{ple}.value_proj", HIDDEN, HIDDEN)
    for part in ("key", "query", "conv"):
        c.norm(f"{ple}.norm_{part}", WIDE, 0.0)
    c.put(f"{ple}.conv1d.weight", (WIDE, 1, 4), 0.5)


def block(c: Checkpoint, layer: str, kind: str) -> None:
    connection(c, f"{layer}.attn_hyper_connection")
    connection(c, f"{layer}.mlp_hyper_connection")
    feed_forward(c, layer, moe=True, shared=True, packed=True)
    if kind == "linear_attention":
        delta_net(c, f"{layer}.linear_attn", 2, 6, 128)
        return
    attention(c.linear, layer, 256, gated=True)
    head_norms(c, layer, 256, 0.0)
    c.linear(f"{layer}.self_attn.indexer.index_qk_proj", (INDEX_HEADS + 1) * 128, HIDDEN)
    for side in "qk":
        c.norm(f"{layer}.self_attn.indexer.{side}_layernorm", 128, 0.0)


def flash_next(c: Checkpoint) -> None:
    rope = {"rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25}
    text = decoder_config(c, 4, 256) | qwen_tokenizer(c, "Qwen3.5-4B.jinja", pin=True) | MIXTURE | SHARED
    text |= {
        "model_type": "qwen4_exp_text",
        "dtype": "bfloat16",
        "layer_types": KINDS,
        "full_attention_interval": 4,
        "output_gate_type": "sigmoid",
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "hc_count": STREAMS,
        "hc_lowrank": RANK,
        "indexer_n_heads": INDEX_HEADS,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
        "ple_layer_ids": [2],
        "ple_embed_dim": HIDDEN,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 4,
        "ngram_vocab_size_base": 500,
        "make_ngram_vocab_size_divisible_by": 128,
        "split_ngram_parts": SHARDS,
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {**rope, "mrope_interleaved": True, "mrope_section": [11, 11, 10]},
    }
    c.config = {
        "architectures": ["Qwen4ExpForConditionalGeneration"],
        "model_type": "qwen4_exp",
        "tie_word_embeddings": False,
        "image_token_id": c.vocab - 1,
        "text_config": text,
        "vision_config": {"depth": 1, "hidden_size": 128, "num_heads": 2, "out_hidden_size": HIDDEN},
    }
    c.put(f"{PREFIX}.embed_tokens.weight", (c.vocab, HIDDEN), 1.0)
    c.linear("lm_head", c.vocab, HIDDEN, 4.0)
    connection(c, f"{PREFIX}.hyper_connection_mixer", injects=False)
    tower(c, "model.visual", "patch_embed.proj.bias", (128,))
    ngrams(c, text, 1)
    for i, kind in enumerate(KINDS):
        block(c, f"{PREFIX}.layers.{i}", kind)

    block(c, "mtp.layers.0", "full_attention")
    connection(c, "mtp.hyper_connection_mixer", injects=False)
    for part, width in (("embedding", HIDDEN), ("hidden", WIDE)):
        c.linear(f"mtp.fc_{part}", HIDDEN, HIDDEN)
        c.norm(f"mtp.pre_fc_norm_{part}", width, 0.0)
    c.prompt_tokens = 80
    c.ignored += ("mtp.",)
    c.shards = 2


CHECKPOINTS: Generators = {"flash-next": flash_next}
