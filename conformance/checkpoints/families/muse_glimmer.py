"""Muse Glimmer."""

from .checkpoint import HIDDEN, Checkpoint, Generators
from .parts import UNUSED_TOWER, attention, decoder_config, mlp, sandwich_norms, trunk
from .vocabularies import byte_bpe

PREFIX = "model.language_model"


def muse_glimmer(c: Checkpoint) -> None:
    special = [f"<|{name}|>" for name in ("begin_of_text", "end_of_text", "start", "message", "eom", "eot")]
    ids = byte_bpe(c, "muse-glimmer.jinja", special, [], ["<|end_of_text|>", "<|eot|>"], bos_token=special[0])
    text = decoder_config(c, 4, 128) | ids
    text |= {
        "model_type": "muse_glimmer_text",
        "dtype": "bfloat16",
        "intermediate_size": 512,
        "hidden_activation": text.pop("hidden_act"),
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "layer_rope_theta": [5e5, 5e5, 5e5, 0],
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e5},
        "sliding_window": 16,
        "qk_scale_factor": 1.7,
        "output_multiplier": 0.8,
        "final_logit_softcapping": 10.0,
        "post_norm_eps": 1e-8,
    }
    c.config = {
        "architectures": ["MuseGlimmerForConditionalGeneration"],
        "model_type": "muse_glimmer",
        "dtype": "bfloat16",
        "out_hidden_size": 128,
        "projector_hidden_size": 32,
        "text_config": text,
        "vision_config": {"model_type": "muse_glimmer_vision", **UNUSED_TOWER},
    }
    trunk(c, PREFIX)
    # mlx-lm passes over a tower's tensors only where their names do not start with `model.`.
    c.ignored += ("vision_",)
    for layer in (f"{PREFIX}.layers.{i}" for i in range(4)):
        sandwich_norms(c, layer, 0.0)
        attention(c.linear, layer, 128)
        c.linear(f"{layer}.self_attn.gate_proj", 4 * 128, HIDDEN)
        mlp(c, f"{layer}.mlp", 512)


CHECKPOINTS: Generators = {"muse-glimmer": muse_glimmer}
