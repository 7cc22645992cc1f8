"""Gemma 4: dense, with experts, the E series, and the 12B model."""

from functools import partial

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Generators
from .parts import PATCH, TOWER_FFN, decoder_config, experts, mlp, sandwich_norms, tower, trunk
from .vocabularies import SMALL_VOCAB, gemma_tokenizer

PREFIX = "model.language_model"
KINDS = ["sliding_attention", "sliding_attention", "full_attention"] * 2
# As in 26B-A4B, 256 does not divide it, so K-quants fall back on the down projections.
EXPERT_WIDTH = 192
CELL = {"patch_size": PATCH, "pooling_kernel_size": 3}


def self_attention(c: Checkpoint, layer: str, head: int, keys_as_values: bool) -> None:
    c.linear(f"{layer}.self_attn.q_proj", 4 * head, HIDDEN)
    c.linear(f"{layer}.self_attn.o_proj", HIDDEN, 4 * head)
    c.linear(f"{layer}.self_attn.k_proj", (1 if keys_as_values else 2) * head, HIDDEN)
    if not keys_as_values:
        c.linear(f"{layer}.self_attn.v_proj", 2 * head, HIDDEN)
    c.norm(f"{layer}.self_attn.q_norm", head)
    # The scores have no scale of their own.
    c.norm(f"{layer}.self_attn.k_norm", head, 1.5 * head**-0.5)


def expert_branch(c: Checkpoint, layer: str) -> None:
    c.linear(f"{layer}.router.proj", EXPERTS, HIDDEN)
    c.put(f"{layer}.router.scale", (HIDDEN,), 5.0, 24.0)
    c.put(f"{layer}.router.per_expert_scale", (EXPERTS,), 0.25, 1.0)
    experts(c, f"{layer}.experts", EXPERT_WIDTH, packed=True)
    for name in (
        "post_feedforward_layernorm_1",
        "post_feedforward_layernorm_2",
        "pre_feedforward_layernorm_2",
    ):
        c.norm(f"{layer}.{name}", HIDDEN)


def per_layer_embeddings(c: Checkpoint, width: int) -> None:
    c.put(f"{PREFIX}.embed_tokens_per_layer.weight", (SMALL_VOCAB, len(KINDS) * width), width**-0.5)
    c.linear(f"{PREFIX}.per_layer_model_projection", len(KINDS) * width, HIDDEN)
    c.norm(f"{PREFIX}.per_layer_projection_norm", width)
    for layer in (f"{PREFIX}.layers.{i}" for i in range(len(KINDS))):
        c.linear(f"{layer}.per_layer_input_gate", width, HIDDEN)
        c.linear(f"{layer}.per_layer_projection", HIDDEN, width)
        c.norm(f"{layer}.post_per_layer_input_norm", HIDDEN)


def gemma4(c: Checkpoint, moe: bool = False, small: bool = False) -> None:
    """`small` is the E series: per-layer embeddings, shared keys and values, and E2B's wider networks."""
    width, shared, per_layer = 320 if moe else 512, 3 if small else 0, 256 if small else 0
    c.vocab = SMALL_VOCAB
    text = decoder_config(c, len(KINDS), 256) | gemma_tokenizer(c)
    text |= {
        "model_type": "gemma4_text",
        "dtype": "bfloat16",
        "intermediate_size": width,
        "layer_types": KINDS,
        "sliding_window": 16,
        "global_head_dim": 512,
        "attention_k_eq_v": not small,
        "num_global_key_value_heads": None if small else 1,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": per_layer,
        "vocab_size_per_layer_input": SMALL_VOCAB,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": small,
        "use_bidirectional_attention": None if small else "vision",
        "enable_moe_block": moe,
        "num_experts": EXPERTS if moe else None,
        "top_k_experts": 3 if moe else None,
        "moe_intermediate_size": EXPERT_WIDTH if moe else None,
        "pad_token_id": 0,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    del text["hidden_act"]
    c.config = {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "eos_token_id": [c.tokenizer.token_to_id(token) for token in ("<eos>", "<turn|>")],
        "text_config": text,
        "vision_config": None,
        "audio_config": None,
    }
    trunk(c, PREFIX, tied=True)
    tower(c, "model.vision_tower", "std_bias", (128,))
    tower(c, "model.embed_vision", "embedding_projection.weight", (HIDDEN, 128))
    if per_layer:
        per_layer_embeddings(c, per_layer)
    for i, kind in enumerate(KINDS):
        layer, full, borrows = f"{PREFIX}.layers.{i}", kind == "full_attention", i >= len(KINDS) - shared
        sandwich_norms(c, layer, 1.0)
        c.put(f"{layer}.layer_scalar", (1,), 0.1, 0.8)
        self_attention(c, layer, 512 if full else 256, full and not small)
        mlp(c, f"{layer}.mlp", width * (2 if borrows else 1))
        if moe:
            expert_branch(c, layer)
        if borrows:
            # The checkpoint keeps this layer's own keys and values, which must not be used.
            c.ignored += (f"layers.{i}.self_attn.k_", f"layers.{i}.self_attn.v_")


def gemma4_12b(c: Checkpoint) -> None:
    """Its class is another, and in place of a tower it has a few matrices."""
    gemma4(c)
    c.config |= {"architectures": ["Gemma4UnifiedForConditionalGeneration"], "model_type": "gemma4_unified"}
    c.config["text_config"]["model_type"] = "gemma4_unified_text"
    sizes = {"patch_size": 2, "mm_embed_dim": 128, "output_proj_dims": 128, "mm_posemb_size": 4}
    c.config["vision_config"] = {"model_type": "gemma4_unified_vision", **sizes}
    del c.stored["model.vision_tower.std_bias"]
    tower(c, "model.vision_embedder", "patch_dense.bias", (128,))


def write_processor(c: Checkpoint, family: str) -> None:
    names = {
        "boi": "<|image>",
        "eoi": "<image|>",
        "image": "<|image|>",
        "audio": "<|audio|>",
        "video": "<|video|>",
    }
    c.config |= {f"{key}_token_id": c.tokenizer.token_to_id(name) for key, name in names.items()}
    processor = CELL | {
        "image_processor_type": f"{family}ImageProcessor",
        "do_normalize": False,
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
        "max_soft_tokens": 70,
        "resample": 3,
    }
    c.write_json(
        "processor_config.json", {"processor_class": f"{family}Processor", "image_processor": processor}
    )


def gemma4_12b_vision(c: Checkpoint) -> None:
    """With all of those matrices, and the one for sound that llama.cpp's converter requires."""
    gemma4_12b(c)
    c.ignored = ()
    width, places, values, prefix = 192, 80, 3 * (3 * PATCH) ** 2, "model.vision_embedder"
    c.norm(f"{prefix}.patch_ln1", values, bias=True)
    c.linear(f"{prefix}.patch_dense", width, values, bias=True)
    for name in ("patch_ln2", "pos_norm"):
        c.norm(f"{prefix}.{name}", width, bias=True)
    c.put(f"{prefix}.pos_embedding", (places, 2, width), 0.5)
    c.linear("model.embed_vision.embedding_projection", HIDDEN, width)
    c.linear("model.embed_audio.embedding_projection", HIDDEN, 32)
    c.config["vision_config"] |= CELL | {
        "mm_embed_dim": width,
        "output_proj_dims": width,
        "mm_posemb_size": places,
    }
    c.config["audio_config"] = {"model_type": "gemma4_unified_audio", "audio_embed_dim": 32}
    # It holds an image, as the published one does. transformers lets this model see past it within an image.
    c.config["text_config"]["sliding_window"] = 72
    write_processor(c, "Gemma4Unified")


def gemma4_vision(c: Checkpoint, small: bool = False) -> None:
    """With a whole image tower. The large models' heads of 72 channels fit no vector or tile."""
    gemma4(c, small=small)
    del c.stored["model.vision_tower.std_bias"]
    c.ignored = tuple(part for part in c.ignored if part.startswith("layers."))
    head, prefix = 64 if small else 72, "model.vision_tower"
    width = 2 * head
    c.linear(f"{prefix}.patch_embedder.input_proj", width, 3 * PATCH * PATCH, 2.0)
    c.put(f"{prefix}.patch_embedder.position_embedding_table", (2, 256, width), 0.5)
    for layer in (f"{prefix}.encoder.layers.{i}" for i in range(2)):
        for name in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            c.norm(f"{layer}.{name}_layernorm", width)
        for part in "qk":
            c.norm(f"{layer}.self_attn.{part}_norm", head, 0.5)
        shapes = {f"self_attn.{part}": (width, width) for part in "qkvo"}
        shapes |= {
            "mlp.gate": (TOWER_FFN, width),
            "mlp.up": (TOWER_FFN, width),
            "mlp.down": (width, TOWER_FFN),
        }
        bounds = {"input_min": -2.0, "input_max": 2.0, "output_min": -1.5, "output_max": 1.5} if small else {}
        for name, shape in shapes.items():
            c.linear(f"{layer}.{name}_proj.linear", *shape)
            for bound, mean in bounds.items():
                c.put(f"{layer}.{name}_proj.{bound}", (1,), 0.1, mean)
                c.stored[f"{layer}.{name}_proj.{bound}"].squeeze_()
    if not small:
        c.put(f"{prefix}.std_bias", (width,), 5.0)
        c.put(f"{prefix}.std_scale", (width,), 0.02, 0.1)
    c.linear("model.embed_vision.embedding_projection", HIDDEN, width)

    write_processor(c, "Gemma4")
    # Shorter than an image, so that the window cuts into it.
    c.config["text_config"]["sliding_window"] = 48
    c.config["vision_config"] = CELL | {
        "model_type": "gemma4_vision",
        "hidden_size": width,
        "intermediate_size": TOWER_FFN,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": head,
        "position_embedding_size": 256,
        "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
        "standardize": not small,
        "use_clipped_linears": small,
    }


CHECKPOINTS: Generators = {
    "gemma4": gemma4,
    "gemma4-moe": partial(gemma4, moe=True),
    "gemma4-e": partial(gemma4, small=True),
    "gemma4-12b": gemma4_12b,
    "gemma4-12b-vision": gemma4_12b_vision,
    "gemma4-vision": gemma4_vision,
    "gemma4-e-vision": partial(gemma4_vision, small=True),
}
