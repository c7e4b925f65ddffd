"""A study's tables, as plain text that `rendering` escapes for each format."""

import math
from dataclasses import dataclass, replace
from typing import Self

from seqlab.harness.report.analysis import Analysis, VariantSummary, format_number
from seqlab.harness.report.findings import OVERLAP_MARK, STALE_MARK, format_marks, is_at_grid_edge
from seqlab.harness.report.footnotes import format_labels
from seqlab.harness.report.statistics import ALPHA, BLOCK_COUNT, RESAMPLE_COUNT, Comparison, Interval, Sample

MISSING = "–"
INTERVAL_HEADER = f"{1 - ALPHA:.0%} interval"
DIFFERENCE_INTERVAL_HEADER = f"{1 - ALPHA:.0%} CI of difference"


@dataclass
class ReportTable:
    title: str
    header: list[str]
    rows: list[list[str]]
    text_column_count: int = 1  # The columns after these hold numbers, and align right.
    caption: str = ""
    bold_cells: frozenset[tuple[int, int]] = frozenset()  # (row index, column index)
    second_group_start: int | None = None  # The index of the row that LaTeX separates from those above by a rule.

    @property
    def number_column_count(self) -> int:
        return len(self.header) - self.text_column_count

    def select_columns(self, column_indices: list[int]) -> Self:
        rows = []
        for row in (self.header, *self.rows):
            rows.append([row[index] for index in column_indices])
        return replace(self, header=rows[0], rows=rows[1:])

    def drop_empty_columns(self) -> Self:
        """Return a copy without the empty columns, except for the text columns and the first number column."""
        column_indices = []
        for index, cells in enumerate(zip(*self.rows, strict=True)):
            if index <= self.text_column_count or "".join(cells).strip(MISSING):
                column_indices.append(index)
        return self.select_columns(column_indices)


def format_mean_and_std(sample: Sample, decimals: int, exact_decimals: bool = False) -> str:
    """Return "MEAN ± STD". Unless `exact_decimals` is set, a number that would round to zero gets more decimals."""
    if sample.mean is None:
        return MISSING
    numbers = [sample.mean]
    if sample.std is not None:
        numbers.append(sample.std)
    if exact_decimals:
        return " ± ".join(f"{number:.{decimals}f}" for number in numbers)
    return " ± ".join(format_number(number, decimals) for number in numbers)


def format_interval(interval: Interval | None, decimals: int) -> str:
    if interval is None:
        return MISSING
    low, high = interval
    return f"[{format_number(low, decimals)}, {format_number(high, decimals)}]"


def format_difference(difference: Comparison | None, decimals: int) -> list[str]:
    """Return three cells: the value, the interval and the p-value of `difference`."""
    if difference is None:
        return [MISSING] * 3
    if difference.p_value is None:
        p_value = MISSING
    elif difference.is_p_value_upper_bound:
        p_value = f"<{math.ceil(difference.p_value * 1000) / 1000:.3f}"
    elif difference.p_value < 0.001:
        p_value = "<0.001"
    else:
        p_value = f"{difference.p_value:.3f}"
    value = format_number(difference.value, decimals, signed=True)
    return [value, format_interval(difference.interval, decimals), p_value]


def format_run_counts(summary: VariantSummary) -> str:
    """Return how many runs the mean includes and why it omits the others, such as "2 of 3 (1 diverged)"."""
    details = [f"{count} {status}" for status, count in summary.status_counts.items() if status != "finished"]
    if summary.excluded_runs:
        details.append(f"{len(summary.excluded_runs)} on other data")
    text = f"{len(summary.included_runs)} of {len(summary.variant.runs)}"
    if details:
        text += f" ({', '.join(details)})"
    return text


def build_main_table(analysis: Analysis) -> ReportTable:
    """Return each variant's score and its test over seeds. A grid of variants has a name column for each axis."""
    name_header = list(analysis.summaries[0].variant.axes)
    shows_baselines = not name_header and not analysis.common_baseline  # The values of axes imply the baseline.
    if not name_header:
        name_header = ["variant"]
    rows = []
    for summary in analysis.summaries:
        names = list(summary.variant.axes.values())
        if not names:
            names = [summary.name] + [""] * (len(name_header) - 1)
        if summary.is_incomparable:
            comparison = ["not comparable", "", ""]
        elif summary.is_baseline and len(analysis.summaries) > 1:
            comparison = ["baseline", "", ""]
        else:
            comparison = format_difference(summary.seed_test, analysis.decimals)
        baseline_name = summary.variant.baseline if shows_baselines and not summary.is_baseline else ""
        sample = summary.get_sample()
        score = format_mean_and_std(sample, analysis.decimals) + format_marks(summary)
        interval = format_interval(sample.interval, analysis.decimals)
        rows.append([*names, score, interval, baseline_name, *comparison, format_run_counts(summary)])
    header = [
        *name_header,
        analysis.metric,
        INTERVAL_HEADER,
        "baseline",
        "difference",
        DIFFERENCE_INTERVAL_HEADER,
        "p",
        "runs",
    ]
    return ReportTable("Result", header, rows, len(name_header)).drop_empty_columns()


def build_compact_main_table(main_table: ReportTable) -> ReportTable:
    """Shorten the headings, and drop the mean's interval, which follows from the deviation and the run count."""
    column_indices = [index for index, name in enumerate(main_table.header) if name != INTERVAL_HEADER]
    table = main_table.select_columns(column_indices)
    short_header = [name.rpartition(".")[2] for name in table.header]
    if len(set(short_header)) < len(short_header):
        return table
    return replace(table, header=short_header)


def build_resampling_table(analyses: list[Analysis]) -> ReportTable:
    """Return the tests over test items, for the metric of each of `analyses`."""
    title = "Resampling the test set"
    method = f"Paired bootstrap, with {RESAMPLE_COUNT:,} resamples,"
    rows = []
    for analysis in analyses:
        for summary in analysis.summaries:
            if not summary.item_test:
                continue
            if summary.overlapping_window_count:
                title = "Blocks of the test set"
                method = f"Paired t-test over {BLOCK_COUNT} consecutive blocks"
            difference, interval, p_value = format_difference(summary.item_test, analysis.decimals)
            marks = format_marks(summary, analysis.get_baseline(summary))
            rows.append([summary.name, analysis.metric, difference + marks, interval, p_value])
    caption = (
        "A different question: would the difference between these trained models hold on another test set of the same "
        f"kind? {method} of each variant's mean, Holm-corrected. It says nothing about training again with other seeds."
    )
    table = ReportTable(title, ["variant", "metric", "difference", INTERVAL_HEADER, "p"], rows, 2, caption)
    if len(analyses) > 1:
        return table
    column_indices = [index for index, name in enumerate(table.header) if name != "metric"]
    return replace(table.select_columns(column_indices), text_column_count=1)


def build_tuning_table(analysis: Analysis) -> ReportTable:
    rows = []
    for summary in analysis.summaries:
        tuning = summary.variant.tuning
        if not (tuning and tuning.scores and tuning.selected_point):
            continue
        settings = []
        for key, value in tuning.selected_point.items():
            suffix = " (edge of the grid)" if is_at_grid_edge(tuning, key, value) else ""
            settings.append(f"{key}={value}{suffix}")
        candidates = []
        for index, (point, score) in enumerate(zip(tuning.points, tuning.scores, strict=True)):
            text = "diverged"
            if score is not None:
                text = f"{score:.4g}{_format_tuning_marks(analysis, summary, index)}"
            candidates.append(f"{', '.join(point.values())}: {text}")
        stale_mark = STALE_MARK if tuning.stale_count else ""
        rows.append([summary.name, ", ".join(settings) + stale_mark, "; ".join(candidates)])

    caption = "Every variant tried the same grid, on a seed of its own, and was judged on validation alone."
    tunings = [variant.tuning for variant in analysis.study.variants if variant.tuning]
    if tunings and tunings[0].steps:
        caption += f" Those runs took {tunings[0].steps} updates; at another length, another value may be best."
    return ReportTable("Tuning", ["variant", "chosen", analysis.study.validation_metric], rows, 3, caption)


def _format_tuning_marks(analysis: Analysis, summary: VariantSummary, candidate_index: int) -> str:
    metric = analysis.study.validation_metric
    runs = [run for run in analysis.study.tuning_runs[summary.name] if run.seed == candidate_index]
    labels = format_labels(footnote for footnote in analysis.footnotes if footnote.applies_to(runs, metric))
    if any(run.describe_overlap(metric) for run in runs):
        return OVERLAP_MARK + labels
    return labels


def build_other_metrics_table(analysis: Analysis) -> ReportTable:
    decimals_by_metric = {}
    incomparable_metrics = []
    for metric in _list_other_metrics(analysis):
        if _is_metric_comparable(analysis, metric):
            decimals_by_metric[metric] = analysis.choose_decimals(metric)
        else:
            incomparable_metrics.append(metric)
    rows = []
    for summary in analysis.scored_summaries:
        row = [summary.name]
        for metric, decimals in decimals_by_metric.items():
            row.append(format_mean_and_std(summary.get_sample(metric), decimals) + format_marks(summary, metric=metric))
        rows.append(row)
    caption = ""
    if incomparable_metrics:
        caption = (
            f"Measured differently for some variants, and so only in results.csv: {', '.join(incomparable_metrics)}."
        )
    return ReportTable("Other metrics", ["variant", *decimals_by_metric], rows, caption=caption)


def _list_other_metrics(analysis: Analysis) -> list[str]:
    """Return the validation metric, and the other metrics that are on validation if and only if the main one is.

    A study that is decided on validation thus shows no test score.
    """
    metrics = []
    for summary in analysis.scored_summaries:
        for metric in summary.included_runs[0].result["metrics"]:
            if metric.startswith("val/") == analysis.metric.startswith("val/"):
                metrics.append(metric)
    metrics.append(analysis.study.validation_metric)
    return [metric for metric in dict.fromkeys(metrics) if metric != analysis.metric]


def _is_metric_comparable(analysis: Analysis, metric: str) -> bool:
    """Return whether `metric` is comparable with each baseline's. Losses over two vocabularies are not."""
    for summary in analysis.scored_summaries:
        baseline = analysis.get_baseline(summary)
        both_have_scores = summary.get_sample(metric).count > 0 and baseline.get_sample(metric).count > 0
        if both_have_scores and not summary.is_comparable_with(baseline, metric):
            return False
    return True


def build_cost_table(analysis: Analysis) -> ReportTable:
    rows = []
    for summary in analysis.summaries:
        variant = summary.variant
        if variant.is_external:
            continue
        step_count = summary.get_sample("steps").mean
        seconds = summary.get_sample("train_seconds").mean
        item_count = summary.get_sample("train_items").mean
        marks = format_marks(summary, metric="train_seconds") if seconds is not None else ""
        speed = MISSING
        if seconds and item_count:
            speed = f"{item_count / seconds:,.0f} {summary.included_runs[0].result['unit']}/s{marks}"
        settings = ", ".join(f"{key}={value}" for key, value in variant.differences.items())
        counts = map(_format_count, (variant.parameter_count, step_count))
        rows.append([summary.name, settings, *counts, _format_count(seconds) + marks, speed])
    header = ["variant", "differs in", "parameters", "updates", "training seconds", "speed"]
    return ReportTable("Parameters and cost", header, rows, 2, "Means for one run, without validation.")


def _format_count(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}"
