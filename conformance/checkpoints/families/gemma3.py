"""Gemma 3 as its larger models are published: beside a tower, with a config that leaves out the defaults."""

from .checkpoint import HIDDEN, Checkpoint, Generators
from .parts import TOWER_FFN, UNUSED_TOWER, attention, head_norms, mlp, sandwich_norms, tower, trunk
from .vocabularies import sentencepiece

PREFIX = "language_model.model"
LAYERS = 6
IMAGE_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
# As Gemma 3's own does, it trims each text, and writes one token for an image.
IMAGE_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}<end_of_turn>\n"
    "{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def gemma3(c: Checkpoint, **named: str) -> None:
    markers = ["<pad>", "<eos>", "<bos>", "<unk>", "<start_of_turn>", "<end_of_turn>", *named.values()]
    stop = ["<eos>", "<end_of_turn>"]
    sentencepiece(
        c, "google-gemma-2-2b-it.jinja", markers, stop, True, bos_token="<bos>", pad_token="<pad>", **named
    )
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


def gemma3_vision(c: Checkpoint) -> None:
    """With a whole SigLIP, whose heads and patches have the published sizes."""
    gemma3(c, **IMAGE_TOKENS)
    c.ignored = ()
    (c.out / "chat_template.jinja").write_text(IMAGE_TEMPLATE, encoding="utf-8")
    width, patch, size, tokens, prefix = 144, 14, 224, 16, "vision_tower.vision_model"
    c.put(f"{prefix}.embeddings.patch_embedding.weight", (width, 3, patch, patch), 0.08)
    c.put(f"{prefix}.embeddings.patch_embedding.bias", (width,), 0.2)
    c.put(f"{prefix}.embeddings.position_embedding.weight", ((size // patch) ** 2, width), 0.5)
    for layer in (f"{prefix}.encoder.layers.{i}" for i in range(2)):
        for nth in (1, 2):
            c.norm(f"{layer}.layer_norm{nth}", width, bias=True)
        for part in ("q", "k", "v", "out"):
            c.linear(f"{layer}.self_attn.{part}_proj", width, width, bias=True)
        c.linear(f"{layer}.mlp.fc1", TOWER_FFN, width, bias=True)
        c.linear(f"{layer}.mlp.fc2", width, TOWER_FFN, bias=True)
    c.norm(f"{prefix}.post_layernorm", width, bias=True)
    c.norm("multi_modal_projector.mm_soft_emb_norm", width, 0.0)
    c.put("multi_modal_projector.mm_input_projection_weight", (width, HIDDEN), width**-0.5)

    c.config |= {f"{key}_index": c.tokenizer.token_to_id(name) for key, name in IMAGE_TOKENS.items()}
    c.config["mm_tokens_per_image"] = tokens
    # Shorter than an image, so that the window cuts into it.
    c.config["text_config"] |= {"sliding_window": 12}
    sizes = {"hidden_size": width, "intermediate_size": TOWER_FFN, "patch_size": patch, "image_size": size}
    c.config["vision_config"] |= sizes | {"num_hidden_layers": 2}
    shared = {"processor_class": "Gemma3Processor", "image_seq_length": tokens}
    colours = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    resizing = {"size": {"height": size, "width": size}, "resample": 2, "do_pan_and_scan": None}
    c.write_json("processor_config.json", shared)
    c.write_json(
        "preprocessor_config.json",
        {"image_processor_type": "Gemma3ImageProcessor", **shared, **colours, **resizing},
    )


CHECKPOINTS: Generators = {"gemma3": gemma3, "gemma3-vision": gemma3_vision}
