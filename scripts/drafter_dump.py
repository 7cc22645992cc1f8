#!/usr/bin/env python3
"""Dumps each stage of one step of a drafter, for `hf2q parity --speculate dflash|mtp --against OUT/stages`.

    pip install torch transformers numpy && pip install --no-deps dflash==0.1.0
    drafter_dump.py dflash TARGET OUT [--drafter DIR] [--block-size 8] [--layers 2] [--window W] [--seed 0]
    drafter_dump.py dflash2|dspark TARGET OUT, with the same flags, and for dspark [--unshifted]
    drafter_dump.py mtp    TARGET OUT [--steps 3] [--hidden-init FILE]
    both take [--tokens 1,2,3] [--token-id N]

TARGET is a checkpoint folder. The target reads the prompt (--tokens); the anchor (--token-id, by
default the target's greedy choice) is the token after it. Everything is computed in f32 on the CPU.

    OUT/stages/*.npy      one f32 file for each stage; mtp adds chain_logits, of [steps, vocabulary]
    OUT/case.json         tokens, token_id and the greedy drafts
    OUT/drafter/          a seeded random checkpoint, unless --drafter names one; not for mtp

The `dflash` package lacks DSpark, so its layers are the package's, and its Markov head is computed here.
"""

import argparse
import copy
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn import Module
from transformers import AutoModelForCausalLM, PreTrainedConfig, Qwen3Config
from transformers.utils import ModelOutput, logging

PROMPT_LENGTH = 21
RANK = 32


class Taps(dict[str, Tensor]):
    """The latest output of each watched module, by stage name."""

    def watch(self, name: str, module: Module) -> None:
        def keep(_module: Module, _inputs: object, output: Tensor) -> None:
            self[name] = output[0] if isinstance(output, tuple) else output

        module.register_forward_hook(keep)


def load_target(folder: Path) -> Module:
    target, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"{folder} lacks {min(report['missing_keys'])}")
    return target


def read_prompt(args: argparse.Namespace) -> tuple[Module, ModelOutput, list[int], int]:
    """Returns the target, its output for the prompt, the prompt and the anchor."""
    target = load_target(args.target)
    vocab = target.config.get_text_config().vocab_size
    tokens = args.tokens or [(11 + 37 * i) % vocab for i in range(PROMPT_LENGTH)]
    if not all(0 <= token < vocab for token in [*tokens, args.token_id or 0]):
        sys.exit(f"token ids must be below {vocab}")
    output = target(torch.tensor([tokens]), output_hidden_states=True, use_cache=False)
    anchor = int(output.logits[0, -1].argmax()) if args.token_id is None else args.token_id
    return target, output, tokens, anchor


def write_case(
    out: Path, stages: dict[str, Tensor], tokens: list[int], anchor: int, drafts: list[int]
) -> None:
    folder = out / "stages"
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("drafter_layer_*_out.npy"):
        stale.unlink()
    for name, value in stages.items():
        np.save(folder / f"{name}.npy", value.float().contiguous().numpy())
    case = {"tokens": tokens, "token_id": anchor, "drafts": drafts}
    (out / "case.json").write_text(json.dumps(case) + "\n")


def dflash_config(target: PreTrainedConfig, args: argparse.Namespace) -> dict[str, Any]:
    """A drafter that shares only width and vocabulary with its target, as published ones do."""
    depth = target.num_hidden_layers
    if depth < 2:
        sys.exit("the target needs two layers or more")
    # Never the last layer: transformers reports its output after the final norm.
    layer_ids = sorted({0, (depth - 1) // 2, depth - 2})
    sliding = max(args.layers - 1, 1) if args.window else 0
    config: dict[str, Any] = {
        "architectures": ["DFlashDraftModel"],
        "attention_bias": False,
        "attention_dropout": 0.0,
        "block_size": args.block_size,
        "dflash_config": {"mask_token_id": target.vocab_size - 1, "target_layer_ids": layer_ids},
        "dtype": "bfloat16",
        "head_dim": 64,
        "hidden_act": "silu",
        "hidden_size": target.hidden_size,
        "intermediate_size": 512,
        "layer_types": ["sliding_attention"] * sliding + ["full_attention"] * (args.layers - sliding),
        "max_position_embeddings": target.max_position_embeddings,
        "model_type": "qwen3",
        "num_attention_heads": 4,
        "num_hidden_layers": args.layers,
        "num_key_value_heads": 2,
        "num_target_layers": depth,
        "rms_norm_eps": 1e-6,
        "rope_theta": 50000.0,
        "sliding_window": args.window,
        "tie_word_embeddings": False,
        "use_sliding_window": bool(args.window),
        "vocab_size": target.vocab_size,
    }
    if args.command == "dflash2":
        config["architectures"] = ["DFlash2DraftModel"]
        config["dflash_config"] |= {"conv_kernel_size": 3, "conv_group_size": 16}
        config["dflash_config"] |= {"selector_rank": RANK, "selector_top_k": 8, "output_multiplier": 0.5}
    if args.command == "dspark":
        config |= {"architectures": ["Qwen3DSparkModel"], "markov_rank": RANK}
        config |= {"sample_from_anchor": not args.unshifted, "enable_confidence_head": not args.unshifted}
    return config


def relatives_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """What DFlash 2 and DSpark add, by whole names."""
    width, table, own = config["hidden_size"], (config["vocab_size"], RANK), config["dflash_config"]
    shapes: dict[str, tuple[int, ...]] = {}
    if "selector_rank" in own:
        shapes |= {f"candidate_selector.{side}_codebook": table for side in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, width)
        taps, groups = own["conv_kernel_size"], width // own["conv_group_size"]
        for i, part in itertools.product(range(config["num_hidden_layers"]), ("attention", "mlp")):
            shapes[f"layers.{i}.{part}_conv.base_kernel"] = (2, taps, width)
            shapes[f"layers.{i}.{part}_conv.kernel_projection.weight"] = (2 * taps * groups, width)
    if "markov_rank" in config:
        shapes |= {f"markov_head.markov_w{nth}.weight": table for nth in (1, 2)}
    if config.get("enable_confidence_head"):
        shapes |= {"confidence_head.proj.weight": (1, width + RANK), "confidence_head.proj.bias": (1,)}
        shapes |= {f"{name}.weight": (config["vocab_size"], width) for name in ("embed_tokens", "lm_head")}
    return shapes


def write_drafter(folder: Path, config: dict[str, Any], seed: int) -> None:
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    q, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    taps = len(config["dflash_config"]["target_layer_ids"])
    shapes: dict[str, tuple[int, ...]] = {
        "fc": (width, taps * width),
        "hidden_norm": (width,),
        "norm": (width,),
    }
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (q, width),
        "self_attn.k_proj": (kv, width),
        "self_attn.v_proj": (kv, width),
        "self_attn.o_proj": (width, q),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{i}.{name}": shape for name, shape in layer.items()}

    # RandomState's stream is frozen across NumPy versions. Gains differ from 1 so that a skipped
    # or swapped norm shows.
    random = np.random.RandomState(seed)
    tensors = {}
    named = {f"{name}.weight": shape for name, shape in shapes.items()} | relatives_shapes(config)
    for name, shape in named.items():
        noise = random.standard_normal(shape)
        value = 1 + 0.2 * noise if len(shape) == 1 else noise / np.sqrt(shape[1])
        # Large enough that the draft before decides a draft.
        if name.endswith(("predecessor_codebook", "markov_w1.weight")):
            value = noise
        tensors[name] = torch.from_numpy(value).float().bfloat16()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def load_dflash(folder: Path) -> Module:
    from dflash.model import DFlash2DraftModel, DFlashDraftModel

    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    kind = DFlash2DraftModel if config["architectures"] == ["DFlash2DraftModel"] else DFlashDraftModel
    is_dspark = "DSpark" in config["architectures"][0]
    # As in llama.cpp, no layer of DSpark is causal unless its config says so.
    settings = Qwen3Config.from_dict({"is_causal": False} | config if is_dspark else config)
    drafter, report = kind.from_pretrained(
        folder, config=settings, dtype=torch.float32, output_loading_info=True
    )
    own = ("markov_head.", "confidence_head.", "embed_tokens.", "lm_head.") if is_dspark else ()
    if odd := [
        *report["missing_keys"],
        *(name for name in report["unexpected_keys"] if not name.startswith(own)),
    ]:
        sys.exit(f"{folder} is not a drafter of its class: {min(odd)}")
    return drafter


def features_of(drafter: Module, output: ModelOutput) -> Tensor:
    from dflash.model import extract_context_feature

    return extract_context_feature(output.hidden_states, drafter.target_layer_ids)


def draft_block(drafter: Module, target: Module, features: Tensor, anchor: int, rows: int) -> Tensor:
    """The logits of the drafts after the anchor."""
    block = torch.tensor([[anchor] + [drafter.mask_token_id] * (rows - 1)])
    embed = target.get_input_embeddings()
    scale = drafter.config.dflash_config.get("input_embedding_scale")
    hidden = drafter(
        position_ids=torch.arange(features.shape[1] + rows)[None],
        noise_embedding=embed(block) if scale is None else embed.weight[block] * scale,
        target_hidden=features,
    )
    return drafter.compute_logits(hidden[:, 1:], target.get_output_embeddings())


def select(drafter: Module, target: Module, hidden: Tensor, anchor: int) -> dict[str, Tensor]:
    """The stages of DFlash 2's selector. Each row's scores are in the order of its candidates' ids."""
    stages = Taps()
    stages.watch("drafter_link_state", drafter.candidate_selector.hidden_projection)
    with mock.patch("torch.argmax", wraps=torch.argmax) as argmax:
        tokens, candidates, _ = drafter.propose(
            hidden, torch.tensor([anchor]), target.get_output_embeddings(), 0
        )
    scores = torch.stack([call.args[0] for call in argmax.call_args_list], 1)
    return stages | {
        "drafter_scores": scores.gather(-1, candidates.argsort(-1)),
        "drafter_tokens": tokens[..., None],
    }


def markov_block(
    folder: Path, drafter: Module, target: Module, features: Tensor, anchor: int
) -> dict[str, Tensor]:
    """DSpark's stages from the head on."""
    own = {
        name: tensor.float()
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }
    rows = drafter.block_size
    block = torch.tensor([[anchor] + [drafter.mask_token_id] * (rows - 1)])
    embed = own.get("embed_tokens.weight", target.get_input_embeddings().weight)
    positions = torch.arange(features.shape[1] + rows)[None]
    hidden = drafter(position_ids=positions, noise_embedding=embed[block], target_hidden=features)
    hidden = hidden[:, 0 if getattr(drafter.config, "sample_from_anchor", True) else 1 :]
    logits = target.get_output_embeddings()(hidden)
    first, second = (own[f"markov_head.markov_w{nth}.weight"] for nth in (1, 2))
    path, scores = [anchor], []
    for row in logits[0]:
        scores.append(row + second @ first[path[-1]])
        path.append(int(scores[-1].argmax()))
    stages = {
        "drafter_logits": logits,
        "drafter_link_state": hidden,
        "drafter_scores": torch.stack(scores)[None],
        "drafter_tokens": torch.tensor(path[1:]).reshape(1, -1, 1),
    }
    if "confidence_head.proj.weight" in own:
        joined = torch.cat([hidden, first[path[:-1]][None]], -1)
        factors, bias = own["confidence_head.proj.weight"], own.get("confidence_head.proj.bias")
        stages["drafter_confidence"] = torch.nn.functional.linear(joined, factors, bias).sigmoid()
    return stages


def dump_dflash(args: argparse.Namespace) -> None:
    target, output, tokens, anchor = read_prompt(args)
    folder = args.drafter or args.out / "drafter"
    if not args.drafter:
        write_drafter(folder, dflash_config(target.config.get_text_config(), args), args.seed)
    drafter = load_dflash(folder)
    features = features_of(drafter, output)
    stages = Taps(
        target_hidden_states=torch.cat(features.chunk(len(drafter.target_layer_ids), dim=-1)),
        drafter_input_concat=features,
    )
    stages.watch("drafter_fc_out", drafter.fc)
    for i, layer in enumerate(drafter.layers):
        stages.watch(f"drafter_layer_{i}_out", layer)
    stages.watch("drafter_final_norm_out", drafter.norm)
    if args.command == "dspark":
        stages.update(markov_block(folder, drafter, target, features, anchor))
    else:
        stages["drafter_logits"] = draft_block(drafter, target, features, anchor, drafter.block_size)
    if args.command == "dflash2":
        stages.update(select(drafter, target, stages["drafter_final_norm_out"][:, 1:], anchor))
    drafts = stages.get("drafter_tokens", stages["drafter_logits"].argmax(-1))
    write_case(args.out, stages, tokens, anchor, drafts.flatten().tolist())


def read_mtp_tensors(folder: Path, layers: int) -> dict[str, Tensor]:
    """The checkpoint's MTP block, under the names of transformers' MtpLayer. GLM has it as a further layer."""
    prefixes = {
        "mtp.pre_fc_norm_embedding.": "enorm.",
        "mtp.pre_fc_norm_hidden.": "hnorm.",
        "mtp.fc.": "eh_proj.",
        "mtp.layers.0.": "mtp_block.",
        "mtp.norm.": "post_norm.",
        f"layers.{layers}.shared_head.norm.": "post_norm.",
        **{
            f"layers.{layers}.{part}": part
            for part in ("enorm.", "hnorm.", "eh_proj.", "embed_tokens.", "shared_head.")
        },
        f"layers.{layers}.": "mtp_block.",
    }
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                for old, new in prefixes.items():
                    if name.removeprefix("model.").startswith(old):
                        tensors[new + name.split(old)[1]] = file.get_tensor(name).float()
                        break
    if not tensors:
        sys.exit(f"{folder} holds no MTP block")

    # The layer class stacks its experts; a checkpoint may store them one by one.
    experts = "mtp_block.mlp.experts"
    count = sum(name.startswith(experts) and name.endswith(".down_proj.weight") for name in tensors)
    if count:
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{e}.{part}_proj.weight") for e in range(count)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{experts}.gate_up_proj"] = torch.cat([gate, up], dim=1)
        tensors[f"{experts}.down_proj"] = down
    return tensors


def load_mtp(folder: Path, target: Module) -> Module:
    from transformers.modeling_layers import MtpLayer

    decoder = target.get_decoder()
    config = copy.deepcopy(decoder.config)
    layers = config.num_hidden_layers
    config.layer_types = ["full_attention"] * layers
    head = MtpLayer(config, type(decoder.layers[-1]), type(decoder.norm), layer_idx=layers - 1).eval()
    tensors = read_mtp_tensors(folder, layers)
    embedding = tensors.pop("embed_tokens.weight", decoder.embed_tokens.weight)
    output = tensors.pop("shared_head.head.weight", target.get_output_embeddings().weight)
    head.load_state_dict(tensors)
    head.embedding, head.output = embedding, output
    return head


def draft_chain(head: Module, target: Module, hidden: Tensor, following: list[int]) -> Iterator[Tensor]:
    """Each link's logits. Row t pairs the state at t, after the final norm, with token t + 1, at position t + 1.

    Each link recomputes every row under a causal mask, so no cache is trusted.
    """
    decoder = target.get_decoder()
    has_axes = hasattr(decoder.rotary_emb, "mrope_section")
    while True:
        rows = len(following)
        embeds = head.embedding[torch.tensor([following])]
        positions = torch.arange(1, rows + 1)[None]
        mask = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
        rope = decoder.rotary_emb(embeds, positions[None].expand(3, -1, -1) if has_axes else positions)
        last = head(embeds, hidden, rope, mask, positions, None)[:, -1]
        logits = last @ head.output.T
        yield logits
        hidden, following = torch.cat([hidden, last[None]], dim=1), [*following, int(logits.argmax())]


def dump_mtp(args: argparse.Namespace) -> None:
    target, output, tokens, anchor = read_prompt(args)
    head = load_mtp(args.target, target)
    taps = Taps()
    block = head.mtp_block
    for name, module in {
        "enorm_out": head.enorm,
        "hnorm_out": head.hnorm,
        "eh_proj_out": head.eh_proj,
        "attn_norm_out": block.input_layernorm,
        "attn_out": block.self_attn,
        "post_attn_norm_out": block.post_attention_layernorm,
        "ffn_out": block,
        "shared_head_norm_out": head.post_norm,
    }.items():
        taps.watch(name, module)

    hidden = output.hidden_states[-1].clone()
    if args.hidden_init:
        hidden[0, -1] = torch.from_numpy(np.load(args.hidden_init)).reshape(hidden.shape[-1])
    links = draft_chain(head, target, hidden, [*tokens[1:], anchor])
    stages = {
        "logits": next(links),
        "input_hidden": hidden[:, -1],
        "input_embed": head.embedding[[anchor]],
        "input_position": torch.tensor([len(tokens)] * 3 + [0]),
    } | {name: value[:, -1] for name, value in taps.items()}
    stages["chain_logits"] = torch.cat([stages["logits"], *itertools.islice(links, args.steps - 1)])
    write_case(args.out, stages, tokens, anchor, stages["chain_logits"].argmax(-1).tolist())


def at_least(floor: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < floor:
            raise argparse.ArgumentTypeError(f"must be {floor} or more")
        return int(text)

    return integer


def token_list(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def main(words: list[str] | None = None) -> None:
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("target", type=Path, help="checkpoint folder")
    common.add_argument("out", type=Path, help="folder to write")
    common.add_argument("--tokens", type=token_list, help=f"the prompt (default: {PROMPT_LENGTH} fixed ids)")
    common.add_argument("--token-id", type=int, help="the anchor (default: the target's greedy choice)")

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    dflash = commands.add_parser("dflash", aliases=["dflash2", "dspark"], parents=[common])
    dflash.add_argument(
        "--block-size", type=at_least(2), default=8, help="rows in a block, the anchor included"
    )
    dflash.add_argument("--layers", type=at_least(1), default=2)
    dflash.add_argument("--window", type=at_least(2), help="make every layer but the last a sliding one")
    dflash.add_argument("--seed", type=at_least(0), default=0)
    dflash.add_argument("--drafter", type=Path, help="use this checkpoint, with its own settings")
    dflash.add_argument("--unshifted", action="store_true", help="dspark: the anchor's row drafts nothing")
    dflash.set_defaults(run=dump_dflash)
    mtp = commands.add_parser("mtp", parents=[common])
    mtp.add_argument("--steps", type=at_least(1), default=3, help="chained draft steps")
    mtp.add_argument("--hidden-init", type=Path, help=".npy that replaces the target's last hidden state")
    mtp.set_defaults(run=dump_mtp)

    args = parser.parse_args(words)
    for folder in filter(None, [args.target, getattr(args, "drafter", None)]):
        if not (folder / "config.json").is_file():
            parser.error(f"{folder} holds no config.json")
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    torch.set_num_threads(1)
    with torch.no_grad():
        args.run(args)


if __name__ == "__main__":
    main()
