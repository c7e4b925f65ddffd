"""A study's unrounded numbers as data frames: results.csv has a row for each run, summary.csv for each variant."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from seqlab.harness.report.analysis import Analysis
from seqlab.harness.report.footnotes import collect_run_notes, merge_notes
from seqlab.harness.report.statistics import Comparison, Interval
from seqlab.harness.study.records import RunRecord, StudyRecord, VariantRecord
from seqlab.harness.study.spec import RESULT_FIELDS
from seqlab.utils.config import parse_overrides


def build_results_frame(study: StudyRecord) -> pd.DataFrame:
    """Return a row for each run of `study`, with its settings, metrics and notes."""
    run_notes = collect_run_notes(study)
    rows = []
    for variant in study.variants:
        settings = _parse_settings(variant)
        for run in variant.runs:
            row: dict[str, Any] = {
                "variant": variant.name,
                "seed": None if variant.is_external else run.seed,
                "status": run.status,
                **settings,
                study.metric: None,  # The column exists even if no run has a score.
                **run.result.get("metrics", {}),
            }
            for field in RESULT_FIELDS:
                row[field] = run.result.get(field)
            row["stale"] = run.staleness_description
            row["overlap"] = _describe_run_overlaps(run)
            row["notes"] = _join_notes([run], map(str, run_notes[run]))
            row["run"] = f"runs/{run.paths.name}" if run.paths else None
            rows.append(row)

    frame = pd.DataFrame(rows)
    integer_columns = [field for field in RESULT_FIELDS if field != "train_seconds"]
    if frame["seed"].hasnans:
        integer_columns.append("seed")
    return frame.astype({study.metric: float, **dict.fromkeys(integer_columns, "Int64")})


def _parse_settings(variant: VariantRecord) -> dict[str, Any]:
    """Return the axes and the tuned settings of `variant`. Scalars get their types, and lists and dicts stay text."""
    texts = dict(variant.axes)
    if variant.tuning and variant.tuning.selected_point:
        texts |= variant.tuning.selected_point
    settings = {}
    for key, text in texts.items():
        value = parse_overrides([f"key={text}"])[0].value() if text else None
        if not isinstance(value, int | float | str | None):
            value = text
        settings[key] = value
    return settings


def _join_cell(texts: list[str], separator: str) -> str | None:
    """Join `texts`, or return None, the missing value, if there are none."""
    if not texts:
        return None
    return separator.join(texts)


def _describe_run_overlaps(run: RunRecord) -> str | None:
    overlaps_by_split = {}
    for metric in run.result.get("metrics", {}):
        split = metric.partition("/")[0]
        overlaps_by_split[split] = run.describe_overlap(metric)
    return _join_cell([f"{split}: {overlap}" for split, overlap in overlaps_by_split.items() if overlap], ". ")


def _join_notes(runs: list[RunRecord], notes: Iterable[str]) -> str | None:
    """Return `notes` as one cell, after the note on synthetic data if any of `runs` used it."""
    sentences = list(notes)
    if any(run.result.get("synthetic") for run in runs):
        sentences.insert(0, "The data is synthetic.")
    return _join_cell(sentences, " ")


def build_summary_frame(analysis: Analysis) -> pd.DataFrame:
    """Return a row for each variant of `analysis`, with its mean, both tests and its notes."""
    run_notes = collect_run_notes(analysis.study)
    rows = []
    for summary in analysis.summaries:
        variant = summary.variant
        sample = summary.get_sample()
        notes = []
        for run in summary.included_runs:
            notes += run_notes[run]
        rows.append(
            {
                "variant": summary.name,
                "n": sample.count,
                "mean": sample.mean,
                "std": sample.std,
                **_build_interval_columns("", sample.interval),
                "metric": analysis.metric,
                "baseline": variant.baseline,
                "verdict": analysis.get_verdict(summary),
                **_build_difference_columns("difference", summary.seed_test),
                **_build_difference_columns("resampled", summary.item_test),
                "runs": len(variant.runs),
                "diverged": summary.status_counts["diverged"],
                "failed": summary.status_counts["failed"],
                "stale": summary.is_stale,
                "overlap": _join_cell(summary.get_overlaps(), ". "),
                "parameters": None if variant.is_external else variant.parameter_count,
                "train_seconds": summary.get_sample("train_seconds").mean,
                "notes": _join_notes(summary.included_runs, merge_notes(notes)),
            }
        )
    return pd.DataFrame(rows)


def _build_interval_columns(prefix: str, interval: Interval | None) -> dict[str, float | None]:
    names = [f"{prefix}low", f"{prefix}high"]
    if interval is None:
        return dict.fromkeys(names)
    return dict(zip(names, interval, strict=True))


def _build_difference_columns(name: str, difference: Comparison | None) -> dict[str, float | None]:
    if difference is None:
        return {name: None, **_build_interval_columns(f"{name}_", None), f"{name}_p": None}
    interval_columns = _build_interval_columns(f"{name}_", difference.interval)
    return {name: difference.value, **interval_columns, f"{name}_p": difference.p_value}
