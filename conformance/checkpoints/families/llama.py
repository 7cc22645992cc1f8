"""Llama 3.1, with its published vocabulary a tied Llama 3.2, and Mixtral."""

from functools import partial

from .checkpoint import HIDDEN, Checkpoint, Generators
from .parts import attention, decoder_config, layer_norms, llama_layers, numbered_mlp, trunk
from .vocabularies import byte_bpe, sentencepiece


def llama(c: Checkpoint, published: str | None = None) -> None:
    stop = ["<|eot_id|>", "<|end_of_text|>", "<|eom_id|>"]
    names = "begin_of_text end_of_text start_header_id end_header_id eom_id eot_id python_tag"
    special = [f"<|{name}|>" for name in names.split()]
    ids = byte_bpe(
        c, "meta-llama-Llama-3.1-8B-Instruct.jinja", special, [], stop, published, bos_token=special[0]
    )
    scaling = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
    c.config = decoder_config(c, 4, 64) | ids
    c.config |= {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "intermediate_size": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "llama3", "factor": 8.0, **scaling},
        "tie_word_embeddings": bool(published),
        "torch_dtype": "bfloat16",
    }
    del c.config["head_dim"]
    c.shards = 2
    trunk(c, tied=bool(published))
    llama_layers(c, 4, 64)


def mixtral(c: Checkpoint) -> None:
    """`llama-quantize` has rules of its own for exactly eight experts."""
    template = "mistralai-Mistral-Nemo-Instruct-2407.jinja"
    ids = sentencepiece(c, template, ["<unk>", "<s>", "</s>"], ["</s>"], bos_token="<s>")
    c.config = decoder_config(c, 2, 64) | ids
    c.config |= {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "intermediate_size": 256,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rope_theta": 1e6,
        "sliding_window": None,
        "torch_dtype": "bfloat16",
    }
    del c.config["head_dim"], c.config["attention_bias"]
    trunk(c)
    for layer in (f"model.layers.{i}" for i in range(2)):
        layer_norms(c, layer)
        attention(c.linear, layer, 64)
        c.linear(f"{layer}.block_sparse_moe.gate", 8, HIDDEN, 2.0)
        for expert in range(8):
            numbered_mlp(c, f"{layer}.block_sparse_moe.experts.{expert}", 256)


CHECKPOINTS: Generators = {
    "llama": llama,
    "mixtral": mixtral,
    "llama-vocab": partial(llama, published="llama-bpe"),
}
