"""A study's figures, sized for one column of a paper. Markers and dashes distinguish lines without colour."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from seqlab.harness.report.analysis import Analysis, VariantSummary
from seqlab.harness.report.plugins import Curve, CustomFigure, LineFigure, load_report_plugins
from seqlab.harness.study.records import RunRecord
from seqlab.utils.plotting import COLOURS, COLUMN_WIDTH, save_figure, use_figure_style

_MARKERS = "osD^vX"
_DASHES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (7, 3)))
_MAX_PANELS = 24
_PANELS_PER_ROW = 3
_LAYER_GRADIENT_NORM = re.compile(r"grad_norm/(?:.*\.)?(?P<stack>encoder|decoder)\.\D*(?P<layer_index>\d+)\b")


@dataclass
class SavedFigure:
    png_path: Path
    caption: str


def write_figures(analysis: Analysis, output_directory: Path) -> list[SavedFigure]:
    """Draw every figure of `analysis`, and write it to `output_directory` as PNG and as PDF."""
    saved_figures = []
    with use_figure_style():
        for drawing, metric in _draw_figures(analysis):
            _add_warnings(drawing.figure, analysis, metric)
            png_path = output_directory / f"{drawing.name}.png"
            save_figure(drawing.figure, png_path)
            save_figure(drawing.figure, png_path.with_suffix(".pdf"))
            saved_figures.append(SavedFigure(png_path, drawing.caption))
    return saved_figures


def _draw_figures(analysis: Analysis) -> Iterator[tuple[CustomFigure, str]]:
    """Yield each figure with the metric that it plots."""
    if analysis.scored_summaries:
        caption = "Each seed is a point. The bar is the mean, and the line its 95% interval."
        yield CustomFigure("seeds", _draw_seeds(analysis), caption), analysis.metric
    for line_figure in _build_line_figures(analysis):
        if line_figure.curves:
            figure = _draw_line_figure(line_figure, analysis)
            yield CustomFigure(line_figure.name, figure, _format_caption(line_figure, analysis)), line_figure.y_label
    for plugin in load_report_plugins():
        for drawing in plugin.draw_figures(analysis):
            yield drawing, analysis.metric


def _add_warnings(figure: Figure, analysis: Analysis, metric: str) -> None:
    warnings = []
    if analysis.is_synthetic:
        warnings.append("synthetic data")
    if any(summary.get_overlaps(metric) or summary.get_overlaps() for summary in analysis.summaries):
        warnings.append("scored data may have been seen before")
    if warnings:
        figure.suptitle("; ".join(warnings), x=0.99, ha="right", fontsize=6.5, color="0.35")


def _format_caption(line_figure: LineFigure, analysis: Analysis) -> str:
    caption = f"{line_figure.caption} Lines are means over seeds, and bands span the least and the greatest."
    if len(line_figure.curves) > _MAX_PANELS:
        caption += f" Only the first {_MAX_PANELS} variants are drawn."
    has_diverged_runs = any(summary.status_counts["diverged"] for summary in analysis.summaries)
    if has_diverged_runs and line_figure.y_label != analysis.metric:
        caption += " Diverged runs count for as long as they lasted."
    return caption


def _build_line_figures(analysis: Analysis) -> Iterator[LineFigure]:
    validation_metric = analysis.study.validation_metric
    for name, x_key, x_label, y_key in [
        ("curve_updates", "step", "updates", validation_metric),
        ("curve_seconds", "train/seconds", "seconds of training", validation_metric),
        ("training_loss", "step", "updates", "train/loss"),
    ]:
        curves = _collect_learning_curves(analysis, x_key, y_key)
        yield LineFigure(name, curves, x_label, y_key, f"{y_key} against {x_label}.")
    for plugin in load_report_plugins():
        yield from plugin.build_line_figures(analysis)
    for stack in ("encoder", "decoder"):
        curves = collect_gradient_curves(analysis, stack)
        caption = f"Gradients in the {stack} at the first update, before clipping. Layer 1 is nearest the input."
        yield LineFigure(f"gradients_{stack}", curves, f"{stack} layer", "gradient norm", caption)


def _select_plotted_runs(summary: VariantSummary) -> list[RunRecord]:
    """Return the runs that have a result and are not excluded. Unlike a mean, a curve includes diverged runs."""
    return [run for run in summary.variant.runs if run.result and run not in summary.excluded_runs]


def _align_runs(values_by_run: list[dict[float, float]]) -> tuple[list[float], np.ndarray]:
    """Return the sorted keys of all runs, and their values of shape (runs, keys), with NaN where a run lacks a key."""
    keys = sorted(set[float]().union(*values_by_run))
    rows = []
    for values in values_by_run:
        rows.append([values.get(key, np.nan) for key in keys])
    return keys, np.array(rows)


def _collect_learning_curves(analysis: Analysis, x_key: str, y_key: str) -> list[Curve]:
    """Return each trained variant's logged `y_key` against its mean `x_key` at the same step."""
    curves = []
    for summary in analysis.summaries:
        x_by_run = []
        y_by_run = []
        for run in _select_plotted_runs(summary):
            x_by_step = {}
            y_by_step = {}
            for row in run.history:
                if x_key in row and y_key in row:
                    x_by_step[row["step"]] = row[x_key]
                    y_by_step[row["step"]] = row[y_key]
            x_by_run.append(x_by_step)
            y_by_run.append(y_by_step)
        steps, x_values = _align_runs(x_by_run)
        _, y_values = _align_runs(y_by_run)
        if steps and not summary.variant.deterministic:
            curves.append(Curve(summary.label, np.nanmean(x_values, axis=0), y_values))
    return curves


def collect_gradient_curves(analysis: Analysis, stack: str) -> list[Curve]:
    """Return the gradient norm of each layer of `stack` at the first update, for each variant that logged it."""
    curves = []
    for summary in analysis.summaries:
        squares_by_run = []
        for run in _select_plotted_runs(summary):
            for row in run.history:
                if row["step"] == 1:
                    squares_by_run.append(_sum_squared_norms(row, stack))
        layer_indices, squares = _align_runs(squares_by_run)
        if layer_indices:
            curves.append(Curve(summary.label, np.array(layer_indices) + 1, np.sqrt(squares)))
    return curves


def _sum_squared_norms(history_row: dict[str, float], stack: str) -> dict[float, float]:
    """Return the sum of the squared gradient norms in `history_row` for each layer index of `stack`."""
    squares: dict[float, float] = defaultdict(float)
    for name, norm in history_row.items():
        match = _LAYER_GRADIENT_NORM.match(name)
        if match and match["stack"] == stack:
            squares[int(match["layer_index"])] += norm**2
    return squares


def wrap_text(text: str, width: int) -> str:
    """Wrap `text` to at most three lines of about `width` characters, and truncate any word that is much longer."""
    words = []
    for word in text.split():
        if len(word) > width + 4:
            word = f"{word[: width + 3]}…"
        words.append(word)
    return textwrap.fill(" ".join(words), width, max_lines=3, placeholder="…", break_long_words=False)


def _draw_seeds(analysis: Analysis) -> Figure:
    """Draw a row for each variant, with each seed's score, their mean and its interval."""
    summaries = analysis.summaries
    labels = [wrap_text(summary.label, 24) for summary in summaries]
    max_line_count = max(label.count("\n") + 1 for label in labels)
    row_height = 0.11 + 0.11 * max_line_count
    figure = Figure(figsize=(COLUMN_WIDTH, 0.75 + row_height * len(summaries)), layout="constrained")
    axes = figure.subplots()
    for row, summary in enumerate(summaries):
        sample = summary.get_sample()
        if sample.interval:
            axes.plot(sample.interval, [row, row], color="0.6")
        if sample.mean is not None:
            axes.plot(sample.mean, row, "|", color="black", markersize=10)
            offsets = np.linspace(-0.2, 0.2, sample.count + 2)[1:-1]
            axes.plot(sample.values, row + offsets, "o", color=COLOURS[0], markerfacecolor="none")
        counts = summary.status_counts
        failures = [f"{counts[status]} {status}" for status in ("diverged", "failed") if counts[status]]
        if failures:
            axes.text(1.01, row, "\n".join(failures), transform=axes.get_yaxis_transform(), va="center", fontsize=6.5)
    axes.set_yticks(range(len(summaries)), labels)
    axes.set(xlabel=analysis.metric, ylim=(len(summaries) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(axis="x", color="0.92")
    return figure


def _draw_line_figure(line_figure: LineFigure, analysis: Analysis) -> Figure:
    curves = line_figure.curves[:_MAX_PANELS]
    if len(curves) <= len(COLOURS):
        variant_labels = [summary.label for summary in analysis.summaries]
        figure = _draw_single_plot(curves, variant_labels, line_figure.x_label, line_figure.y_label)
    else:
        figure = _draw_panels(curves, line_figure.x_label, line_figure.y_label)

    metric_name = analysis.metric.partition("/")[2]
    plots_main_metric = metric_name != "" and line_figure.y_label.partition("/")[2] == metric_name
    if line_figure.y_label == "train/loss" or (plots_main_metric and analysis.study.lower_is_better):
        _limit_y_range(figure.axes[0], curves)
    return figure


def _draw_single_plot(curves: list[Curve], variant_labels: list[str], x_label: str, y_label: str) -> Figure:
    """Draw `curves` in one plot. If each of `variant_labels` can have a style, it has the same one in every figure."""
    legend_labels = [wrap_text(curve.label, 44) for curve in curves]
    max_label_length = max(map(len, legend_labels))
    column_count = max(1, min(3, 54 // (max_label_length + 7)))
    figure = Figure(figsize=(COLUMN_WIDTH, 2.1 + 0.15 * len(curves) / column_count), layout="constrained")
    axes = figure.subplots()
    has_fixed_styles = len(set(variant_labels)) == len(variant_labels) <= len(COLOURS)
    for style_index, curve in enumerate(curves):
        if has_fixed_styles:
            style_index = variant_labels.index(curve.label)
        _draw_curve(axes, curve, style_index)
    axes.set(xlabel=x_label, ylabel=y_label)
    figure.legend(
        axes.lines, legend_labels, loc="outside lower center", ncols=column_count, handlelength=2.6, columnspacing=1
    )
    return figure


def _draw_panels(curves: list[Curve], x_label: str, y_label: str) -> Figure:
    """Draw each of `curves` in a small panel, with the others behind it in grey."""
    row_count = math.ceil(len(curves) / _PANELS_PER_ROW)
    figure = Figure(figsize=(COLUMN_WIDTH, 0.5 + 1.0 * row_count), layout="constrained")
    panels = list(figure.subplots(row_count, _PANELS_PER_ROW, sharex=True, sharey=True).flat)
    # NaN breaks a line, so all the grey curves can be drawn in one call.
    all_x = np.concatenate([np.append(curve.x, np.nan) for curve in curves])
    all_y = np.concatenate([np.append(np.nanmean(curve.y, axis=0), np.nan) for curve in curves])
    for axes, curve in zip(panels, curves, strict=False):
        axes.plot(all_x, all_y, color="0.85", linewidth=0.6, zorder=0)
        _draw_curve(axes, curve, style_index=0)
        axes.set_title(wrap_text(curve.label, 16), pad=2)
        axes.locator_params(nbins=3)
    for axes in panels[len(curves) :]:
        axes.set_visible(False)
    figure.supxlabel(x_label, fontsize=7.5)
    figure.supylabel(y_label, fontsize=7.5)
    return figure


def _draw_curve(axes: Axes, curve: Curve, style_index: int) -> None:
    """Draw the mean of the runs in `curve`, and a band from their minimum to their maximum."""
    colour = COLOURS[style_index]
    axes.fill_between(curve.x, np.nanmin(curve.y, axis=0), np.nanmax(curve.y, axis=0), color=colour, alpha=0.2, lw=0)
    axes.plot(
        curve.x,
        np.nanmean(curve.y, axis=0),
        color=colour,
        linestyle=_DASHES[style_index],
        marker=_MARKERS[style_index],
        markevery=max(1, len(curve.x) // 6),
    )


def _limit_y_range(axes: Axes, curves: list[Curve]) -> None:
    """Cap the y axis of a loss or an error, so that a diverging run does not flatten the other `curves`."""
    values = np.concatenate([curve.y[~np.isnan(curve.y)] for curve in curves])
    # A run that never learns stays at the initial value, which must remain visible.
    initial_value = np.nanmedian(np.concatenate([curve.y[:, 0] for curve in curves]))
    upper_limit = max(20 * np.quantile(values, 0.25), 1.2 * initial_value)
    if values.min() > 0 and values.max() > upper_limit:
        axes.set_ylim(0, upper_limit)
