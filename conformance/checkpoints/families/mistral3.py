"""Ministral 3, and Mistral Small 3, whose text model is a plain Mistral."""

from functools import partial

from .checkpoint import HIDDEN, Checkpoint, Generators
from .parts import UNUSED_TOWER, decoder_config, llama_layers, tower, trunk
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


CHECKPOINTS: Generators = {
    "ministral3": partial(mistral3, ministral=True),
    "mistral-small": partial(mistral3, ministral=False),
}
