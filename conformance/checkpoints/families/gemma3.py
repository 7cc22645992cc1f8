"""Gemma 3 as its larger models are published: beside a tower, with a config that leaves out the defaults."""

from .checkpoint import HIDDEN, Checkpoint, Generators
from .parts import UNUSED_TOWER, attention, head_norms, mlp, sandwich_norms, tower, trunk
from .vocabularies import sentencepiece

PREFIX = "language_model.model"
LAYERS = 6


def gemma3(c: Checkpoint) -> None:
    markers = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>"]
    stop = ["<eos>", "<end_of_turn>"]
    sentencepiece(c, "google-gemma-2-2b-it.jinja", markers, stop, True, bos_token="<bos>", pad_token="<pad>")
    c.config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        "eos_token_id": [c.tokenizer.token_to_id(token) for token in stop],
        "mm_tokens_per_image": 4,
        "text_config": {
            "model_type": "gemma3_text",
            "vocab_size": c.vocab,
            "hidden_size": HIDDEN,
            "intermediate_size": 512,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 128,
            "query_pre_attn_scalar": 128,
            "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
            "sliding_window": 16,
        },
        "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False, **UNUSED_TOWER},
    }
    trunk(c, PREFIX, gain=0.0, tied=True)
    tower(c, "vision_tower", "vision_model.post_layernorm.weight", (32,))
    tower(c, "multi_modal_projector", "mm_soft_emb_norm.weight", (32,))
    for layer in (f"{PREFIX}.layers.{i}" for i in range(LAYERS)):
        sandwich_norms(c, layer, 0.0)
        attention(c.linear, layer, 128)
        head_norms(c, layer, 128, 0.0)
        mlp(c, f"{layer}.mlp", 512)


CHECKPOINTS: Generators = {"gemma3": gemma3}
