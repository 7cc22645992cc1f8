#!/usr/bin/env python3
"""Dumps transformers' forward pass on a checkpoint, as a folder for `hf2q parity --against`.

    pip install torch transformers numpy
    python reference_dump.py CHECKPOINT dump
    hf2q parity CHECKPOINT:f32 --tokens "$(cat dump/tokens.txt)" --against dump

The folder gets the token ids as tokens.txt, and an f32 array of shape [tokens, width] for each stage.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

# Longer than a page of state, so that attention has pages to merge.
PROMPT = (
    "The lighthouse keeper counted 1,204 ships that winter, and wrote each name in a green book.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\n"
    "Il a dit que la mer était calme. 海はとても静かだった。 "
    "In spring the book was full, so he rowed to the village to buy another."
)
# The modules of a decoder's layer whose outputs are stages, and hf2q's names for them.
STAGES = {
    "self_attn": "attention",
    "linear_attn": "attention",
    "conv": "attention",
    "mamba": "attention",
    "mlp": "ffn",
    "feed_forward": "ffn",
    "block_sparse_moe": "ffn",
    "experts": "experts",
}
# What a decoder may call the module between its layers and its head.
LAST_NORMS = ("norm_f", "embedding_norm", "hyper_connection_mixer", "norm")


def is_decoder(config: transformers.PreTrainedConfig) -> bool:
    return all(
        name.endswith(("ForCausalLM", "ForConditionalGeneration")) for name in config.architectures or []
    )


def load(checkpoint: str | Path, dtype: str = "float32") -> tuple[torch.nn.Module, dict[str, Any]]:
    """The model, and transformers' account of the tensors that it missed or did not use."""
    config = transformers.AutoConfig.from_pretrained(checkpoint)
    loader: Any = transformers.AutoModel
    if is_decoder(config):
        is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        loader = (
            transformers.AutoModelForCausalLM if is_causal_lm else transformers.AutoModelForImageTextToText
        )
    model, account = loader.from_pretrained(
        checkpoint, dtype=getattr(torch, dtype), attn_implementation="eager", output_loading_info=True
    )
    return model.eval(), account


def find_layers(model: torch.nn.Module) -> tuple[torch.nn.Module, torch.nn.ModuleList]:
    """The text model's layers, and the module that holds them."""
    count = model.config.get_text_config().num_hidden_layers
    for path, module in model.named_modules():
        in_tower = any(word in path for word in ("vision", "visual", "audio"))
        if isinstance(module, torch.nn.ModuleList) and len(module) == count and not in_tower:
            return model.get_submodule(path.rpartition(".")[0]), module
    raise SystemExit(f"{type(model).__name__} has no list of {count} layers")


def stage_modules(model: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
    trunk, layers = find_layers(model)
    for index, layer in enumerate(layers):
        yield f"block_{index}", layer
        for name, module in layer.named_children():
            # Granite's layer adds its shared expert itself, so no module gives the sum.
            is_partial = name == "block_sparse_moe" and hasattr(layer, "shared_mlp")
            if name in STAGES and is_decoder(model.config) and not is_partial:
                yield f"block_{index}_{STAGES[name]}", module
    if is_decoder(model.config):
        yield "norm", next(getattr(trunk, name) for name in LAST_NORMS if hasattr(trunk, name))


def dump(model: torch.nn.Module, tokens: list[int], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / "tokens.txt").write_text(",".join(map(str, tokens)), encoding="utf-8")

    def save(name: str, value: torch.Tensor | tuple[torch.Tensor, ...]) -> None:
        tensor = value[0] if isinstance(value, tuple) else value
        np.save(out / f"{name}.npy", tensor.float().reshape(len(tokens), -1).cpu().numpy())

    def saver(name: str) -> Callable[..., None]:
        return lambda _module, _inputs, output: save(name, output)

    hooks = [module.register_forward_hook(saver(name)) for name, module in stage_modules(model)]
    hooks.append(
        find_layers(model)[1][0].register_forward_pre_hook(lambda _, inputs: save("embedding", inputs))
    )
    with torch.no_grad():
        result = model(input_ids=torch.tensor([tokens]))
    for hook in hooks:
        hook.remove()
    if is_decoder(model.config):
        save("logits", result.logits)
    else:
        save("embeddings", result.last_hidden_state)


def token_ids(text: str) -> list[int]:
    return [int(word) for word in text.strip("[] \n").replace(",", " ").split()]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkpoint", help="a folder, or a name on the Hub")
    parser.add_argument("out", type=Path, help="the folder to write")
    text = parser.add_mutually_exclusive_group()
    text.add_argument("--prompt", default=PROMPT, help="text to tokenize, with no chat template")
    text.add_argument("--tokens", type=token_ids, help="token ids, such as 1,2,3")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16"],
        default="float32",
        help="bfloat16 takes half the memory, and needs a looser `hf2q parity --tolerance`",
    )
    args = parser.parse_args()
    tokens = args.tokens or transformers.AutoTokenizer.from_pretrained(args.checkpoint)(args.prompt).input_ids
    if not tokens:
        parser.error("there are no tokens to run: give --prompt or --tokens something")
    dump(load(args.checkpoint, args.dtype)[0], tokens, args.out)
    print(f"wrote the stages of {len(tokens)} tokens to {args.out}")


if __name__ == "__main__":
    main()
