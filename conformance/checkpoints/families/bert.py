"""BERT and XLM-R, with mean pooling."""

import torch

from .checkpoint import HIDDEN, Checkpoint, Config, Generators
from .vocabularies import mean_pooling, unigram, wordpiece

LAYERS = 3
COMMON: Config = {
    "hidden_size": HIDDEN,
    "intermediate_size": 512,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "layer_norm_eps": 1e-12,
    "type_vocab_size": 2,
    "pad_token_id": 0,
    "torch_dtype": "float32",
}


def tables(c: Checkpoint, **rows: int) -> None:
    for name, count in rows.items():
        c.put(f"embeddings.{name}_embeddings.weight", (count, HIDDEN), 0.5, f32=True)


def norms(c: Checkpoint, *names: str) -> None:
    for name in names:
        c.norm(name, HIDDEN, bias=True, f32=True)


def bert(c: Checkpoint) -> None:
    wordpiece(c)
    c.config = COMMON | {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "hidden_act": "gelu",
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "position_embedding_type": "absolute",
    }
    tables(c, word=30522, position=512, token_type=2)
    c.stored["embeddings.position_ids"] = torch.arange(512)[None]
    encoder(c)


def xlm_roberta(c: Checkpoint) -> None:
    unigram(c)
    c.config = COMMON | {
        "architectures": ["XLMRobertaModel"],
        "model_type": "xlm-roberta",
        "hidden_act": "gelu",
        "vocab_size": c.vocab,
        "max_position_embeddings": 514,
        "type_vocab_size": 1,
        "bos_token_id": 0,
        "pad_token_id": 1,
        "eos_token_id": 2,
    }
    tables(c, word=c.vocab, position=514, token_type=1)
    encoder(c)


def encoder(c: Checkpoint) -> None:
    mean_pooling(c)
    norms(c, "embeddings.LayerNorm")
    c.linear("pooler.dense", HIDDEN, HIDDEN, bias=True, f32=True)
    for layer in (f"encoder.layer.{i}" for i in range(LAYERS)):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            c.linear(f"{layer}.attention.{name}", HIDDEN, HIDDEN, bias=True, f32=True)
        c.linear(f"{layer}.intermediate.dense", 512, HIDDEN, bias=True, f32=True)
        c.linear(f"{layer}.output.dense", HIDDEN, 512, bias=True, f32=True)
        norms(c, f"{layer}.attention.output.LayerNorm", f"{layer}.output.LayerNorm")


CHECKPOINTS: Generators = {"bert": bert, "xlm-roberta": xlm_roberta}
