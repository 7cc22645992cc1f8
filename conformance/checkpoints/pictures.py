"""Pictures of every shape and kind, and what a processor makes of them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_utils import load_image

SHAPES = {
    "square": (640, 640),
    "wide": (1900, 211),
    "tall": (130, 1777),
    "tiny": (3, 2),
    "line": (3000, 16),
    "large": (8000, 6000),
}
ORIENTATION = 0x0112


def drawn(width: int, height: int) -> Image.Image:
    """A ramp, fine stripes and hard edges, which between them show any fault in a filter."""
    y, x = np.ogrid[:height, :width]
    channels = (x * 255 // width + 0 * y, (x * y // 7 + 3 * y) % 256, (x // 11 + y // 5) % 2 * 255)
    return Image.fromarray(np.stack([channel.astype(np.uint8) for channel in channels], -1))


def write_all(folder: Path) -> None:
    folder.mkdir(parents=True)
    for name, (width, height) in SHAPES.items():
        drawn(width, height).save(folder / f"{name}.png", compress_level=1)
    plain = drawn(301, 203)
    faded = plain.copy()
    faded.putalpha(plain.getchannel(0))
    faded.save(folder / "transparent.png")
    faded.save(folder / "transparent.webp", lossless=True)
    plain.convert("L").save(folder / "grey.png")
    plain.quantize(64).save(
        folder / "animated.gif", transparency=3, save_all=True, append_images=[plain.rotate(9)]
    )
    plain.save(folder / "lossy.webp")
    plain.save(folder / "photo.jpg", progressive=True)
    plain.convert("L").save(folder / "grey.jpg")
    plain.convert("CMYK").save(folder / "cmyk.jpg")
    for orientation, name in ((3, "upturned.webp"), (5, "mirrored.png"), (6, "turned.jpg")):
        tags = Image.Exif()
        tags[ORIENTATION] = orientation
        plain.save(folder / name, exif=tags, lossless=True)
    Image.fromarray(np.asarray(plain.convert("L")).astype(np.uint16) * 257).save(folder / "deep.png")


def opened(path: Path) -> Image.Image:
    """Upright, and over white. Pillow would cut 16 bits to the lowest 8, so they are scaled here."""
    image: Image.Image = Image.open(path)
    if image.mode == "I;16":
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    shown = Image.alpha_composite(white, image.convert("RGBA")) if image.has_transparency_data else image
    upright: Image.Image = load_image(shown)
    return upright


def patches(inputs: dict[str, Any], config: dict[str, Any]) -> torch.Tensor:
    """One image's values as its tower reads them, in the layout of `hf2q parity --dump`."""
    values: torch.Tensor = inputs["pixel_values"]
    if "image_grid_thw" in inputs:
        return values.reshape(-1, 3, 2, 256)[:, :, 0].flatten(1)
    if values.dim() == 4:
        patch, merge = config["vision_config"]["patch_size"], config.get("spatial_merge_size", 4)
        cut = values.reshape(3, -1, merge, patch, values.shape[-1] // (merge * patch), merge, patch)
        return cut.permute(1, 4, 2, 5, 0, 3, 6).reshape(-1, 3 * patch * patch)
    columns, rows = (inputs["image_position_ids"][0].amax(0) + 1).tolist()
    if config["model_type"] == "gemma4_unified":
        return values[0, : rows * columns].unflatten(1, (-1, 3)).transpose(1, 2).flatten(1)
    cells = values[0, : rows * columns].reshape(rows // 3, 3, columns // 3, 3, 256, 3)
    return 2 * cells.permute(0, 2, 1, 3, 5, 4).reshape(-1, 768) - 1
