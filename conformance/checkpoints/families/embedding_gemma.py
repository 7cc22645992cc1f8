"""EmbeddingGemma, with its two `Dense` modules."""

import json

from safetensors.torch import save_file

from .checkpoint import HIDDEN, Checkpoint, Generators
from .gemma3 import PREFIX, gemma3
from .vocabularies import mean_pooling

INNER = 512


def dense(
    c: Checkpoint, inputs: int, outputs: int, activation: str = "linear.Identity", bias: bool = False
) -> None:
    """Appends a module."""
    modules = json.loads((c.out / "modules.json").read_text(encoding="utf-8"))
    nth = len(modules)
    folder = f"{nth}_Dense"
    module = {"idx": nth, "name": str(nth), "path": folder, "type": "sentence_transformers.models.Dense"}
    c.write_json("modules.json", [*modules, module])
    settings = {"in_features": inputs, "out_features": outputs, "bias": bias}
    c.write_json(
        f"{folder}/config.json", settings | {"activation_function": f"torch.nn.modules.{activation}"}
    )
    tensors = {"linear.weight": c.draw(folder, (outputs, inputs), inputs**-0.5)}
    if bias:
        tensors["linear.bias"] = c.draw(f"{folder}/bias", (outputs,), 0.2)
    save_file(tensors, c.out / folder / "model.safetensors", {"format": "pt"})


def embedding_gemma(c: Checkpoint) -> None:
    gemma3(c)
    own = {name.removeprefix(f"{PREFIX}."): c.exact[name] for name in c.exact if name.startswith(PREFIX)}
    c.stored, c.exact = own, dict(own)
    c.config = c.config["text_config"] | {
        "architectures": ["Gemma3TextModel"],
        "use_bidirectional_attention": True,
        "rope_scaling": None,
        "max_position_embeddings": 2048,
        "dtype": "float32",
    }
    mean_pooling(c)
    dense(c, HIDDEN, INNER)
    dense(c, INNER, HIDDEN)


CHECKPOINTS: Generators = {"embedding-gemma": embedding_gemma}
