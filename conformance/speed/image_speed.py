"""Times published towers in hf2q and in llama-server.

Each tower has random weights and stands before a tiny text model, so a request's time is that of its image.
"""

import argparse
import io
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from checkpoints import pictures
from checkpoints.families.checkpoint import Checkpoint, Config
from checkpoints.families.gemma4 import gemma4_vision
from checkpoints.families.qwen35 import qwen35_vl
from clients.image_client import ask_about
from clients.server_process import first_gpu, serving
from speed.cells import print_cell

LARGE = {"hidden_size": 1152, "intermediate_size": 4304}
GEMMA_POSITIONS = {"position_embedding_size": 10240}
GEMMA_LARGE = {"num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 72}
GEMMA_SMALL = {"num_hidden_layers": 16, "num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64}
# A family, its tower's settings, and an image that neither engine resizes.
TOWERS: dict[str, tuple[Callable[[Checkpoint], None], Config, tuple[int, int]]] = {
    "qwen35": (
        qwen35_vl,
        LARGE | {"depth": 27, "num_heads": 16, "num_position_embeddings": 2304},
        (640, 480),
    ),
    "gemma4-e": (
        partial(gemma4_vision, small=True),
        GEMMA_POSITIONS | GEMMA_SMALL | {"hidden_size": 768, "intermediate_size": 3072},
        (960, 672),
    ),
    "gemma4": (gemma4_vision, GEMMA_POSITIONS | LARGE | GEMMA_LARGE, (960, 672)),
}
GEMMA_TOKENS = 280
# The images that a GPU takes untimed, while it loads kernels and raises its clock.
GPU_WARM_UP = 10


def converted(args: argparse.Namespace, name: str, folder: Path) -> Path:
    (family, settings, _), c = TOWERS[name], Checkpoint(folder, 0, args.peers)
    family(c)
    c.config["vision_config"] |= settings
    c.write_json("config.json", c.config)
    model = folder / f"{name}.gguf"
    command = [args.hf2q, "convert", folder, "--random-weights", "--quant", "q8_0", "-o", model]
    subprocess.run(command, check=True, capture_output=True)
    return model


def png(size: tuple[int, int], nth: int) -> bytes:
    """No two are the same, so that no cache helps."""
    image, file = pictures.drawn(*size), io.BytesIO()
    image.putpixel((0, 0), (nth, 0, 0))
    image.save(file, "png")
    return file.getvalue()


def timed(url: str, image: bytes) -> tuple[float, int]:
    start = time.monotonic()
    # The servers differ in whether they ask Gemma to reason.
    tokens = ask_about(url, image, chat_template_kwargs={"enable_thinking": False})["usage"]["prompt_tokens"]
    return time.monotonic() - start, tokens


def measure(args: argparse.Namespace, name: str, model: Path) -> None:
    common = ["--threads", args.threads, "--mmproj", model.with_name(f"mmproj-{model.name}")]
    common += ["--image-max-tokens", GEMMA_TOKENS] if name.startswith("gemma") else []
    peer = [args.gpu_server or args.peers / "build/bin/llama-server", "-m", model, "-c", 2048]
    peer += ["--threads-batch", args.threads]
    peer += ["--device", first_gpu(args.gpu_server), "-ngl", 999] if args.gpu_server else ["--no-warmup"]
    with (
        serving(args.hf2q, "serve", model, "--device", "gpu" if args.gpu_server else "cpu", *common) as ours,
        serving(*peer, *common) as theirs,
    ):
        warming = GPU_WARM_UP if args.gpu_server else 0
        images = [png(TOWERS[name][2], nth) for nth in range(warming + args.rounds)]
        rounds = [(timed(ours, image), timed(theirs, image)) for image in images][warming:]
    (_, our_tokens), (_, their_tokens) = rounds[0]
    # The templates may differ by a line break.
    if abs(our_tokens - their_tokens) > 2:
        raise SystemExit(f"{name}: the prompts have {our_tokens} and {their_tokens} tokens")
    rates = [[1 / took for took, _ in sides] for sides in rounds]
    print_cell(f"images a second, {name}, against llama-server", 1.0, rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hf2q", type=Path)
    parser.add_argument("peers", type=Path)
    parser.add_argument("rounds", type=int)
    parser.add_argument("threads", type=int)
    parser.add_argument("towers", nargs="+", choices=TOWERS)
    parser.add_argument("--gpu-server", type=Path)
    args = parser.parse_args()
    for name in args.towers:
        with tempfile.TemporaryDirectory() as folder:
            measure(args, name, converted(args, name, Path(folder)))


if __name__ == "__main__":
    main()
