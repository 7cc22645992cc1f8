#!/usr/bin/env python3
"""Trains a small Qwen3.5-type model with its MTP head, and a DFlash drafter for it, in a few minutes on a GPU.

    pip install torch tokenizers safetensors
    python train_drafters.py trained
    hf2q bench trained/target --draft trained/dflash --prompts trained/prompts.json --block-sizes 8,12,16

Random drafters accept nothing, so these show what speculation does when drafts are good.
"""

import argparse
import json
import math
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional as F

from training import networks, text
from training.networks import BLOCK, Network

LENGTH = 1024
LINKS = 3
ANCHORS = 48
SHARD_BYTES = 15 << 20


def target_loss(target: Network, tokens: Tensor) -> Tensor:
    """The model's own loss, and that of each link of its head's chain."""
    states = networks.trunk(target, tokens[:, :LENGTH])[0]
    losses = []
    for link in range(LINKS + 1):
        if link:
            states = networks.mtp(target, tokens[:, link:][:, :LENGTH], states)
        wanted = tokens[:, link + 1 :][:, :LENGTH]
        losses.append(F.cross_entropy(networks.logits(target, states).flatten(0, 1), wanted.flatten()))
    return losses[0] + sum(losses[1:]) / LINKS


def drafter_loss(drafter: Network, target: Network, mask: int, tokens: Tensor) -> Tensor:
    """A draft counts only if all before it are right, so the first ones weigh most."""
    with torch.no_grad():
        features = networks.trunk(target, tokens[:, :LENGTH])[1]
    anchors, places = (
        torch.randint(1, LENGTH, (ANCHORS,), device=tokens.device),
        torch.arange(BLOCK, device=tokens.device),
    )
    blocks = tokens[:, anchors[:, None] + places]
    x = networks.embed(target, blocks.masked_fill(places > 0, mask).flatten(1))
    logits = networks.logits(target, networks.dflash(drafter, x, features, anchors))
    losses = F.cross_entropy(logits.flatten(0, 1), blocks.flatten(), reduction="none").view(-1, BLOCK)
    weights = (-places[1:] / 7).exp()
    return (losses[:, 1:] @ weights).mean() / weights.sum()


def train(net: Network, loss: Callable[[Tensor], Tensor], corpus: Tensor, rows: int, seconds: float) -> None:
    def step_loss() -> Tensor:
        starts = torch.randint(len(corpus) - LENGTH - BLOCK, (rows, 1), device=corpus.device)
        with torch.autocast(corpus.device.type, torch.bfloat16, enabled=corpus.is_cuda):
            return loss(corpus[starts + torch.arange(LENGTH + BLOCK, device=corpus.device)])

    # The first pass makes the tensors.
    step_loss()
    tensors = list(net.tensors.values())
    optimizer = torch.optim.AdamW(tensors, betas=(0.9, 0.95), weight_decay=0.0, fused=corpus.is_cuda)
    start, steps, shown = time.monotonic(), 0, 0
    while (done := (time.monotonic() - start) / seconds) < 1:
        steps += 1
        optimizer.param_groups[0]["lr"] = 2e-3 * min(1, steps / 40) * math.cos(math.pi / 2 * done**2)
        optimizer.zero_grad()
        (value := step_loss()).backward()
        torch.nn.utils.clip_grad_norm_(tensors, 1.0)
        optimizer.step()
        if done * 10 >= shown:
            print(f"step {steps}: loss {value.item():.3f}", flush=True)
            shown += 1
    for tensor in tensors:
        tensor.requires_grad_(False)


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def save(net: Network, config: object, folder: Path) -> None:
    write_json(folder / "config.json", config)
    shards: list[dict[str, Tensor]] = [{}]
    for name, tensor in net.tensors.items():
        if sum(2 * held.numel() for held in (*shards[-1].values(), tensor)) > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor.bfloat16().cpu()
    homes = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        homes.update(dict.fromkeys(shard, file))
    if shards[1:]:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="gets target/, dflash/ and the held-out prompts.json")
    parser.add_argument("--seconds", type=float, default=150, help="three fifths of it go to the model")
    parser.add_argument("--rows", type=int, default=16, help=f"sequences of {LENGTH} tokens in a step")
    parser.add_argument("--documents", type=int, default=60000)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("high")
    device = "cuda" if torch.cuda.is_available() else "cpu"

    documents = text.documents(0, args.documents)
    tokenizer = text.train_tokenizer(documents[:2000])
    corpus = torch.tensor(
        [id_ for each in tokenizer.encode_batch_fast(documents) for id_ in each.ids], device=device
    )
    end, mask = (tokenizer.token_to_id(token) for token in (text.END, text.MASK))

    target, drafter = Network(device, 1.0), Network(device, 0.0)
    train(target, lambda tokens: target_loss(target, tokens), corpus, args.rows, 0.6 * args.seconds)
    save(target, networks.target_config(end), args.out / "target")
    tokenizer.save(str(args.out / "target/tokenizer.json"))
    write_json(args.out / "target/tokenizer_config.json", {"eos_token": text.END})
    write_json(args.out / "prompts.json", text.held_out(1))
    train(
        drafter,
        lambda tokens: drafter_loss(drafter, target, mask, tokens),
        corpus,
        args.rows,
        0.4 * args.seconds,
    )
    save(drafter, networks.drafter_config(mask), args.out / "dflash")


if __name__ == "__main__":
    main()
