"""Granite 3.3."""

from .checkpoint import Checkpoint, Generators
from .parts import decoder_config, llama_layers, trunk
from .vocabularies import byte_bpe


def granite(c: Checkpoint) -> None:
    special = ["<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|tool_call|>"]
    ids = byte_bpe(
        c, "ibm-granite-granite-3.3-2B-Instruct.jinja", special, [], special[:1], bos_token=special[0]
    )
    c.config = decoder_config(c, 2, 64) | ids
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
    llama_layers(c, 2, 64)


CHECKPOINTS: Generators = {"granite": granite}
