"""Plotting functions for the examples' picture.py scripts."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

FASHION_CLASSES = ("T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def format_fashion_prediction(prediction: int, label: int) -> str:
    """Return the name of the predicted Fashion-MNIST class, followed by that of `label` if they differ."""
    if prediction == label:
        return FASHION_CLASSES[prediction]
    return f"{FASHION_CLASSES[prediction]}, not {FASHION_CLASSES[label]}"


def save_image_grid(rows: list[list[tuple[str, Any]]], path: Path, cell_inches: float = 1.7) -> None:
    """Save `rows` of (title, image) pairs as one figure. Pixel values are in [0, 1]."""
    row_count = len(rows)
    column_count = len(rows[0])
    figure = Figure(figsize=(cell_inches * column_count, (cell_inches + 0.2) * row_count), layout="constrained")
    for row_axes, row in zip(figure.subplots(row_count, column_count, squeeze=False), rows, strict=True):
        for axes, (title, image) in zip(row_axes, row, strict=True):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set_title(title, fontsize=8)
            axes.set_axis_off()
    figure.savefig(path, dpi=110)
