"""Images as point clouds. Each point is a foreground pixel's column, row and brightness."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.bounds import Count
from seqlab.tasks.classification.images import Images

from common.shapes import Shapes

MAX_BACKGROUND_BRIGHTNESS = 16


@dataclass(kw_only=True, eq=False)
class Points(Images):
    points: Count

    model_inputs = ("points",)

    def fit(self, inputs: NDArray[Any]) -> dict[str, Any]:
        return self.fitted | {"features": 3, "patch": 1}

    def vectors(self, inputs: NDArray[Any]) -> Tensor:
        """Convert (B, H, W, C) images to (B, points, 3) clouds, with positions in [-3, 3] and brightness in [-1, 1].

        The points are the first foreground pixels in one fixed random order. If there are too few, background pixels
        follow.
        """
        _, height, width, _ = inputs.shape
        pixel_order = torch.from_numpy(np.random.default_rng(0).permutation(height * width))
        brightness = torch.tensor(inputs, dtype=torch.float32).mean(dim=3).flatten(1)[:, pixel_order]
        is_background = brightness <= MAX_BACKGROUND_BRIGHTNESS
        selected_indices = is_background.argsort(dim=1, stable=True)[:, : self.points]
        pixel_indices = pixel_order[selected_indices]
        columns = (pixel_indices % width + 0.5) / width
        rows = (pixel_indices // width + 0.5) / height
        return torch.stack([6 * columns - 3, 6 * rows - 3, brightness.gather(1, selected_indices) / 128 - 1], dim=-1)

    def unused_settings(self) -> list[str]:
        return ["patch"]

    def describe(self) -> str:
        """Replace the patch count in the base class's description with the point count."""
        description, _, _ = super().describe().rpartition(", in ")
        return f"{description}, as {self.lengths('train')[0]} points"


@dataclass(kw_only=True, eq=False)
class ShapePoints(Points, Shapes):
    """The synthetic shapes as point clouds."""
