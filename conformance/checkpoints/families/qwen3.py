"""Qwen2, Qwen3 and Qwen3-VL, each dense and with experts."""

import shutil
from functools import partial

from .checkpoint import EXPERTS, HIDDEN, Checkpoint, Generators
from .parts import (
    PATCH,
    TOWER_FFN,
    attention,
    decoder_config,
    experts,
    head_norms,
    layer_norms,
    mlp,
    trunk,
)
from .vocabularies import qwen_tokenizer

MIXTURE = {"num_experts": EXPERTS, "num_experts_per_tok": 3, "moe_intermediate_size": 256}
SHARED = {"shared_expert_intermediate_size": 512}


def feed_forward(c: Checkpoint, layer: str, moe: bool, shared: bool, packed: bool = False) -> None:
    if not moe:
        mlp(c, f"{layer}.mlp", 512)
        return
    c.linear(f"{layer}.mlp.gate", EXPERTS, HIDDEN, 2.0)
    experts(c, f"{layer}.mlp.experts", 256, packed)
    if shared:
        c.linear(f"{layer}.mlp.shared_expert_gate", 1, HIDDEN)
        mlp(c, f"{layer}.mlp.shared_expert", 512)


def qwen(c: Checkpoint, version: int, moe: bool = False, published: str | None = None) -> None:
    head = 128 if version == 3 else 64
    template = "Qwen-Qwen3-0.6B.jinja" if version == 3 else "Qwen-Qwen2.5-7B-Instruct.jinja"
    ids = qwen_tokenizer(c, template, published, pin=version == 2 and not moe)
    c.config = decoder_config(c, 4, head) | ids
    c.config |= {
        "architectures": [f"Qwen{version}{'Moe' if moe else ''}ForCausalLM"],
        "model_type": f"qwen{version}{'_moe' if moe else ''}",
        "intermediate_size": 512,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
        "tie_word_embeddings": not moe,
        "torch_dtype": "bfloat16",
    }
    if moe:
        c.config |= MIXTURE | {
            "norm_topk_prob": version == 3,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
    if version == 2:
        del c.config["head_dim"], c.config["attention_bias"]
        yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
        c.config |= SHARED if moe else {"rope_scaling": yarn}
    trunk(c, tied=not moe)
    for layer in (f"model.layers.{i}" for i in range(4)):
        layer_norms(c, layer)
        attention(c.linear, layer, head)
        feed_forward(c, layer, moe, shared=version == 2)
        if version == 3:
            head_norms(c, layer, head)
            continue
        for part, heads in (("q", 4), ("k", 2), ("v", 2)):
            c.put(f"{layer}.self_attn.{part}_proj.bias", (heads * head,), 0.5)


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
        c.linear(f"{block}.mlp.linear_fc1", TOWER_FFN, width, bias=True)
        c.linear(f"{block}.mlp.linear_fc2", width, TOWER_FFN, bias=True)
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
        "intermediate_size": TOWER_FFN,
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


CHECKPOINTS: Generators = {
    "qwen2": partial(qwen, version=2),
    "qwen2-moe": partial(qwen, version=2, moe=True),
    "qwen3": partial(qwen, version=3),
    "qwen3-vocab": partial(qwen, version=3, published="qwen2"),
    "qwen3-moe": partial(qwen, version=3, moe=True),
    "qwen3-vl": qwen3_vl,
    "qwen3-vl-moe": partial(qwen3_vl, moe=True),
}
