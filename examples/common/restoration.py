"""The image restoration task, and the base classes of its data and models. Images are (H, W, C), with values in [0, 1]."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure

from seqlab import SeqlabError
from seqlab.bounds import Count
from seqlab.data.base import SPLITS, Data
from seqlab.data.image_files import open_image
from seqlab.data.stream import Batch, Indices
from seqlab.data.tensor_data import Examples, TensorData
from seqlab.models.base import Standalone
from seqlab.tasks.base import Loss, Metrics, Scores, Task
from seqlab.tasks.metrics import Rows

from common.layers import to_channels_first
from common.shapes import SHAPE_NAMES, draw_shapes

MAX_PIXELS = 16_000_000
SYNTHETIC_SCENE_SIZE = 96
SYNTHETIC_SCENE_COUNTS = {"train": 64, "val": 4, "test": 4}


def read_image(path: Path | str, mode: str | None = "L") -> Tensor:
    """Return the image as (H, W, C) uint8, in this Pillow `mode`. None means "L" for a grey image, and else "RGB"."""
    image = open_image(Path(path))
    if image.mode.startswith("I;16"):  # A sensor may use any part of the 16-bit range, so the scale is unknown.
        raise SeqlabError(f"{path} has 16 bits per pixel, but the network expects 8. Scale its values to 0-255.")
    pixel_count = image.width * image.height
    if pixel_count > MAX_PIXELS:
        raise SeqlabError(f"{path} has {pixel_count:,} pixels, but the limit is {MAX_PIXELS:,}. Split it into tiles.")
    if mode is None:
        mode = "L" if image.mode in ("1", "L") else "RGB"
    return torch.from_numpy(np.atleast_3d(np.array(image.convert(mode))))


def to_pil_image(pixels: Tensor) -> Image.Image:
    """Clamp (H, W, C) `pixels` to [0, 1], and convert them to an 8-bit image."""
    pixel_bytes = (255 * pixels.clamp(0, 1)).round().byte()
    return Image.fromarray(pixel_bytes.squeeze(2).cpu().numpy())


def sample_crop(scene: Tensor, size: int, rng: np.random.Generator) -> Tensor:
    """Return a random (size, size, C) crop of `scene`, randomly rotated by a multiple of 90 degrees and flipped."""
    height, width, _ = scene.shape
    top = rng.integers(height - size + 1)
    left = rng.integers(width - size + 1)
    crop = scene[top : top + size, left : left + size]
    crop = crop.rot90(int(rng.integers(4)))
    if rng.integers(2):
        crop = crop.flip(1)
    return crop


@dataclass
class ImageBatch(Batch):
    degraded: Tensor  # (B, H, W, C)
    clean: Tensor  # (B, H, W, 1)
    indices: Tensor  # (B,) each scene's index in its split


@dataclass(kw_only=True, eq=False)
class Scenes(TensorData):
    """A data module of clean images (scenes), which it degrades as it builds each batch.

    The target is a scene's first channel. Training uses random crops, and evaluation uses whole scenes.
    """

    folder: str | None  # The data set's directory. None selects synthetic scenes.
    crop: Count

    path_settings = ("folder",)
    training_settings = (*TensorData.training_settings, "crop")
    degradation_settings: ClassVar[tuple[str, ...]]  # The settings that `degrade_scene` reads.
    channels: ClassVar[int]
    metadata_keys = ("channels",)

    @abstractmethod
    def read_scenes(self, directory: Path, split: str) -> list[Tensor]:
        """Return the scenes of `split`, each as (H, W, channels) uint8."""

    @abstractmethod
    def degrade_scene(self, scene: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return the network's input and its target. `scene` has values in [0, 1]."""

    @property
    def synthetic(self) -> bool:
        return self.folder is None

    def generate_scenes(self, split: str) -> list[Tensor]:
        """Return synthetic scenes, in which all channels are equal."""
        rng = np.random.default_rng(SPLITS.index(split))
        scenes = []
        for _ in range(SYNTHETIC_SCENE_COUNTS[split]):
            image = draw_shapes(list(SHAPE_NAMES) * 3, SYNTHETIC_SCENE_SIZE, rng)
            scenes.append(torch.from_numpy(image).repeat(1, 1, self.channels))
        return scenes

    def read(self, split: str) -> Examples:
        """Return each scene of `split` with the seed of its degradation in evaluation."""
        scenes = self.generate_scenes(split) if self.synthetic else self.read_scenes(Path(self.folder), split)
        if not scenes:
            raise SeqlabError(f"data.folder={self.folder} has too few images: the split {split!r} would be empty.")
        if split == "train":
            min_side = min(min(scene.shape[:2]) for scene in scenes)
            if self.crop > min_side:
                raise SeqlabError(
                    f"data.crop={self.crop} exceeds the shortest side of a training image. Set it to at most {min_side}."
                )
        examples = []
        for index, scene in enumerate(scenes):
            seed = torch.tensor([SPLITS.index(split), index])
            examples.append((scene, seed))
        return examples

    def metadata(self) -> dict[str, int]:
        return {"channels": self.channels}

    def collate(self, indices: Indices) -> ImageBatch:
        """Build a training batch of random crops, each with a new degradation."""
        rng = np.random.default_rng(np.random.randint(2**31))
        inputs = []
        targets = []
        for index in indices:
            scene, _ = self.examples["train"][index]
            degraded, clean = self.degrade_scene(sample_crop(scene, self.crop, rng) / 255, rng)
            inputs.append(degraded)
            targets.append(clean)
        return ImageBatch(torch.stack(inputs), torch.stack(targets), torch.from_numpy(indices))

    def plan_scoring(self, split: str) -> list[Indices]:
        """Return evaluation batches of one scene each, because the scenes differ in size."""
        return list(np.arange(self.count(split))[:, None])

    def gather(self, split: str, indices: Indices) -> ImageBatch:
        """Build an evaluation batch of one whole scene. Its seed is fixed, so every run gets the same degradation."""
        scene, seed = self.examples[split][indices.item()]
        degraded, clean = self.degrade_scene(scene / 255, np.random.default_rng(seed.tolist()))
        return ImageBatch(degraded[None], clean[None], torch.from_numpy(indices))

    def scored_digest(self, split: str) -> str:
        """Append the degradation settings to the hash of `split`, since scores are comparable only if both are equal."""
        digest = super().scored_digest(split)
        for name in self.degradation_settings:
            digest += f"|{getattr(self, name)}"
        return digest


@dataclass(frozen=True, kw_only=True)
class Restorer(Standalone):
    """The config of a network that predicts a (B, H, W, 1) residual, to be added to its input's first channel."""

    @property
    def output_width(self) -> int:
        return 1


class Restoration(Task):
    metrics: ClassVar[Metrics] = {"psnr": "higher", "ssim": "higher", "loss": "lower"}
    metric_ranges: ClassVar = {"ssim": (-1.0, 1.0), "loss": (0.0, float("inf"))}
    models = (Restorer,)

    def __init__(self, model: Restorer, channels: int) -> None:
        super().__init__()
        self.network = model.network(channels)

    def forward(self, degraded: Tensor) -> Tensor:
        # The scaling gives the network inputs of about unit variance, and makes the initial residual small.
        residual = self.network(4 * degraded - 2).float() / 16
        return degraded[..., :1] + residual

    def loss(self, batch: ImageBatch) -> Loss:
        squared_errors = F.mse_loss(self(batch.degraded), batch.clean, reduction="none")
        total = squared_errors.mean(dim=(1, 2, 3)).sum()
        return Loss(objective=100 * total, reported=total)  # Unscaled gradients would be close to Adam's epsilon.

    def start_scoring(self, data: Data, split: str) -> None:
        self.rows = Rows(3, self.device)

    def score(self, batch: ImageBatch) -> None:
        restored = to_channels_first(self(batch.degraded).clamp(0, 1))
        clean = to_channels_first(batch.clean)
        psnr = peak_signal_noise_ratio(restored, clean, data_range=1.0)
        ssim = structural_similarity_index_measure(restored, clean, data_range=1.0)
        loss = F.mse_loss(restored, clean)
        self.rows.update(batch.indices, torch.stack([psnr, ssim, loss])[None])

    def finish_scoring(self) -> Scores:
        rows = self.rows.compute()["rows"]
        psnr, ssim, loss = rows.T
        return Scores.of_means({"psnr": psnr, "ssim": ssim, "loss": loss}, predictions=rows)

    def restore_image(self, degraded: Tensor) -> Tensor:
        """Restore one (H, W, C) image in evaluation mode, and return it as (H, W, 1) on the CPU."""
        with self.evaluating():
            return self(degraded[None].to(self.device))[0].cpu()
