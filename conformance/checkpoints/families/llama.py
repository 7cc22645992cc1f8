"""Llama 3.1, and with its published vocabulary a tied Llama 3.2."""

from functools import partial

from .checkpoint import Checkpoint, Generators
from .parts import attention, decoder_config, layer_norms, mlp, trunk
from .vocabularies import byte_bpe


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
    for layer in (f"model.layers.{i}" for i in range(4)):
        layer_norms(c, layer)
        attention(c.linear, layer, 64)
        mlp(c, f"{layer}.mlp", 512)


CHECKPOINTS: Generators = {
    "llama": llama,
    "llama-vocab": partial(llama, published="llama-bpe"),
}
