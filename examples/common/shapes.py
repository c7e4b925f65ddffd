"""Synthetic images of geometric shapes, with which the image examples train without a download."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from seqlab.data.base import SPLITS
from seqlab.tasks.classification.data import Items
from seqlab.tasks.classification.images import Images

SHAPE_NAMES = ("ellipse", "rectangle", "line")  # Each is a method of ImageDraw.
IMAGE_SIZE = 28
IMAGES_PER_CLASS = {"train": 200, "val": 20, "test": 20}


def draw_shapes(shape_names: list[str], size: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Return a (size, size, 1) image with each of `shape_names` at a random position and grey level."""
    image = Image.new("L", (size, size))
    for shape_name in shape_names:
        top_left = rng.integers(size // 2, size=2)
        bottom_right = top_left + rng.integers(size // 3, size // 2, size=2)
        draw_shape = getattr(ImageDraw.Draw(image), shape_name)
        draw_shape([*top_left, *bottom_right], fill=int(rng.integers(96, 256)))
    return np.array(image)[..., None]


@dataclass(kw_only=True, eq=False)
class Shapes(Images):
    """A classification data set in which each image has one shape, and the label is the shape's name."""

    synthetic = True

    def checksums(self) -> dict[str, str]:
        return {}

    def read(self, split: str) -> Items:
        self.fitted.setdefault("shape", [IMAGE_SIZE, IMAGE_SIZE, 1])
        rng = np.random.default_rng(SPLITS.index(split))
        labels = list(SHAPE_NAMES) * IMAGES_PER_CLASS[split]
        images = [draw_shapes([label], IMAGE_SIZE, rng) for label in labels]
        return Items.of(np.stack(images), labels)
