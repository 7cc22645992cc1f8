"""Nomic BERT, with mean pooling."""

from .bert import COMMON, LAYERS, norms, tables
from .checkpoint import HIDDEN, Checkpoint, Config, Generators
from .vocabularies import mean_pooling, wordpiece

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


def nomic_bert(c: Checkpoint) -> None:
    wordpiece(c)
    mean_pooling(c)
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


CHECKPOINTS: Generators = {"nomic-bert": nomic_bert}
