"""Makes drafters for the tiny checkpoints, with their references' stages.

Each case is a folder of OUT, as `drafter_dump.py` writes it. PYTHONPATH must also have llama.cpp and its `gguf-py`.
"""

import argparse
import copy
import json
import multiprocessing
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

import drafter_dump
from checkpoints.families import qwen4_exp
from checkpoints.families.checkpoint import HIDDEN, Checkpoint
from checkpoints.families.deepseek4 import deepseek4
from checkpoints.tiny_families import load_exact
from oracles import llama_converter

LINKS = 3
ANCHOR = 77


def prompt(seed: int) -> list[int]:
    """Longer than a page, and than every window."""
    return list(np.random.default_rng(seed).integers(10, 4000, 70).tolist())


def assistant(tiny: Path, out: Path, seed: int) -> None:
    target, tokens = drafter_dump.load_target(tiny / "gemma4"), prompt(seed)
    text = json.loads((tiny / "gemma4/config.json").read_text(encoding="utf-8"))["text_config"]
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    text |= {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "layer_types": kinds}
    text |= {"num_kv_shared_layers": 3, "vocab_size_per_layer_input": 0, "final_logit_softcapping": None}
    torch.manual_seed(seed)
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=HIDDEN)
    model = transformers.Gemma4AssistantForCausalLM(config).float().eval()
    for tensor in model.state_dict().values():
        tensor.normal_(*((0.0, tensor.shape[1] ** -0.5) if tensor.dim() == 2 else (0.8, 0.1)))
    model.save_pretrained(out / "drafter")
    for file in (tiny / "gemma4").glob("tokenizer*"):
        (out / "drafter" / file.name).write_bytes(file.read_bytes())

    output = target(
        torch.tensor([tokens]), output_hidden_states=True, return_shared_kv_states=True, use_cache=False
    )
    # The anchor takes one place of the window, as it does in llama.cpp and in the target's own cache.
    kept = {"full_attention": len(tokens), "sliding_attention": text["sliding_window"] - 1}
    shared = {
        kind: tuple(side[:, :, -kept[kind] :] for side in pair)
        for kind, pair in output.shared_kv_states.items()
    }
    state, token, chain = output.hidden_states[-1][:, -1:], ANCHOR, []
    for _ in range(LINKS):
        pair = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
        link = model(inputs_embeds=pair, position_ids=torch.tensor([[len(tokens)]]), shared_kv_states=shared)
        state, token = link.last_hidden_state, int(link.logits.argmax())
        chain.append(link.logits[0])
    drafter_dump.write_case(out, {"logits": chain[0], "chain_logits": torch.cat(chain)}, tokens, ANCHOR, [])


def head_as_model(c: Checkpoint) -> torch.nn.Module:
    """transformers leaves the head out, but it is a model of one layer that is given its streams."""
    head = copy.copy(c)
    head.config = c.config | {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    head.exact = {name: c.exact[name] for name in ("embed.weight", "head.weight")}
    for name, tensor in c.exact.items():
        own = name.removeprefix("mtp.0.")
        if own != name and not own.startswith(("e_proj", "h_proj", "enorm", "hnorm")):
            head.exact[own if own.startswith(("norm", "hc_head")) else f"layers.0.{own}"] = tensor
    return load_exact(head)


def last_streams(model: torch.nn.Module, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """What leaves the last layer, and the logits."""
    taps = drafter_dump.Taps()
    taps.watch("streams", model.get_decoder().layers[-1])
    logits = model(torch.tensor([tokens]), use_cache=False).logits
    return taps["streams"], logits


def deepseek(peers: Path, out: Path, seed: int) -> None:
    out.mkdir()
    c, tokens = Checkpoint(out, seed, peers), prompt(seed)
    deepseek4(c, exact=True)
    streams, head = last_streams(load_exact(c), tokens)[0], head_as_model(c)

    def project(part: str, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, (HIDDEN,), c.exact[f"mtp.0.{part}norm.weight"], c.config["rms_norm_eps"])
        return F.linear(normed, c.exact[f"mtp.0.{part}_proj.weight"])

    def join(rows: list[int], before: Tensor) -> Tensor:
        return project("e", c.exact["embed.weight"][rows])[:, None] + project("h", before)

    # As in llama.cpp, the first token has a row too, with zeros for the streams before it.
    write_chain(out, head, join, F.pad(streams, (0, 0, 0, 0, 1, 0)), tokens, [*tokens, ANCHOR])


def write_chain(
    out: Path,
    head: torch.nn.Module,
    join: Callable[[list[int], Tensor], Tensor],
    before: Tensor,
    tokens: list[int],
    rows: list[int],
) -> None:
    """`join` makes the input of the head's one layer, of its `rows` and of the streams `before` each."""
    chain = []
    for _ in range(LINKS):
        joined = join(rows, before)
        hook = (
            head.get_decoder().layers[0].register_forward_pre_hook(lambda _, args, x=joined: (x, *args[1:]))
        )
        after, logits = last_streams(head, rows)
        hook.remove()
        chain.append(logits[:, -1])
        before, rows = torch.cat([before, after[:, -1:]], 1), [*rows, int(chain[-1].argmax())]
    drafter_dump.write_case(out, {"logits": chain[0], "chain_logits": torch.cat(chain)}, tokens, ANCHOR, [])


def flash_next(peers: Path, out: Path, seed: int) -> None:
    """transformers' layer, with every entry in its budget, is given the pairs from the second token on."""
    out.mkdir()
    c, tokens = Checkpoint(out, seed, peers), prompt(seed)
    qwen4_exp.flash_next(c)
    before, head, text = last_streams(load_exact(c), tokens)[0], copy.copy(c), c.config["text_config"]
    alone = {
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "ple_layer_ids": [],
        "indexer_budget": 512,
    }
    head.config = c.config | {"text_config": text | alone}
    embed = f"{qwen4_exp.PREFIX}.embed_tokens.weight"
    head.exact = {name: c.exact[name] for name in (embed, "lm_head.weight")}
    for name in c.exact:
        if name.startswith(("mtp.layers.", "mtp.hyper")):
            head.exact[qwen4_exp.PREFIX + name.removeprefix("mtp")] = c.exact[name]
    model = load_exact(head)

    def project(part: str, x: Tensor) -> Tensor:
        gains = 1 + c.exact[f"mtp.pre_fc_norm_{part}.weight"].view(-1, HIDDEN)
        normed = F.rms_norm(x.unflatten(-1, (-1, HIDDEN)), (HIDDEN,), eps=text["rms_norm_eps"]) * gains
        return F.linear(normed, c.exact[f"mtp.fc_{part}.weight"])

    def join(rows: list[int], streams: Tensor) -> Tensor:
        return (project("embedding", c.exact[embed][rows]) + project("hidden", streams)).flatten(-2)

    write_chain(out, model, join, before, tokens, [*tokens[1:], ANCHOR])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("peers", "tiny", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("seed", type=int, help="that of the tiny checkpoints")
    args = parser.parse_args()
    args.out.mkdir(parents=True)
    torch.set_grad_enabled(False)

    def dump(kind: str, target: str, name: str, seed: int, *more: str) -> None:
        tokens = ",".join(map(str, prompt(seed)))
        drafter_dump.main([kind, str(args.tiny / target), str(args.out / name), "--tokens", tokens, *more])

    for nth, (target, *more) in enumerate(
        [["qwen3"], ["qwen35", "--window", "6"], ["gemma4", "--block-size", "16"]]
    ):
        seed = 3 * args.seed + nth
        dump("dflash", target, f"dflash-{target}", seed, "--seed", str(seed), *more)
    relatives = {
        "dflash2": ["dflash2", "qwen3", "--window", "6"],
        "dspark": ["dspark", "qwen3", "--window", "12"],
        "dspark-unshifted": ["dspark", "qwen35", "--unshifted"],
    }
    for name, (kind, target, *more) in relatives.items():
        dump(kind, target, name, args.seed, "--seed", str(args.seed), *more)
    np.save(
        args.out / "state.npy", np.random.default_rng(args.seed).standard_normal(HIDDEN, dtype=np.float32)
    )
    dump("mtp", "qwen35", "mtp-qwen35", args.seed)
    dump("mtp", "qwen35-moe", "mtp-qwen35-moe", args.seed + 1, "--hidden-init", str(args.out / "state.npy"))
    dump("mtp", "glm4-moe", "mtp-glm4", args.seed + 2)
    dump("mtp", "glm4-moe-lite", "mtp-glm4-lite", args.seed + 3)
    assistant(args.tiny, args.out / "assistant", args.seed)
    deepseek(args.peers, args.out / "deepseek", args.seed)
    flash_next(args.peers, args.out / "mtp-flash-next", args.seed)

    targets = {"dflash-qwen35": "qwen35"} | {name: words[1] for name, words in relatives.items()}
    files = [
        *(
            (args.out / name / "drafter", "f32", name, ["--target-model-dir", str(args.tiny / target)])
            for name, target in targets.items()
        ),
        (args.out / "assistant/drafter", "f32", "assistant", []),
        (args.tiny / "deepseek4", "auto", "deepseek", ["--mtp"]),
    ]
    jobs = [
        (args.peers, folder, kind, args.out / case / "peer.gguf", *more) for folder, kind, case, more in files
    ]
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        pool.starmap(llama_converter.convert, jobs, chunksize=1)


if __name__ == "__main__":
    main()
