"""Ministral 3, and Mistral Small 3, whose text model is a plain Mistral."""

from functools import partial

from .checkpoint import HIDDEN, Checkpoint, Generators
from .parts import TOWER_FFN, UNUSED_TOWER, decoder_config, llama_layers, tower, trunk
from .vocabularies import byte_bpe

PREFIX = "language_model.model"
# The prompt passes the original context several times.
YARN = {
    "rope_type": "yarn",
    "type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral3(c: Checkpoint, ministral: bool) -> None:
    special = ["<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]
    special += ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    ids = byte_bpe(
        c, "mistralai-Ministral-3-14B-Reasoning-2512.jinja", special, [], ["</s>"], bos_token="<s>"
    )
    text = decoder_config(c, 2, 128) | ids | {"intermediate_size": 512, "sliding_window": None}
    if ministral:
        text |= {"model_type": "ministral3", "rope_parameters": YARN, "max_position_embeddings": 256}
        text |= {"tie_word_embeddings": True}
    else:
        text |= {"model_type": "mistral", "rope_theta": 1e9}
        c.linear("language_model.lm_head", c.vocab, HIDDEN, 2.0)
    del text["attention_bias"]
    c.config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "torch_dtype": "bfloat16",
        "image_token_index": 10,
        "spatial_merge_size": 2,
        "tie_word_embeddings": ministral,
        "text_config": text,
        "vision_config": {"model_type": "pixtral", **UNUSED_TOWER},
    }
    trunk(c, PREFIX, tied=True)
    tower(c, "vision_tower", "ln_pre.weight", (32,))
    tower(c, "multi_modal_projector", "norm.weight", (32,))
    llama_layers(c, 2, 128, PREFIX)


def mistral3_vision(c: Checkpoint) -> None:
    """Ministral 3 with a whole Pixtral, whose heads and patches have the published sizes."""
    mistral3(c, ministral=True)
    c.ignored = ()
    width, patch, size = 128, 14, 280
    c.put("vision_tower.patch_conv.weight", (width, 3, patch, patch), 0.04)
    c.norm("vision_tower.ln_pre", width)
    # With fewer layers, llama.cpp's converter has no name for `linear_2`.
    for layer in (f"vision_tower.transformer.layers.{i}" for i in range(3)):
        for name in ("attention", "ffn"):
            c.norm(f"{layer}.{name}_norm", width)
        for part in "qkvo":
            c.linear(f"{layer}.attention.{part}_proj", width, width)
        for part in ("gate", "up"):
            c.linear(f"{layer}.feed_forward.{part}_proj", TOWER_FFN, width)
        c.linear(f"{layer}.feed_forward.down_proj", width, TOWER_FFN)
    c.norm("multi_modal_projector.norm", width)
    c.linear("multi_modal_projector.patch_merger.merging_layer", width, 4 * width)
    c.linear("multi_modal_projector.linear_1", HIDDEN, width)
    c.linear("multi_modal_projector.linear_2", HIDDEN, HIDDEN)

    c.config["image_token_index"] = c.tokenizer.token_to_id("[IMG]")
    sizes = {"hidden_size": width, "intermediate_size": TOWER_FFN, "patch_size": patch, "image_size": size}
    c.config["vision_config"] |= sizes | {"num_hidden_layers": 3, "hidden_act": "silu", "rope_theta": 1e4}
    processor = {
        "image_processor_type": "PixtralImageProcessor",
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
        "patch_size": patch,
        "size": {"longest_edge": size},
        "resample": 3,
    }
    own = {"processor_class": "PixtralProcessor", "patch_size": patch, "spatial_merge_size": 2}
    c.write_json("processor_config.json", own | {"image_processor": processor})


CHECKPOINTS: Generators = {
    "mistral3-vision": mistral3_vision,
    "ministral3": partial(mistral3, ministral=True),
    "mistral-small": partial(mistral3, ministral=False),
}
