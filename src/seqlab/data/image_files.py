"""Read an image file as an image viewer displays it."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from seqlab.errors import SeqlabError

MAX_16_BIT_VALUE = 2**16 - 1


def open_image(path: Path) -> Image.Image:
    """Load the image at `path`, apply its EXIF orientation, and composite any transparency over white."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SeqlabError(f"Cannot read the image {path}: {error}") from error
    if image.mode.startswith("I;16"):
        return image
    if image.mode in ("I", "F"):
        raise SeqlabError(f"{path} has 32 bits per pixel, so its range is unknown. Save it with 8 or 16 bits.")
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def in_8_bits(image: Image.Image, brightest: int = MAX_16_BIT_VALUE) -> Image.Image:
    """Convert to uint8: scale a 16-bit `image` from [0, `brightest`] to [0, 255]. Pillow's `convert` would clip it."""
    if not image.mode.startswith("I;16"):
        return image
    pixels = np.asarray(image, np.int64) * 256 // (brightest + 1)
    return Image.fromarray(pixels.clip(max=255).astype(np.uint8))
