"""Images as sequences of patches, from a directory for each class or from IDX files."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from annotated_types import Ge, Le, Len
from einops import rearrange
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from seqlab.bounds import Count
from seqlab.data.image_files import MAX_16_BIT_VALUE, in_8_bits, open_image
from seqlab.data.overlap import compute_fingerprint
from seqlab.data.record import StoredRun
from seqlab.data.text import open_input
from seqlab.errors import SeqlabError
from seqlab.tasks.classification.data import FixedLengthData, Items
from seqlab.utils.files import compute_digest, compute_sha256

_MAX_BYTES = 8_000_000_000
_MAX_DEFAULT_SIZE = 64  # Images with a longer side are downscaled to this, unless `size` is set.
_NORMALIZATION_SAMPLE_SIZE = 10_000_000  # The mean and deviation are computed from about this many values.
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".jfif", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_IGNORED_SUFFIXES = (".txt", ".md", ".csv", ".json", ".xml", ".db", ".ini")
_SPLIT_NAME = re.compile("train(ing)?|val(id|idation)?|dev|test(ing)?")

Source = str | Annotated[list[str], Len(2, 2)] | None  # A directory, or the IDX files of the images and the labels.


class ImageShape(NamedTuple):
    height: int
    width: int
    channels: int


@dataclass(kw_only=True, eq=False)
class Images(FixedLengthData):
    """`fitted` has the `shape`, the `patch` size, the `mean` and `deviation`, and for 16-bit images the `brightest` value."""

    train: Source
    val: Source
    test: Source
    size: Count | None
    patch: Count | None
    bit_depth: Annotated[int, Ge(1), Le(16)] | None = None

    kind = "images"
    has_typed_labels = False
    path_settings = ("train", "val", "test")
    training_settings = (*FixedLengthData.training_settings, "size", "patch", "bit_depth")
    converts_to_8_bits_first = False  # In a run of format 1, 16-bit images are scaled by 65,535 and then hashed.

    def read(self, split: str) -> Items | None:
        source = getattr(self, split)
        if not source:
            return None
        if isinstance(source, list):
            return self._read_idx_files(*map(Path, source))
        return self._read_directory(Path(source))

    def _read_idx_files(self, images_path: Path, labels_path: Path) -> Items:
        pixels = _read_idx(images_path, axis_count=3)
        labels = _read_idx(labels_path, axis_count=1)
        if len(pixels) != len(labels):
            raise SeqlabError(f"{images_path} has {len(pixels):,} images but {labels_path} has {len(labels):,} labels.")
        items = Items.of(pixels, list(map(str, labels)))
        image_count, height, width = pixels.shape
        original_shape = ImageShape(height, width, channels=1)
        shape = self._resolve_shape({original_shape})
        if shape != original_shape:
            _check_byte_count((image_count, *shape), images_path)
            pixels = np.stack([_convert_to_array(Image.fromarray(image), shape) for image in pixels])
        return replace(items, inputs=pixels.reshape(-1, *shape))

    def _read_directory(self, directory: Path) -> Items:
        """Decode each image once, except those of 16 bits, whose scale is known only after all have been read."""
        paths = _list_image_paths(directory)
        original_shapes = set()
        fingerprints = []
        downscaled_images = {}
        max_16_bit_value = 0
        for path in paths:
            image = open_image(path)
            if self.converts_to_8_bits_first:
                image = in_8_bits(image)
            is_16_bit = image.mode.startswith("I;16")
            channels = 1 if is_16_bit or image.mode in ("1", "L") else 3
            original_shape = ImageShape(image.height, image.width, channels)
            original_shapes.add(original_shape)
            fingerprints.append(compute_fingerprint(image.tobytes()))
            if is_16_bit:
                max_16_bit_value = max(max_16_bit_value, int(np.asarray(image).max()))
                self._check_value_range(path, max_16_bit_value)
            else:
                downscaled_images[path] = self._downscale(image, original_shape, len(paths))
        if "shape" not in self.fitted and max_16_bit_value:  # A sensor may use only 8, 10 or 12 of the 16 bits.
            self.fitted["brightest"] = 2 ** (self.bit_depth or max_16_bit_value.bit_length()) - 1

        shape = self._resolve_shape(original_shapes)
        _check_byte_count((len(paths), *shape), f"{len(paths):,} images")
        arrays = []
        labels = []
        for path in paths:
            image = downscaled_images[path] if path in downscaled_images else self._open_in_8_bits(path)
            arrays.append(_convert_to_array(image, shape))
            labels.append(path.relative_to(directory).parts[0])
        return Items(np.stack(arrays), labels, np.array(fingerprints, np.uint64))

    def _check_value_range(self, path: Path, max_value: int) -> None:
        """Raise an error if `max_value`, of the 16-bit image at `path`, would be clipped."""
        limit = self.fitted.get("brightest", 2 ** (self.bit_depth or 16) - 1)
        if max_value > limit and self.validates_files:
            raise SeqlabError(
                f"{path} has the pixel value {max_value:,}, but training scales by {limit:,}. "
                f"Train with data.bit_depth={max_value.bit_length()}."
            )

    def _downscale(self, image: Image.Image, shape: ImageShape, image_count: int) -> Image.Image:
        """Resize `image` if its final size is already known, so that `image_count` such images fit in memory."""
        if "shape" in self.fitted:
            shape = ImageShape(*self.fitted["shape"])
        elif self.size or max(image.size) > _MAX_DEFAULT_SIZE:
            size = self.size or _MAX_DEFAULT_SIZE
            shape = ImageShape(size, size, shape.channels)
        _check_byte_count((image_count, *shape), f"{image_count:,} images")
        return _resize(image, shape)

    def _open_in_8_bits(self, path: Path) -> Image.Image:
        return in_8_bits(open_image(path), self.fitted.get("brightest", MAX_16_BIT_VALUE))

    def _resolve_shape(self, original_shapes: set[ImageShape]) -> ImageShape:
        """Return the shape that all images are resized to. The `original_shapes` of the training images decide it."""
        if "shape" not in self.fitted:
            heights, widths, channel_counts = map(set, zip(*original_shapes, strict=True))
            longest_side = max(heights | widths)
            if len(heights) == len(widths) == 1 and longest_side <= _MAX_DEFAULT_SIZE and not self.size:
                height, width = heights.pop(), widths.pop()
            else:
                height = width = self.size or min(longest_side, _MAX_DEFAULT_SIZE)
            self.fitted["shape"] = [height, width, max(channel_counts)]
        return ImageShape(*self.fitted["shape"])

    def parse_inputs(self, lines: Sequence[str]) -> NDArray[Any]:
        """Read the images whose paths are `lines`."""
        shape = ImageShape(*self.fitted["shape"])
        _check_byte_count((len(lines), *shape), f"{len(lines):,} images")
        return np.stack([_convert_to_array(self._open_in_8_bits(Path(line.strip())), shape) for line in lines])

    def fit(self, inputs: NDArray[Any]) -> dict[str, Any]:
        height, width, channels = self.fitted["shape"]
        patch = self.patch or max(min(7, height, width), max(height, width) // 8)
        sample = inputs[:: math.ceil(inputs.size / _NORMALIZATION_SAMPLE_SIZE)]
        return self.fitted | {
            "features": patch * patch * channels,
            "patch": patch,
            "mean": float(sample.mean()),
            "deviation": float(sample.std()) or 1.0,
        }

    def vectors(self, inputs: NDArray[Any]) -> Tensor:
        """Normalise the images `inputs` (B, H, W, C), and cut them into flattened patches (B, rows, columns, features)."""
        patch = self.fitted["patch"]
        height, width, _ = self.fitted["shape"]
        images = (torch.from_numpy(inputs.astype(np.float32)) - self.fitted["mean"]) / self.fitted["deviation"]
        images = F.pad(images, (0, 0, 0, -width % patch, 0, -height % patch))
        return rearrange(images, "b (rows h) (columns w) c -> b rows columns (h w c)", h=patch, w=patch)

    def checksums(self) -> dict[str, str]:
        if not self.train:
            raise SeqlabError(
                "data.train is not set. Use data.train=DIRECTORY or data.train=[images_file,labels_file]."
            )
        checksums = {}
        for split in self.path_settings:
            source = getattr(self, split)
            if source:
                checksums[split] = _compute_checksum(source)
        return checksums

    def convert_stored_run(self, stored: StoredRun) -> dict[str, Any]:
        return super().convert_stored_run(stored) | {"converts_to_8_bits_first": stored.rules == 1}

    def unused_settings(self) -> list[str]:
        return [] if "brightest" in self.fitted else ["bit_depth"]

    def get_resolved_settings(self) -> dict[str, Any]:
        return {"patch": self.fitted["patch"]}

    def describe(self) -> str:
        height, width, channels = self.fitted["shape"]
        patch = self.fitted["patch"]
        patches = f"{self.lengths('train')[0]} patches of {patch} × {patch}"
        colour = "grey" if channels == 1 else "colour"
        return f"{super().describe()}\nimages  {width} × {height}, {colour}, in {patches}"


def _read_idx(path: Path, axis_count: int) -> NDArray[np.uint8]:
    """Read an array of bytes with `axis_count` axes from an IDX file, the format of MNIST."""
    header_size = 4 + 4 * axis_count
    with open_input(path) as file:
        header = file.read(header_size)
        if header[:4] != bytes([0, 0, 8, axis_count]) or len(header) < header_size:
            kind = "images" if axis_count == 3 else "labels"
            raise SeqlabError(f"{path} is not an IDX file of {kind}. Give [images_file,labels_file], in that order.")
        shape = np.frombuffer(header[4:], ">u4").tolist()
        _check_byte_count(shape, path)
        content = file.read(math.prod(shape) + 1)
    if len(content) != math.prod(shape) or not content:
        raise SeqlabError(f"{path} does not hold the {shape[0]:,} items that its header declares. It may be truncated.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def _list_image_paths(directory: Path) -> list[Path]:
    """Return the sorted paths of the images in the subdirectories of `directory`, without hidden files."""
    if not directory.is_dir():
        raise SeqlabError(
            f"{directory} is not a directory. Give one with a subdirectory for each class, or [images_file,labels_file]."
        )
    paths = []
    class_names = set()
    for path in sorted(directory.glob("*/**/*")):
        parts = path.relative_to(directory).parts
        is_hidden = any(part.startswith((".", "__")) for part in parts)
        if is_hidden or not path.is_file() or path.suffix.lower() in _IGNORED_SUFFIXES:
            continue
        if path.suffix.lower() not in _IMAGE_SUFFIXES:
            raise SeqlabError(
                f"{path} is not in an image format that seqlab reads. Save it as PNG or JPEG, or move it."
            )
        paths.append(path)
        class_names.add(parts[0].casefold())
    if not paths:
        raise SeqlabError(
            f"{directory} has no images in a subdirectory for each class, such as {directory / 'cat' / '1.png'}."
        )
    if len(list(filter(_SPLIT_NAME.fullmatch, class_names))) > 1:
        raise SeqlabError(f"{directory} holds splits, not classes. Set data.train and data.test to its subdirectories.")
    return paths


def _compute_checksum(source: str | list[str]) -> str:
    if isinstance(source, list):
        return compute_digest([compute_sha256(Path(name)) for name in source])
    checksums = {}
    for path in _list_image_paths(Path(source)):
        checksums[path.relative_to(source).as_posix()] = compute_sha256(path)
    return compute_digest(checksums)


def _check_byte_count(shape: Sequence[int], description: Path | str) -> None:
    if math.prod(shape) > _MAX_BYTES:
        raise SeqlabError(f"The pixels of {description} exceed the limit of {_MAX_BYTES:,} bytes. Lower data.size.")


def _resize(image: Image.Image, shape: ImageShape) -> Image.Image:
    mode = "L" if shape.channels == 1 else "RGB"
    return image.convert(mode).resize((shape.width, shape.height))


def _convert_to_array(image: Image.Image, shape: ImageShape) -> NDArray[np.uint8]:
    return np.asarray(_resize(image, shape)).reshape(shape)
