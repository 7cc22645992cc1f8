"""Writes small seeded checkpoints that cover what SmolLM2 does not, each with transformers' f32 logits.

A checkpoint's `reference` folder holds `logits.npy`, and the prompt's ids as `tokens.txt`.
The tokenizer is a small SentencePiece model, the one kind that llama.cpp's converter takes without knowing it.
"""

import argparse
import io
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
import transformers

PROMPT_TOKENS = 96
COMMON: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
CARD = """---
license: other
license_name: tiny-licence
base_model: [some-lab/Base-3.1-3M-v2, "https://huggingface.co/other/base-chat"]
datasets: some-lab/plain_text
language:
- en
- no
tags: [seeded, tiny]
pipeline_tag: text-generation
---
"""
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"


@dataclass(frozen=True)
class Variant:
    config: dict[str, Any]
    dtype: torch.dtype = torch.bfloat16
    shard_size: str = "1GB"


def llama3_rope(factor: float) -> dict[str, Any]:
    """The published settings: Llama 3.1 has a factor of 8, and Llama 3.2 one of 32."""
    scaling = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    return {"rope_theta": 500000.0, "rope_scaling": {"rope_type": "llama3", "factor": factor, **scaling}}


VARIANTS = {
    # Sharded, with a head of its own, four query heads to a key head, and enough layers for the mixed presets.
    "llama-3.1-3m-instruct": Variant(
        {**llama3_rope(8.0), "num_key_value_heads": 1, "intermediate_size": 256, "num_hidden_layers": 8},
        shard_size="2MB",
    ),
    "llama-3.2": Variant({**llama3_rope(32.0), "head_dim": 128, "tie_word_embeddings": True}, torch.float16),
    # Stored in f32, which is rounded before it is quantized. No block divides its feed-forward width.
    "biased": Variant(
        {
            "attention_bias": True,
            "mlp_bias": True,
            "intermediate_size": 200,
            "rope_scaling": {"type": "linear", "factor": 4.0},
        },
        torch.float32,
    ),
    # The prompt is longer than both the window and the original context.
    "mistral": Variant(
        {
            "architectures": ["MistralForCausalLM"],
            "model_type": "mistral",
            "head_dim": 32,
            "sliding_window": 16,
            "max_position_embeddings": 256,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        }
    ),
}


def add_awkward_rows(matrix: torch.Tensor) -> None:
    """Gives the encoders the blocks that trained weights seldom have."""
    matrix[0] = 0.0
    matrix[1] = 0.125
    matrix[2] = -0.125
    matrix[3] = matrix[3].abs() + 0.0625
    matrix[4, 32:96] = 0.0
    matrix[5, :64] *= 1e-4
    matrix[6, 7] = 8.0
    matrix[7] = (matrix[7] * 16).round() / 16
    column = torch.arange(matrix.shape[1])
    matrix[8] = column % 32 * 8 / 1024 - 127 / 1024 + column % 2 / 2048  # An even ramp, with ties.
    for row, exponent in enumerate((-3, -5, -7, -12, -14, -20, -30, -37), start=9):
        matrix[row] *= 10.0**exponent


def train_tokenizer(text: Path) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        input=text,
        model_writer=model,
        model_type="bpe",
        vocab_size=COMMON["vocab_size"],
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
    )
    return model.getvalue()


def write(folder: Path, variant: Variant, tokenizer: bytes) -> None:
    config = json.dumps({**COMMON, **variant.config}, indent=2)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(config, encoding="utf-8")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.normal_(1.0 if "norm" in name else 0.0, 0.2)
        else:
            weight.normal_(0.0, weight.shape[1] ** -0.5)
            add_awkward_rows(weight)
    model.to(variant.dtype).save_pretrained(folder, max_shard_size=variant.shard_size)
    # Saving rewrites the config in the newest spelling, and published checkpoints have the older ones.
    (folder / "config.json").write_text(config, encoding="utf-8")
    (folder / "tokenizer.model").write_bytes(tokenizer)
    text = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(text), encoding="utf-8")
    (folder / "README.md").write_text(CARD, encoding="utf-8")
    sampling = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    (folder / "generation_config.json").write_text(json.dumps(sampling), encoding="utf-8")


def write_reference(folder: Path) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    tokens = np.random.default_rng(0).integers(100, COMMON["vocab_size"], PROMPT_TOKENS)
    reference = folder / "reference"
    reference.mkdir()
    (reference / "tokens.txt").write_text(",".join(map(str, tokens)), encoding="utf-8")
    np.save(reference / "logits.npy", model(torch.from_numpy(tokens)[None]).logits[0].numpy())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text to train the tokenizer on")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    tokenizer = train_tokenizer(args.text)
    for name, variant in VARIANTS.items():
        write(args.out / name, variant, tokenizer)
        write_reference(args.out / name)


if __name__ == "__main__":
    main()
