"""The example that `seqlab inspect` shows for a forecaster, and the plot of `seqlab forecast`."""

import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import ConciseDateFormatter, DateFormatter
from matplotlib.figure import Figure
from torch import Tensor

from seqlab.data.stream import Indices
from seqlab.errors import SeqlabError
from seqlab.inspection.example import MAX_STEP_COUNT, InspectionExample, check_input_length, validate_example_index
from seqlab.inspection.figures import Array, draw_sequence
from seqlab.tasks.forecasting.data import ForecastingData
from seqlab.tasks.forecasting.series import Series
from seqlab.utils.plotting import COLOURS, COLUMN_WIDTH, save_figure, use_figure_style

if TYPE_CHECKING:
    from seqlab.tasks.forecasting.task import Forecasting

_MAX_PANELS = 36
_PANELS_PER_COLUMN = 12
_MAX_MARKED_STEPS = 24  # A longer forecast is drawn without markers.


def create_inspection_example(
    task: "Forecasting", data: ForecastingData, user_input: str | Path | None, index: int
) -> InspectionExample:
    """Forecast validation window `index`, and describe it for inspection."""
    if user_input is not None:
        raise SeqlabError("A forecast is inspected on a window of the validation split. Select one with --item N.")
    metadata = task.series
    indices = np.array([validate_example_index(index, data.count("val"))])
    window = data.gather("val", indices).to(task.device)
    check_input_length(MAX_STEP_COUNT, max(metadata.lookback, metadata.horizon))
    history_mean = window.history.mean(dim=1, keepdim=True)

    def compute_scores(gates: Tensor) -> Tensor:
        history = history_mean + gates[:, :, None] * (window.history - history_mean)
        return task(history, window.calendar.expand(len(gates), -1, -1))[:, :, :1].mean(dim=1)

    def get_first_target(scaled: Tensor) -> Array:
        targets = scaled[0, :, : len(metadata.targets)].cpu().numpy()
        return metadata.inverse_transform(targets, int(window.series_indices))[:, 0]

    history = get_first_target(window.history)
    forecast = get_first_target(task(window.history, window.calendar))
    timeline = data.windows.series.timeline
    (first_step,) = timeline.format_steps(timeline.steps[data.windows.origins["val"][indices]])
    example = InspectionExample(
        summary={"target": metadata.targets[0], "first step forecast": str(first_step)},
        inputs=list(map(str, range(-metadata.lookback, 0))),
        outputs=["forecast"],
        scores=compute_scores,
        score_description="the mean of the first target's standardised forecast, against a flat history",
        overlay=("steps", partial(draw_sequence, history, forecast)),
    )
    if task.reads_last_step:
        example.read = slice(-1, None)
    return example


def save_forecast_plot(series: Series, origins: Indices, lookback: int, forecast: pd.DataFrame, path: Path) -> None:
    """Draw a panel for each of `origins` and each target. `forecast` has their horizons in order, indexed by time."""
    horizon = len(forecast) // len(origins)
    forecast_count = len(origins) * len(series.targets)
    panel_count = min(forecast_count, _MAX_PANELS)
    column_count = math.ceil(panel_count / _PANELS_PER_COLUMN)
    row_count = math.ceil(panel_count / column_count)
    with use_figure_style():
        figure = Figure(figsize=((1 + column_count) * COLUMN_WIDTH, 1.2 + 1.0 * row_count), layout="constrained")
        for panel_index in range(panel_count):
            window_index, target_index = divmod(panel_index, len(series.targets))
            values = forecast.iloc[window_index * horizon : (window_index + 1) * horizon, target_index]
            axes = figure.add_subplot(row_count, column_count, panel_index + 1)
            _draw_panel(axes, series, target_index, origins[window_index], max(lookback, 3 * horizon), values)
        figure.legend(handles=figure.axes[0].lines, loc="outside upper right", ncols=2)
        if forecast_count > panel_count:
            figure.supxlabel(f"The first {panel_count} of {forecast_count:,} forecasts.", fontsize=7.5)
        save_figure(figure, path)


def _draw_panel(
    axes: Axes, series: Series, target_index: int, origin: int, history_length: int, forecast: pd.Series
) -> None:
    """Draw one target's `forecast` from the row `origin`, after up to `history_length` rows of its history."""
    timeline = series.timeline
    series_index = series.series_indices[origin - 1]
    rows = slice(max(series.starts[series_index], origin - history_length), origin)
    axes.plot(timeline.steps[rows], series.values[rows, target_index], color="black", label="history")
    marker = "o" if len(forecast) <= _MAX_MARKED_STEPS else ""
    axes.plot(forecast.index, forecast, "--", color=COLOURS[1], marker=marker, label="forecast")
    title = series.targets[target_index]
    if series.names:
        title = f"{series.names[series_index]}: {title}"
    axes.set_title(title, loc="left")
    if timeline.is_clock:
        axes.xaxis.set_major_formatter(DateFormatter("%H:%M"))
    elif timeline.is_dated:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator(), timeline.steps.tz))
