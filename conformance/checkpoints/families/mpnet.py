"""MPNet, with mean pooling."""

from .bert import COMMON, LAYERS, norms, tables
from .checkpoint import HIDDEN, Checkpoint, Generators
from .vocabularies import mean_pooling, wordpiece


def mpnet(c: Checkpoint) -> None:
    wordpiece(c)
    mean_pooling(c)
    # The prompt reaches every bucket of distances, and goes past the greatest.
    c.tokenizer.no_truncation()
    c.prompt_tokens = 160
    c.config = {key: value for key, value in COMMON.items() if key != "type_vocab_size"}
    c.config |= {
        "architectures": ["MPNetModel"],
        "model_type": "mpnet",
        "hidden_act": "gelu",
        "vocab_size": 30522,
        "max_position_embeddings": 514,
        "relative_attention_num_buckets": 32,
    }
    tables(c, word=30522, position=514)
    norms(c, "embeddings.LayerNorm")
    c.put("encoder.relative_attention_bias.weight", (32, 4), 1.0, f32=True)
    c.linear("pooler.dense", HIDDEN, HIDDEN, bias=True, f32=True)
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        for name in "qkvo":
            c.linear(f"{layer}.attention.attn.{name}", HIDDEN, HIDDEN, bias=True, f32=True)
        c.linear(f"{layer}.intermediate.dense", 512, HIDDEN, bias=True, f32=True)
        c.linear(f"{layer}.output.dense", HIDDEN, 512, bias=True, f32=True)
        norms(c, f"{layer}.attention.LayerNorm", f"{layer}.output.LayerNorm")


CHECKPOINTS: Generators = {"mpnet": mpnet}
