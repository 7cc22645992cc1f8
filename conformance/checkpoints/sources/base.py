"""One small Llama, and the folders that hold it in some format beside the values that it must decode to."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
Config = dict[str, Any]
# From a module's name and weight to its stored tensors, named by their endings, and their values.
Quantizer = Callable[[str, torch.Tensor], tuple[Tensors, torch.Tensor]]

VOCAB = 512
CONFIG: Config = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


def write_json(path: Path, value: Config) -> None:
    path.write_text(json.dumps(value, indent=1), encoding="utf-8")


def model(dtype: torch.dtype = torch.bfloat16, tied: bool = False) -> transformers.LlamaForCausalLM:
    made = transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**CONFIG, "tie_word_embeddings": tied}))
    torch.manual_seed(0)
    for weight in made.parameters():
        # Sizes differ along both axes, so that a scale from the wrong tile shows.
        weight.normal_(0.0, 0.05).mul_(0.25 + torch.rand(weight.shape[-1]))
        if weight.dim() == 2:
            weight.mul_(0.25 + torch.rand(weight.shape[0], 1))
    return made.to(dtype)


class Cases:
    """Each case is a folder with `source`, a plain f32 checkpoint `expected`, and `case.json`."""

    def __init__(self, out: Path, tokenizer: Path) -> None:
        self.out = out
        self.tokenizer_config = tokenizer / "tokenizer_config.json"
        self.tokenizer = json.loads((tokenizer / "tokenizer.json").read_text(encoding="utf-8"))
        bpe = self.tokenizer["model"]
        bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < VOCAB}
        bpe["merges"] = [merge for merge in bpe["merges"] if "".join(merge).replace(" ", "") in bpe["vocab"]]

    def folder(self, name: str, part: str, config: Config | None = None) -> Path:
        """A checkpoint's folder, with everything but its weights."""
        folder = self.out / name / part
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / "config.json", {**CONFIG, **(config or {})})
        write_json(folder / "tokenizer.json", self.tokenizer)
        shutil.copyfile(self.tokenizer_config, folder / "tokenizer_config.json")
        return folder

    def expect(self, name: str, oracle: str, values: Tensors, tolerance: float = 0.0) -> None:
        """`tolerance` is the error allowed in a value, as a share of its tensor's largest."""
        embedding = values["model.embed_tokens.weight"]
        config = {"vocab_size": len(embedding), "tie_word_embeddings": "lm_head.weight" not in values}
        wide = {key: tensor.float().contiguous().clone() for key, tensor in values.items()}
        save_file(wide, self.folder(name, "expected", config) / "model.safetensors")
        write_json(self.out / name / "case.json", {"oracle": oracle, "tolerance": tolerance})

    def quantized(self, name: str, oracle: str, settings: Config | None, quantize: Quantizer) -> Path:
        """Quantizes each projection, and leaves the embedding, the head and the norms in bf16."""
        stored, values = model().state_dict(), model().state_dict()
        for key in [key for key in stored if key.endswith("_proj.weight")]:
            module = key.removesuffix(".weight")
            parts, values[key] = quantize(module, stored.pop(key).float())
            stored.update({f"{module}.{ending}": part.contiguous() for ending, part in parts.items()})
        folder = self.folder(name, "source", settings and {"quantization_config": settings})
        save_file(stored, folder / "model.safetensors")
        self.expect(name, oracle, values)
        return folder
