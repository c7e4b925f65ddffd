"""Draw the heatmaps and line plots of `seqlab inspect`. All sizes are in inches."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from seqlab.utils.plotting import COLOURS, COLUMN_WIDTH

Array = NDArray[Any]
Labels = Sequence[str] | None  # With None, an axis has numeric ticks.

_MAX_LABEL_COUNT = 64
_MAX_LABEL_LENGTH = 24
_MAX_PANEL_COLUMNS = 8
_HEATMAP_CELL_SIZE = 0.13
_PANEL_CELL_SIZE = 0.085
_UNLABELLED_PANEL_SHAPE = (18, 18)  # A panel without labels is as large as one with this many cells.


def make_colour_scale(values: Array, signed: bool) -> dict[str, Any]:
    """Return the colour arguments of `imshow` for `values`: diverging around 0 if `signed`, and else sequential."""
    limit = float(np.abs(values).max())
    if limit == 0:
        limit = 1.0
    if signed:
        return {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    return {"cmap": "Blues", "vmin": 0, "vmax": limit}


def draw_heatmap(
    matrix: Array, row_labels: Labels, column_labels: Labels, axis_titles: tuple[str, str], signed: bool = False
) -> Figure:
    """Draw `matrix` with a colour bar. `axis_titles` holds the titles of the row axis and of the column axis."""
    if row_labels is None:
        width = COLUMN_WIDTH
        height = 2.6
    else:
        row_count, column_count = matrix.shape
        width = max(COLUMN_WIDTH, 1.6 + _compute_axis_size(column_count, _HEATMAP_CELL_SIZE))
        height = 1.2 + _compute_axis_size(row_count, _HEATMAP_CELL_SIZE)

    figure = Figure(figsize=(width, height), layout="constrained")
    axes = figure.subplots()
    image = _draw_matrix(axes, matrix, row_labels, column_labels, signed=signed, font_size=7)
    figure.colorbar(image, aspect=min(30, 8 * height))
    row_title, column_title = axis_titles
    axes.set(ylabel=row_title, xlabel=column_title)
    return figure


def draw_attention_heads(weights_by_layer: dict[str, Array], row_labels: Labels, column_labels: Labels) -> Figure:
    """Draw a grid with one panel for each head, from the attention weights (H, T, S) of each layer."""
    titles = []
    matrices = []
    for layer_name, weights in weights_by_layer.items():
        for head_index, matrix in enumerate(weights):
            titles.append(f"{layer_name}, head {head_index}")
            matrices.append(matrix)

    head_count = max(map(len, weights_by_layer.values()))
    column_count = min(_MAX_PANEL_COLUMNS, head_count)
    if head_count == 1:  # Several single-head layers share a row.
        column_count = min(4, len(matrices))
    row_count = math.ceil(len(matrices) / column_count)

    query_count, key_count = matrices[0].shape if row_labels else _UNLABELLED_PANEL_SHAPE
    panel_width = max(1.3, 0.1 + _compute_axis_size(key_count, _PANEL_CELL_SIZE))
    panel_height = 0.25 + max(1.0, _compute_axis_size(query_count, _PANEL_CELL_SIZE))
    figure = Figure(figsize=(0.8 + column_count * panel_width, 0.7 + row_count * panel_height), layout="constrained")

    for index, axes in enumerate(figure.subplots(row_count, column_count, squeeze=False).flat):
        if index >= len(matrices):
            axes.set_visible(False)
            continue
        # `label_outer` hides the labels of inner panels, and creating them is slow.
        subplot_spec = axes.get_subplotspec()
        panel_row_labels = row_labels if subplot_spec.is_first_col() else None
        panel_column_labels = column_labels if subplot_spec.is_last_row() else None
        _draw_matrix(axes, matrices[index], panel_row_labels, panel_column_labels, signed=False, font_size=5.5)
        axes.set_title(titles[index], pad=2)
        axes.label_outer()
    return figure


def draw_sequence(history: Array, forecast: Array | None, step_values: dict[str, Array]) -> Figure:
    """Plot `history` and `forecast`, and below them a panel for each entry of `step_values`, such as the attention."""
    figure = Figure(figsize=(2 * COLUMN_WIDTH, 1.6 + 0.9 * len(step_values)), layout="constrained")
    sequence_axes, *value_axes = figure.subplots(1 + len(step_values), sharex=True, squeeze=False)[:, 0]
    if forecast is None:
        first_step = 0
        step_title = "step"
    else:
        first_step = -len(history)
        step_title = "steps from the start of the forecast"

    sequence_axes.plot(np.arange(len(history)) + first_step, history, color="black", label="input")
    if forecast is not None:
        marker = "o" if len(forecast) <= 24 else ""
        sequence_axes.plot(forecast, "--", color=COLOURS[1], marker=marker, label="forecast")
        figure.legend(loc="outside upper right", ncols=2)
    for axes, (name, values) in zip(value_axes, step_values.items(), strict=True):
        # A model that embeds patches has fewer values than `history` has steps.
        edges = np.linspace(0, len(history), len(values) + 1) + first_step - 0.5
        axes.stairs(values, edges, fill=True, color=COLOURS[0])
        axes.set_ylabel(name)
    figure.axes[-1].set_xlabel(step_title)
    return figure


def _draw_matrix(
    axes: Axes, matrix: Array, row_labels: Labels, column_labels: Labels, signed: bool, font_size: float
) -> AxesImage:
    image = axes.imshow(matrix, aspect="auto", **make_colour_scale(matrix, signed))
    row_count, column_count = matrix.shape
    _set_ticks(axes.yaxis, row_labels, row_count, rotation=0)
    _set_ticks(axes.xaxis, column_labels, column_count, rotation=90)
    axes.tick_params(length=0, labelsize=font_size)
    axes.spines[:].set(visible=True, color="0.8")
    return image


def _set_ticks(axis: Axis, labels: Labels, cell_count: int, rotation: int) -> None:
    """Label each cell of `axis`, or use numeric ticks if `labels` does not match `cell_count` or is too long."""
    if labels is None or len(labels) != cell_count or cell_count > _MAX_LABEL_COUNT:
        axis.set_major_locator(MaxNLocator(5, integer=True))
        return
    truncated_labels = [label[:_MAX_LABEL_LENGTH] for label in labels]
    axis.set_ticks(range(cell_count), truncated_labels, rotation=rotation)


def _compute_axis_size(cell_count: int, cell_size: float) -> float:
    """Return the length of an axis with `cell_count` cells. It is constant if there are too many cells to label."""
    if cell_count > _MAX_LABEL_COUNT:
        return 3.0
    return max(0.3, cell_count * cell_size)
