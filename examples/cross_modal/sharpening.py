"""Super-resolution of a thermal image, guided by a visible image that is misaligned with it.

The pairs are RoadScene's (Xu et al. 2020), which were cropped from FLIR's thermal data set. It names no licence, and
asks to be cited. They are aligned, so the low resolution and the displacement are both simulated.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from seqlab import SeqlabError
from seqlab.bounds import Count, Whole

from common.layers import to_channels_first, to_channels_last
from common.restoration import Restoration, Scenes, read_image, to_pil_image

# Consecutive files may show the same street, so whole groups of them are assigned to the splits, in this cycle.
GROUP_SIZE = 8
SPLIT_CYCLE = ("train", "train", "test", "train", "train", "val", "train")
FIRST_TRAIN_ONLY_FILE = "FLIR_08865"  # From this file on, stills and video frames show the same locations.
MARGIN = 8  # Pixels cropped from every side, so that the targets do not depend on data.displacement.


def resize_image(image: Tensor, size: tuple[int, int], mode: str) -> Tensor:
    return to_channels_last(F.interpolate(to_channels_first(image)[None], size, mode=mode)[0])


def blur_image(image: Tensor) -> Tensor:
    """Apply a 3 × 3 box filter."""
    return to_channels_last(F.avg_pool2d(to_channels_first(image), 3, 1, 1, count_include_pad=False))


def build_network_input(coarse_thermal: Tensor, visible: Tensor) -> Tensor:
    """Return two channels: `coarse_thermal` upsampled, and the detail of `visible` that is finer than its pixels.

    An edge may have any strength and sign in the other sensor. So, as in a guided filter (He et al. 2010), the detail
    is scaled by the slope of a local regression of one coarse image on the other.
    """
    size = visible.shape[:2]
    coarse_visible = resize_image(visible, coarse_thermal.shape[:2], "area")
    centred_thermal = coarse_thermal - blur_image(coarse_thermal)
    centred_visible = coarse_visible - blur_image(coarse_visible)
    covariance = blur_image(centred_thermal * centred_visible)
    variance = blur_image(centred_visible.square())
    slopes = resize_image(covariance / (variance + 1e-4), size, "bicubic")
    detail = slopes * (visible - resize_image(coarse_visible, size, "bicubic"))
    return torch.cat([resize_image(coarse_thermal, size, "bicubic"), 0.5 + 4 * detail], dim=2)


def read_pair(thermal_path: Path, visible_path: Path) -> Tensor:
    """Return the two images as the channels of one (H, W, 2) scene."""
    thermal = read_image(thermal_path)
    visible = read_image(visible_path)
    if thermal.shape != visible.shape:
        raise SeqlabError(
            f"{thermal_path} has the shape {tuple(thermal.shape)}, but {visible_path} has {tuple(visible.shape)}. "
            "The images of a pair must have the same size."
        )
    return torch.cat([thermal, visible], dim=2)


def assign_split(path: Path, index: int) -> str:
    """Return the split of the file at `path`, which has this `index` among the sorted files."""
    if path.stem >= FIRST_TRAIN_ONLY_FILE:
        return "train"
    return SPLIT_CYCLE[index // GROUP_SIZE % len(SPLIT_CYCLE)]


@dataclass(kw_only=True, eq=False)
class RoadScene(Scenes):
    scale: Count
    displacement: Whole

    channels = 2
    degradation_settings = ("scale", "displacement")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.displacement > MARGIN:
            raise SeqlabError(f"data.displacement={self.displacement} exceeds the margin. Set it to at most {MARGIN}.")
        min_crop = 2 * MARGIN + self.scale
        if self.crop < min_crop:
            raise SeqlabError(
                f"data.crop={self.crop} is too small for data.scale={self.scale}. Set it to at least {min_crop}."
            )

    def read_scenes(self, directory: Path, split: str) -> list[Tensor]:
        thermal_paths = sorted(directory.glob("cropinfrared/*.jpg"))
        if not thermal_paths:
            raise SeqlabError(
                f"data.folder={directory} has no files cropinfrared/*.jpg. "
                f"Run: git clone https://github.com/hanna-xu/RoadScene {directory}"
            )
        scenes = []
        for index, thermal_path in enumerate(thermal_paths):
            if assign_split(thermal_path, index) == split:
                scenes.append(read_pair(thermal_path, directory / "crop_LR_visible" / thermal_path.name))
        return scenes

    def degrade_scene(self, scene: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Downsample the thermal channel by `scale`, and shift the visible one by up to `displacement` pixels."""
        coarse_height = (scene.shape[0] - 2 * MARGIN) // self.scale
        coarse_width = (scene.shape[1] - 2 * MARGIN) // self.scale
        height = coarse_height * self.scale
        width = coarse_width * self.scale
        thermal = scene[MARGIN : MARGIN + height, MARGIN : MARGIN + width, :1]
        top, left = MARGIN + rng.integers(-self.displacement, self.displacement + 1, size=2)
        visible = scene[top : top + height, left : left + width, 1:]
        coarse_thermal = resize_image(thermal, (coarse_height, coarse_width), "area")
        return build_network_input(coarse_thermal, visible), thermal


class Sharpening(Restoration):
    run_methods = ("sharpen",)

    def sharpen(self, thermal: Path | str, visible: Path | str) -> Image.Image:
        """Upsample the image file `thermal` by data.scale, guided by `visible`, which must show the same view."""
        scale = self.data.scale
        coarse_thermal = read_image(thermal) / 255
        guide = read_image(visible) / 255
        coarse_height, coarse_width, _ = coarse_thermal.shape
        height_ratio = guide.shape[0] / coarse_height
        width_ratio = guide.shape[1] / coarse_width
        min_ratio, max_ratio = sorted([height_ratio, width_ratio])
        if min_ratio < scale or max_ratio > 1.05 * min_ratio:
            raise SeqlabError(
                f"{visible} must have the aspect ratio of {thermal}, and at least {scale} times its width and height. "
                f"It has {width_ratio:.2f} times the width and {height_ratio:.2f} times the height. "
                "Downsample or crop the thermal image."
            )
        guide = resize_image(guide, (scale * coarse_height, scale * coarse_width), "area")
        return to_pil_image(self.restore_image(build_network_input(coarse_thermal, guide)))
