"""The example and the figures that `seqlab inspect` shows for a classifier."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from torch import Tensor

from seqlab.errors import SeqlabError
from seqlab.inspection.example import (
    MAX_STEP_COUNT,
    InspectionExample,
    check_input_length,
    interpolate_embeddings,
    repeat_sequence,
    validate_example_index,
)
from seqlab.inspection.figures import Array, draw_heatmap, draw_sequence, make_colour_scale
from seqlab.tasks.classification.data import ClassificationData
from seqlab.tasks.classification.images import Images
from seqlab.tasks.classification.labelled import Labelled
from seqlab.utils.plotting import COLUMN_WIDTH

if TYPE_CHECKING:
    from seqlab.tasks.classification.task import Classification

_MAX_ANNOTATED_CLASSES = 20  # A larger confusion matrix has no counts in its cells.


def create_inspection_example(
    task: "Classification", data: ClassificationData, user_input: str | Path | None, index: int
) -> InspectionExample:
    """Classify `user_input`, or validation example `index` if that is None, and describe it for inspection."""
    if isinstance(user_input, Path) and not isinstance(data, Images):
        raise SeqlabError(f"--image {user_input} was given, but this run was trained on {data.kind}.")
    val_items = data.items["val"]
    if user_input is None:
        inputs = val_items.inputs[[validate_example_index(index, len(val_items.labels))]]
    else:
        inputs = data.parse_inputs([str(user_input)])
    sequence, _ = data.encode_inputs(inputs)
    sequence = sequence.to(task.device)
    check_input_length(MAX_STEP_COUNT, len(sequence))
    confidence, class_index = task(*repeat_sequence(sequence, 1))[0].softmax(dim=0).max(dim=0)

    def compute_scores(gates: Tensor) -> Tensor:
        repeated, layout = repeat_sequence(sequence, len(gates))
        if sequence.is_floating_point():
            logits = task(repeated * gates.reshape(-1, 1), layout)
        else:
            with interpolate_embeddings(task.embeddings[0], gates):
                logits = task(repeated, layout)
        return logits.log_softmax(dim=1)[:, class_index, None]

    draw_confusion = partial(draw_confusion_matrix, task.classes)
    example = InspectionExample(
        summary={"predicted": f"{task.classes[class_index]} ({confidence:.1%})"},
        inputs=list(map(str, range(len(sequence)))),
        outputs=[task.classes[class_index]],
        scores=compute_scores,
        score_description="the predicted class's log-probability, against a blank input",
        prediction_figures=[
            ("confusion", "test.confusion.csv", draw_confusion, "The confusion matrix of the whole test set.")
        ],
        prediction_labels=task.classes,
    )
    if user_input is None:
        example.summary["label"] = val_items.labels[index]
    if task.pooling == "last":
        example.read = slice(-1, None)
    if isinstance(data, Labelled):
        example.inputs = data.tokenizer.spell(sequence.tolist())
        example.summary = {"text": inputs[0], **example.summary}
    elif isinstance(data, Images):
        example.overlay = "patches", partial(draw_patch_overlays, inputs[0], data.fitted["patch"])
    else:
        example.overlay = "steps", partial(draw_sequence, sequence[:, 0].cpu().numpy(), None)
    return example


def draw_confusion_matrix(classes: Sequence[str], path: Path) -> Figure:
    """Draw the matrix that `write_predictions` saved at `path`."""
    counts = pd.read_csv(path).iloc[:, 1:].to_numpy()
    figure = draw_heatmap(counts, classes, classes, ("true class", "predicted class"))
    if len(classes) <= _MAX_ANNOTATED_CLASSES:
        figure.set_size_inches(max(COLUMN_WIDTH, 1.6 + 0.27 * len(classes)), max(2.0, 1.1 + 0.22 * len(classes)))
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if count > counts.max() / 2 else "black"
            figure.axes[0].text(column, row, str(count), ha="center", va="center", color=colour, fontsize=6)
    return figure


def draw_patch_overlays(pixels: Array, patch: int, overlays: dict[str, Array]) -> Figure:
    """Draw the image `pixels` (H, W, C), and a panel for each of `overlays`, which have a value for each patch."""
    height, width, channels = pixels.shape
    if channels == 1:
        pixels = pixels[..., 0]
    row_count, column_count = math.ceil(height / patch), math.ceil(width / patch)
    extent = (-0.5, column_count * patch - 0.5, row_count * patch - 0.5, -0.5)
    figure = Figure(figsize=(2.1 * (1 + len(overlays)), 1.9), layout="constrained")
    panels = figure.subplots(1, 1 + len(overlays), squeeze=False)[0]
    for axes, (name, values) in zip(panels, {"image": None, **overlays}.items(), strict=True):
        axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
        if values is not None:
            colours = make_colour_scale(values, signed=name == "attribution")
            overlay = axes.imshow(values.reshape(row_count, column_count), extent=extent, alpha=0.75, **colours)
            figure.colorbar(overlay, shrink=0.8)
        axes.set_title(name)
        axes.set_axis_off()
    return figure
