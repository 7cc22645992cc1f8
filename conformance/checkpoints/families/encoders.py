"""BERT and Nomic BERT, with mean pooling."""

import torch

from .checkpoint import HIDDEN, Checkpoint, Config
from .vocabularies import wordpiece

LAYERS = 3
COMMON: Config = {
    "hidden_size": HIDDEN,
    "intermediate_size": 512,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "layer_norm_eps": 1e-12,
    "type_vocab_size": 2,
    "pad_token_id": 0,
    "torch_dtype": "float32",
}
# llama.cpp's converter reads these spellings, and transformers reads BERT's.
NOMIC_SPELLINGS: Config = {
    "n_embd": HIDDEN,
    "n_inner": 512,
    "n_layer": LAYERS,
    "n_head": 4,
    "n_positions": 8192,
    "max_trained_positions": 2048,
    "layer_norm_epsilon": 1e-12,
    "activation_function": "swiglu",
    "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_scale_base": None,
    **dict.fromkeys(["causal", "prenorm", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"], False),
    "rotary_emb_interleaved": False,
}


def tables(c: Checkpoint, **rows: int) -> None:
    for name, count in rows.items():
        c.put(f"embeddings.{name}_embeddings.weight", (count, HIDDEN), 0.5, f32=True)


def norms(c: Checkpoint, *names: str) -> None:
    for name in names:
        c.norm(name, HIDDEN, bias=True, f32=True)


def bert(c: Checkpoint) -> None:
    wordpiece(c)
    c.config = COMMON | {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "hidden_act": "gelu",
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "position_embedding_type": "absolute",
    }
    tables(c, word=30522, position=512, token_type=2)
    c.stored["embeddings.position_ids"] = torch.arange(512)[None]
    norms(c, "embeddings.LayerNorm")
    c.linear("pooler.dense", HIDDEN, HIDDEN, bias=True, f32=True)
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            c.linear(f"{layer}.attention.{name}", HIDDEN, HIDDEN, bias=True, f32=True)
        c.linear(f"{layer}.intermediate.dense", 512, HIDDEN, bias=True, f32=True)
        c.linear(f"{layer}.output.dense", HIDDEN, 512, bias=True, f32=True)
        norms(c, f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm")


def nomic_bert(c: Checkpoint) -> None:
    wordpiece(c)
    c.config = COMMON | NOMIC_SPELLINGS
    c.config |= {
        "architectures": ["NomicBertModel"],
        "model_type": "nomic_bert",
        "hidden_act": "silu",
        "vocab_size": 30528,
        "max_position_embeddings": 2048,
        "rope_parameters": {"rope_theta": 1000.0, "rope_type": "default"},
    }
    c.ignored = ("pooler.",)
    tables(c, word=30528, token_type=2)
    norms(c, "emb_ln")
    for layer in (f"encoder.layers.{i}" for i in range(LAYERS)):
        c.linear(f"{layer}.attn.Wqkv", 3 * HIDDEN, HIDDEN, f32=True)
        c.linear(f"{layer}.attn.out_proj", HIDDEN, HIDDEN, f32=True)
        c.linear(f"{layer}.mlp.fc11", 512, HIDDEN, f32=True)
        c.linear(f"{layer}.mlp.fc12", 512, HIDDEN, f32=True)
        c.linear(f"{layer}.mlp.fc2", HIDDEN, 512, f32=True)
        norms(c, f"{layer}.norm1", f"{layer}.norm2")
