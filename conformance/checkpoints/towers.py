"""Each family with a whole image tower. The large models' heads of 72 channels fit no vector or tile."""

import shutil

from checkpoints.families.checkpoint import HIDDEN, Checkpoint
from checkpoints.families.gemma4 import gemma4
from checkpoints.families.qwen import qwen, qwen35

PATCH = 16
FFN = 176


def qwen_tower(c: Checkpoint, head: int, featured: list[int], most_pixels: int) -> None:
    width, depth, prefix = 2 * head, 3, "model.visual"
    c.put(f"{prefix}.patch_embed.proj.weight", (width, 3, 2, PATCH, PATCH), 0.04)
    c.put(f"{prefix}.patch_embed.proj.bias", (width,), 0.2)
    c.put(f"{prefix}.pos_embed.weight", (25, width), 0.5)
    for block in (f"{prefix}.blocks.{i}" for i in range(depth)):
        c.norm(f"{block}.norm1", width, bias=True)
        c.norm(f"{block}.norm2", width, bias=True)
        c.linear(f"{block}.attn.qkv", 3 * width, width, bias=True)
        c.linear(f"{block}.attn.proj", width, width, bias=True)
        c.linear(f"{block}.mlp.linear_fc1", FFN, width, bias=True)
        c.linear(f"{block}.mlp.linear_fc2", width, FFN, bias=True)
    for merger in ["merger", *(f"deepstack_merger_list.{i}" for i in range(len(featured)))]:
        c.norm(f"{prefix}.{merger}.norm", width if merger == "merger" else 4 * width, bias=True)
        c.linear(f"{prefix}.{merger}.linear_fc1", 4 * width, 4 * width, bias=True)
        c.linear(f"{prefix}.{merger}.linear_fc2", HIDDEN, 4 * width, bias=True)
    names = {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }
    c.config |= {f"{key}_token_id": c.tokenizer.token_to_id(f"<|{name}|>") for key, name in names.items()}
    sizes = {"patch_size": PATCH, "temporal_patch_size": 2}
    c.config["vision_config"] = sizes | {
        "model_type": c.config["model_type"],
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": FFN,
        "num_heads": 2,
        "num_position_embeddings": 25,
        "out_hidden_size": HIDDEN,
        "spatial_merge_size": 2,
        "deepstack_visual_indexes": featured,
    }
    processor = sizes | {
        "size": {"shortest_edge": 4096, "longest_edge": most_pixels},
        "merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "image_processor_type": "Qwen2VLImageProcessorFast",
    }
    c.write_json("preprocessor_config.json", processor)


def qwen3_vl(c: Checkpoint, moe: bool = False) -> None:
    qwen(c, 3, moe)
    # Unlike Qwen3's own template, this one renders images.
    shutil.copyfile(c.peers / "llama.cpp/models/templates/Qwen3.5-4B.jinja", c.out / "chat_template.jinja")
    c.stored = {name: tensor for name, tensor in c.stored.items() if ".experts." not in name}
    for layer in range(4 if moe else 0):
        # As published: each matrix is [inputs, outputs].
        c.put(f"model.layers.{layer}.mlp.experts.gate_up_proj", (12, HIDDEN, 384), HIDDEN**-0.5)
        c.put(f"model.layers.{layer}.mlp.experts.down_proj", (12, 192, HIDDEN), 192**-0.5)
    c.stored = {
        name.replace("model.", "model.language_model.", 1): tensor for name, tensor in c.stored.items()
    }
    model_type, text = "qwen3_vl_moe" if moe else "qwen3_vl", c.config
    del text["architectures"]
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text |= {"model_type": f"{model_type}_text", "rope_scaling": rope}
    text |= {"moe_intermediate_size": 192} if moe else {}
    c.config = {
        "architectures": [f"Qwen3VL{'Moe' if moe else ''}ForConditionalGeneration"],
        "model_type": model_type,
        "tie_word_embeddings": text["tie_word_embeddings"],
        "text_config": text,
    }
    qwen_tower(c, 64, [0, 2], 1 << 18)


def qwen35_vl(c: Checkpoint) -> None:
    qwen35(c)
    c.ignored = ("mtp.",)
    qwen_tower(c, 72, [], 1 << 20)


def gemma4_vision(c: Checkpoint, small: bool = False) -> None:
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
        shapes |= {"mlp.gate": (FFN, width), "mlp.up": (FFN, width), "mlp.down": (width, FFN)}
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

    names = {
        "boi": "<|image>",
        "eoi": "<image|>",
        "image": "<|image|>",
        "audio": "<|audio|>",
        "video": "<|video|>",
    }
    c.config |= {f"{key}_token_id": c.tokenizer.token_to_id(name) for key, name in names.items()}
    # Shorter than an image, so that the window cuts into it.
    c.config["text_config"]["sliding_window"] = 48
    sizes = {"patch_size": PATCH, "pooling_kernel_size": 3}
    c.config["vision_config"] = sizes | {
        "model_type": "gemma4_vision",
        "hidden_size": width,
        "intermediate_size": FFN,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": head,
        "position_embedding_size": 256,
        "rope_parameters": {"rope_theta": 100.0, "rope_type": "default"},
        "standardize": not small,
        "use_clipped_linears": small,
    }
    processor = sizes | {
        "image_processor_type": "Gemma4ImageProcessor",
        "do_normalize": False,
        "image_mean": [0.0] * 3,
        "image_std": [1.0] * 3,
        "max_soft_tokens": 70,
        "resample": 3,
    }
    c.write_json(
        "processor_config.json", {"processor_class": "Gemma4Processor", "image_processor": processor}
    )
