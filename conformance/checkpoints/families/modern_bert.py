"""ModernBERT, with mean pooling."""

import gguf
import tokenizers

from .checkpoint import HIDDEN, Checkpoint, Config, Generators
from .vocabularies import mean_pooling

LAYERS = 4
FFN = 512
MARKERS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]


def published_tokenizer(c: Checkpoint) -> Config:
    """ModernBERT's is GPT-NeoX's with a few more tokens. llama.cpp's sources have that vocabulary."""
    fields = gguf.GGUFReader(c.peers / "llama.cpp/models/ggml-vocab-gpt-neox.gguf").fields
    pieces, merges = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "merges"))
    learned = {piece: i for i, piece in enumerate(pieces[:50254])}
    c.tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(learned, [tuple(m.split(" ")) for m in merges]))
    c.tokenizer.normalizer = tokenizers.normalizers.NFC()
    c.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    c.tokenizer.decoder = tokenizers.decoders.ByteLevel()
    spaces = [" " * count for count in range(24, 1, -1)]
    c.tokenizer.add_tokens([*spaces, "|||EMAIL_ADDRESS|||", "|||PHONE_NUMBER|||", "|||IP_ADDRESS|||"])
    c.tokenizer.add_special_tokens([*MARKERS[:-1], tokenizers.AddedToken(MARKERS[-1], lstrip=True)])
    cls, sep, pad = (c.tokenizer.token_to_id(marker) for marker in MARKERS[1:4])
    c.tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B [SEP]",
        special_tokens=[("[CLS]", cls), ("[SEP]", sep)],
    )
    c.tokenizer.save(str(c.out / "tokenizer.json"))
    named = {f"{marker.strip('[]').lower()}_token": marker for marker in MARKERS}
    c.write_json("tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})
    c.vocab = 50368
    return {
        "bos_token_id": cls,
        "cls_token_id": cls,
        "eos_token_id": sep,
        "sep_token_id": sep,
        "pad_token_id": pad,
    }


def modern_bert(c: Checkpoint) -> None:
    ids = published_tokenizer(c)
    mean_pooling(c)
    c.prompt_tokens = 160
    c.config = ids | {
        "architectures": ["ModernBertModel"],
        "model_type": "modernbert",
        "hidden_size": HIDDEN,
        "intermediate_size": FFN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "hidden_activation": "gelu",
        "layer_norm_eps": 1e-5,
        "norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000.0,
        "local_attention": 32,
        "local_rope_theta": 10000.0,
        "position_embedding_type": "absolute",
        "torch_dtype": "float32",
        "vocab_size": c.vocab,
    }
    c.put("embeddings.tok_embeddings.weight", (c.vocab, HIDDEN), 0.5, f32=True)
    c.norm("embeddings.norm", HIDDEN, f32=True)
    c.norm("final_norm", HIDDEN, f32=True)
    for i in range(LAYERS):
        if i > 0:
            c.norm(f"layers.{i}.attn_norm", HIDDEN, f32=True)
        c.linear(f"layers.{i}.attn.Wqkv", 3 * HIDDEN, HIDDEN, f32=True)
        c.linear(f"layers.{i}.attn.Wo", HIDDEN, HIDDEN, f32=True)
        c.norm(f"layers.{i}.mlp_norm", HIDDEN, f32=True)
        c.linear(f"layers.{i}.mlp.Wi", 2 * FFN, HIDDEN, f32=True)
        c.linear(f"layers.{i}.mlp.Wo", HIDDEN, FFN, f32=True)


CHECKPOINTS: Generators = {"modern-bert": modern_bert}
