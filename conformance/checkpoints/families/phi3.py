"""Phi-3.5 with its SentencePiece vocabulary, and Phi-4-mini, whose rope turns three quarters of a head."""

from functools import partial

from .checkpoint import HIDDEN, Checkpoint, Generators
from .parts import decoder_config, layer_norms, trunk
from .vocabularies import byte_bpe, sentencepiece

TEMPLATE = "microsoft-Phi-3.5-mini-instruct.jinja"
ROLES = ["<|endoftext|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]


def phi(c: Checkpoint, mini4: bool = False) -> None:
    if mini4:
        ids = byte_bpe(c, TEMPLATE, ROLES, [], ROLES[:2], tokenizer_class="GPT2Tokenizer")
    else:
        ids = sentencepiece(c, TEMPLATE, ["<unk>", "<s>", "</s>", *ROLES], ROLES[:2], bos_token="<s>")
    pairs = range(24 if mini4 else 32)
    c.config = decoder_config(c, 2, 64) | ids
    c.config |= {
        "architectures": ["Phi3ForCausalLM"],
        "model_type": "phi3",
        "intermediate_size": 512,
        "pad_token_id": 0,
        # The prompt is longer, so that transformers takes the long factors too.
        "original_max_position_embeddings": 32,
        "partial_rotary_factor": 0.75 if mini4 else 1.0,
        "rope_theta": 10000.0,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + pair / 50 for pair in pairs],
            "long_factor": [1 + pair**2 / 20 for pair in pairs],
        },
        "sliding_window": 262144,
        "tie_word_embeddings": mini4,
        "torch_dtype": "bfloat16",
    }
    del c.config["head_dim"]
    trunk(c, tied=mini4)
    for layer in (f"model.layers.{i}" for i in range(2)):
        layer_norms(c, layer)
        c.linear(f"{layer}.self_attn.qkv_proj", 8 * 64, HIDDEN, 0.7)
        c.linear(f"{layer}.self_attn.o_proj", HIDDEN, 4 * 64)
        c.linear(f"{layer}.mlp.gate_up_proj", 2 * 512, HIDDEN)
        c.linear(f"{layer}.mlp.down_proj", HIDDEN, 512)


CHECKPOINTS: Generators = {"phi3": phi, "phi4": partial(phi, mini4=True)}
