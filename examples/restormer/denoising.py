"""Denoising of grey photographs with additive Gaussian noise, as in Zhang et al. 2017 (DnCNN).

The images come from the Berkeley segmentation set (Martin et al. 2001), which is free for non-commercial research.
As in published scores, the noise is not clipped, and PSNR is the mean over the images.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from seqlab import SeqlabError
from seqlab.bounds import Positive

from common.restoration import Restoration, Scenes, read_image, to_pil_image

TRAIN400 = "TrainingCodes/DnCNN_TrainingCodes_v1.0/data/Train400"
BSD68 = "testsets/BSD68"
SPLIT_DIRECTORIES = {"train": TRAIN400, "val": TRAIN400, "test": BSD68}
VAL_IMAGE_COUNT = 16  # The validation split is the end of Train400.


@dataclass(kw_only=True, eq=False)
class NoisyImages(Scenes):
    sigma: Positive

    channels = 1
    degradation_settings = ("sigma",)

    def read_scenes(self, directory: Path, split: str) -> list[Tensor]:
        split_directory = directory / SPLIT_DIRECTORIES[split]
        paths = sorted(split_directory.glob("*.png"))
        if not paths:
            raise SeqlabError(
                f"{split_directory} has no PNG files. Run: git clone https://github.com/cszn/DnCNN {directory}"
            )
        if split == "train":
            paths = paths[:-VAL_IMAGE_COUNT]
        elif split == "val":
            paths = paths[-VAL_IMAGE_COUNT:]
        return [read_image(path) for path in paths]

    def degrade_scene(self, scene: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        noise = torch.from_numpy(rng.standard_normal(scene.shape, np.float32))
        return scene + self.sigma / 255 * noise, scene


class Denoising(Restoration):
    run_methods = ("denoise",)

    def denoise(self, path: Path | str) -> Image.Image:
        """Denoise the image at `path`, assuming the noise level of training. Colour channels are denoised separately."""
        image = read_image(path, mode=None) / 255
        channels = [self.restore_image(channel) for channel in image.split(1, dim=2)]
        return to_pil_image(torch.cat(channels, dim=2))
