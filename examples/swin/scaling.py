"""Time the forward pass of Swin and ViT on one image of each size, both with patches of 4 × 4 pixels."""

import timeit
from dataclasses import replace
from pathlib import Path

import torch

import seqlab
from seqlab.layout import Layout
from seqlab.tasks.base import Task

PATCH_SIZE = 4
IMAGE_SIZES = (32, 64, 128, 256, 512)
COMMON_OVERRIDES = [f"code={Path(__file__).parent}", "data=shapes", f"data.patch={PATCH_SIZE}"]
MODEL_OVERRIDES = {
    "Swin": ["model=swin"],
    "ViT": ["model=vit", "model.width=80", "model.ff_width=208", "model.max_positions=16384"],
}


def measure_milliseconds(task: Task, image_size: int) -> float:
    """Return the minimum time of five forward passes on a random image of `image_size` × `image_size` pixels."""
    grid_size = image_size // PATCH_SIZE
    patches = torch.randn(grid_size**2, PATCH_SIZE**2)
    layout = replace(Layout.uniform(1, len(patches), patches.device), grid=(grid_size, grid_size))
    with task.evaluating():
        return 1000 * min(timeit.repeat(lambda: task(patches, layout), number=1, repeat=5))


def main() -> None:
    header = ["pixels a side"]
    tasks = []
    for name, overrides in MODEL_OVERRIDES.items():
        task, _ = seqlab.build([*COMMON_OVERRIDES, *overrides])
        tasks.append(task)
        header.append(f"{name} (ms)")
    print(*header, sep="\t")
    for image_size in IMAGE_SIZES:
        cells = [f"{measure_milliseconds(task, image_size):.1f}" for task in tasks]
        print(image_size, *cells, sep="\t")


if __name__ == "__main__":
    main()
