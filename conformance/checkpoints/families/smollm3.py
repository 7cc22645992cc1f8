"""SmolLM3, whose last layer has no rope."""

from .checkpoint import Checkpoint, Generators
from .parts import decoder_config, llama_layers, trunk
from .vocabularies import qwen_tokenizer


def smollm3(c: Checkpoint) -> None:
    ids = qwen_tokenizer(c, "HuggingFaceTB-SmolLM3-3B.jinja")
    c.config = decoder_config(c, 4, 64) | ids
    c.config |= {
        "architectures": ["SmolLM3ForCausalLM"],
        "model_type": "smollm3",
        "intermediate_size": 512,
        "layer_types": ["full_attention"] * 4,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "bos_token_id": None,
        "pad_token_id": 0,
        "rope_theta": 5e6,
        "sliding_window": None,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    }
    del c.config["head_dim"]
    trunk(c, tied=True)
    llama_layers(c, 4, 64)


CHECKPOINTS: Generators = {"smollm3": smollm3}
