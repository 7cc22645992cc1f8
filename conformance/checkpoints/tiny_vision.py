"""Writes small seeded checkpoints that see, with transformers' f32 passes over prompts with images.

OUT/pictures has the images. OUT/NAME has a checkpoint, and for `hf2q parity --against` the folders `one` and `two`,
whose `images.txt` names the prompt's images. `patches` has the processor's values for every image, and `chat.json`
a conversation with its prompt.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image

import reference_dump
from checkpoints import pictures
from checkpoints.families import fill
from checkpoints.families.checkpoint import Checkpoint

PROMPTS = {
    "one": ("Here is the pier: {} What do you see on it? Name every crate and goat.", ["grey.png"]),
    "two": ("Compare {} with the picture after it, {} and say what changed.", ["mirrored.png", "tiny.png"]),
}
FIRST, SECOND = ({"type": "image_url", "image_url": {"url": name}} for name in PROMPTS["two"][1])
CALL = {"id": "call", "type": "function", "function": {"name": "look", "arguments": {}}}
TOOL = {"name": "look", "description": "Takes a picture.", "parameters": {"type": "object", "properties": {}}}
CHAT: dict[str, Any] = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {
            "role": "user",
            "content": [{"type": "text", "text": "Was: "}, FIRST, {"type": "text", "text": " Now?"}],
        },
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call", "content": [{"type": "text", "text": "Taken."}, SECOND]},
    ],
}
# What each family's template writes for an image.
IN_TEMPLATES = ["<|vision_start|><|image_pad|><|vision_end|>", "<|image|>", "<start_of_image>", "[IMG]"]
# Only Qwen's templates show a tool's images, so elsewhere the user shows the second one.
WITHOUT_TOOL = {
    "messages": [
        CHAT["messages"][0],
        {"role": "assistant", "content": "No."},
        {"role": "user", "content": [SECOND]},
    ]
}


def load(c: Checkpoint) -> torch.nn.Module:
    model, account = transformers.AutoModelForImageTextToText.from_pretrained(
        c.out, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    c.require_names(account)
    loaded: torch.nn.Module = model.eval()
    return loaded


def processed(c: Checkpoint, images: list[Image]) -> tuple[dict[str, Any], list[str]]:
    """The model's inputs, and each image's tokens as its family's processor writes them."""
    if c.config["model_type"] in ("gemma3", "mistral3"):
        whole = transformers.AutoProcessor.from_pretrained(c.out)
        is_gemma = c.config["model_type"] == "gemma3"
        cell = {} if is_gemma else {"patch_size": whole.patch_size * whole.spatial_merge_size}
        inputs = dict(whole.image_processor(images=images, return_tensors="pt", **cell))
        runs = [whole.replace_image_token(inputs, nth) for nth in range(len(images))]
        inputs.pop("num_crops", None)
        return inputs, runs
    inputs = dict(transformers.AutoImageProcessor.from_pretrained(c.out)(images=images, return_tensors="pt"))
    if "image_grid_thw" in inputs:
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        return inputs, [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in counts]
    counts = inputs.pop("num_soft_tokens_per_image")
    return inputs, [f"<|image>{'<|image|>' * int(count)}<image|>" for count in counts]


def write_chat(c: Checkpoint, runs: list[str]) -> None:
    """A conversation whose images are those of the prompt `two`, and its tokens."""
    model_type = c.config["model_type"]
    chat = CHAT if model_type.startswith("qwen") else CHAT | WITHOUT_TOOL
    if model_type == "gemma3":
        chat = WITHOUT_TOOL
    # As transformers' processors do, before they render it.
    messages = json.loads(json.dumps(chat["messages"]).replace('"type": "image_url"', '"type": "image"'))
    text = transformers.AutoTokenizer.from_pretrained(c.out).apply_chat_template(
        messages, tools=chat.get("tools"), add_generation_prompt=True, tokenize=False
    )
    stretches = re.split("|".join(map(re.escape, IN_TEMPLATES)), text)
    whole = "".join(stretch + run for stretch, run in zip(stretches, [*runs, ""], strict=True))
    c.write_json(
        "chat.json", {"request": chat, "tokens": c.tokenizer.encode(whole, add_special_tokens=False).ids}
    )


def dump(c: Checkpoint, model: torch.nn.Module, text: str, inputs: dict[str, Any], out: Path) -> None:
    tokens = c.tokenizer.encode(text).ids
    is_image = torch.tensor([tokens]) == model.config.image_token_id
    if c.config["model_type"] != "mistral3":
        inputs["token_type_ids" if c.config["model_type"] == "gemma3" else "mm_token_type_ids"] = (
            is_image.long()
        )
    with model.register_forward_pre_hook(lambda _, args, named: (args, named | inputs), with_kwargs=True):
        reference_dump.dump(model, tokens, out)


def write(c: Checkpoint, family: str, folder: Path, with_patches: bool) -> None:
    c.out.mkdir()
    fill(c, family)
    c.write()
    model = load(c)

    def process(names: list[str]) -> tuple[dict[str, Any], list[str]]:
        return processed(c, [pictures.opened(folder / name) for name in names])

    for prompt, (text, names) in PROMPTS.items():
        inputs, runs = process(names)
        dump(c, model, text.format(*runs), inputs, c.out / prompt)
        (c.out / prompt / "images.txt").write_text("\n".join(names), encoding="utf-8")
    if with_patches:
        write_chat(c, process(PROMPTS["two"][1])[1])
        (c.out / "patches").mkdir()
        for path in folder.iterdir():
            np.save(
                c.out / "patches" / f"{path.name}.npy",
                pictures.patches(process([path.name])[0], c.config).numpy(),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("variants", nargs="+", type=Path, metavar="FAMILY/NAME")
    parser.add_argument(
        "--patches", nargs="*", default=[], metavar="NAME", help="these get `patches` and `chat.json`"
    )
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # The reference then does not depend on the count of cores.
    torch.set_num_threads(1)
    pictures.write_all(args.out / "pictures")
    for variant in args.variants:
        c = Checkpoint(args.out / variant.name, 0, args.peers)
        write(c, variant.parent.name, args.out / "pictures", variant.name in args.patches)


if __name__ == "__main__":
    main()
