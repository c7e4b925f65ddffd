"""Forecasting in the harness: the command `seqlab forecast`, and the figures that it adds to a report.

Every command executes this file, so nothing at module level may use a name from `__lazy_modules__`.
"""

__lazy_modules__ = [
    "matplotlib.figure",
    "numpy",
    "pandas",
    "seqlab.harness.report.analysis",
    "seqlab.harness.report.figures",
    "seqlab.utils.plotting",
]

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd
import typer
from matplotlib.figure import Figure

from seqlab.harness.commands import CodeDirectoryOption, Overrides, RunPath, load_run_for_inference
from seqlab.harness.report.analysis import Analysis, VariantSummary
from seqlab.harness.report.figures import wrap_text
from seqlab.harness.report.plugins import Curve, CustomFigure, LineFigure, ReportPlugin
from seqlab.utils.files import check_output_is_not_input, format_csv, open_output
from seqlab.utils.plotting import COLOURS, COLUMN_WIDTH

_MAX_PANELS = 8
_DRAWN_STEP_COUNT = 120  # Or two horizons, if they are longer.


def forecast(
    run: RunPath,
    input: Annotated[Path, typer.Option(help="A table with the columns that the run was trained on.")],
    overrides: Overrides = None,
    output: Annotated[Path | None, typer.Option(help="Default: standard output.")] = None,
    plot: Annotated[Path | None, typer.Option(help="A PNG, PDF or SVG file for the history and forecast.")] = None,
    code: CodeDirectoryOption = None,
) -> None:
    """Forecast the steps after each series' last values, as dated CSV in the data's units."""
    check_output_is_not_input(input, output)
    frame = load_run_for_inference(run, code).forecast(input, plot, overrides or [])
    with open_output(output) as file:
        file.write(format_csv(frame.reset_index(allow_duplicates=True)).encode())


COMMANDS = [forecast]


class Plugin(ReportPlugin):
    """The error at each step of the horizon, and the first test forecasts beside the actual values."""

    metric_labels: ClassVar[Mapping[str, str]] = {"mse": "MSE", "mae": "MAE", "mase": "MASE"}

    def build_line_figures(self, analysis: "Analysis") -> list[LineFigure]:
        metric = analysis.metric
        curves = []
        for summary in analysis.scored_summaries:
            errors = np.array([run.result.get("by_step", {}).get(metric, []) for run in summary.included_runs], float)
            if errors.size:  # (runs, horizon)
                curves.append(Curve(summary.label, np.arange(1, errors.shape[1] + 1), errors))
        return [LineFigure("by_step", curves, "steps ahead", metric, f"{metric} over the horizon.")]

    def draw_figures(self, analysis: "Analysis") -> list[CustomFigure]:
        """Draw the forecasts of every baseline and of the first few networks."""
        summaries = analysis.select_with_predictions("test.csv")
        if not summaries:
            return []
        networks = [summary for summary in summaries if not summary.variant.deterministic]
        baseline_count = len(summaries) - len(networks)
        omitted = networks[max(1, _MAX_PANELS - baseline_count) :]
        figure = _draw_forecasts([summary for summary in summaries if summary not in omitted])
        caption = (
            "Forecasts of the first series and target (colour) against the actual values (black), at the start of "
            "the test split."
        )
        return [CustomFigure("forecasts", figure, caption)]


def _draw_forecasts(summaries: list["VariantSummary"]) -> "Figure":
    figure = Figure(figsize=(COLUMN_WIDTH, 0.4 + 0.75 * len(summaries)), layout="constrained")
    panels = figure.subplots(len(summaries), sharex=True, sharey=True, squeeze=False).flat
    for axes, summary in zip(panels, summaries, strict=True):
        windows = _read_first_windows(summary)
        axes.plot(windows["time"], windows["actual"], color="black", linewidth=0.6)
        for _, window in windows.groupby("last_seen"):
            axes.plot(window["time"], window["forecast"], color=COLOURS[1], marker="." if len(window) < 4 else "")
        axes.set_title(wrap_text(summary.label, 50), loc="left", pad=2)
    first_target = summaries[0].included_runs[0].result["audit"]["targets"][0]
    figure.supylabel(wrap_text(first_target, 40), fontsize=7.5)
    return figure


def _read_first_windows(summary: "VariantSummary") -> "pd.DataFrame":
    """Return the first few test windows that do not overlap, of the first run of `summary`, with a row for each step."""
    run = summary.included_runs[0]
    horizon = len(run.result["by_step"]["test/mse"])
    step_count = max(_DRAWN_STEP_COUNT, 2 * horizon)
    has_series_column = bool(run.result["audit"].get("series"))
    path = run.directory.verify_checksum(run.directory.predictions / "test.csv")
    # A series may be named NA, so only an empty cell is a missing value.
    rows = pd.read_csv(
        path, usecols=range(5 + has_series_column), nrows=step_count * horizon, keep_default_na=False, na_values=[""]
    )
    if has_series_column:
        rows = rows[rows["series"] == rows["series"].iloc[0]].iloc[:, 1:]
    rows.columns = ["last_seen", "ahead", "time", "forecast", "actual"]
    if re.match(r"\d\d:\d\d", str(rows["time"].iloc[0])):  # Times of day repeat, so number the steps.
        rows["last_seen"] = np.arange(len(rows)) // horizon
        rows["time"] = rows["last_seen"] + rows["ahead"]
    elif not pd.api.types.is_numeric_dtype(rows["time"]):
        rows["time"] = pd.to_datetime(rows["time"]).dt.tz_localize(None)
    windows: list[pd.DataFrame] = []
    for _, window in rows.groupby("last_seen", sort=False):
        if not windows or window["time"].iloc[0] > windows[-1]["time"].iloc[-1]:
            windows.append(window)
    return pd.concat(windows[: step_count // horizon])
