"""Describe forecasting data: the audit that a result stores, its text, and the notes that accompany a score."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from seqlab.tasks.forecasting.series import Series, SplitBy, concatenate_ranges
from seqlab.tasks.forecasting.windows import Windows

_MAX_LISTED_NAMES = 20


def build_audit(windows: Windows, split_by: SplitBy) -> dict[str, Any]:
    """Return the columns, the reading of the table, and the time range and size of each split."""
    series, metadata = windows.series, windows.metadata
    audit = {"targets": metadata.targets, "inputs": metadata.inputs, "future": metadata.future, **series.audit}
    audit["split_by"] = split_by
    for split, span in windows.spans.items():
        times = series.timeline.steps[concatenate_ranges(*span)]
        first, last = series.timeline.format_steps(times[[times.argmin(), times.argmax()]])
        audit[split] = {"from": str(first), "to": str(last), "windows": len(windows.origins[split])}
        if metadata.names:
            audit[split]["series"] = len(np.unique(windows.get_series_indices(split)))
    # The number of windows that share a time with any one window.
    audit["test"]["overlapping"] = (2 * metadata.horizon - 1) * audit["test"].get("series", 1)
    return audit


def describe_windows(windows: Windows, audit: dict[str, Any], test_notes: list[str]) -> str:
    """Return `audit` and `test_notes` as the text that is shown before training."""
    metadata = windows.metadata
    lines = []
    for role in ("targets", "inputs", "future"):
        if audit[role]:
            lines.append(f"{role:<8}{format_names(audit[role])}")
    if metadata.names:
        method = "at the same times" if audit["split_by"] == "time" else "each by its own rows"
        id_columns = ", ".join(metadata.named_by)
        lines.append(f"series  {len(metadata.names):,} by {id_columns}, split {method}: {format_names(metadata.names)}")
    if audit["left_out"]:
        lines.append("unused  " + format_names([f"{name} ({reason})" for name, reason in audit["left_out"].items()]))

    time_source = ", ".join(audit["time"]) or "the order of the rows"
    steps = f"steps of {metadata.frequency}"
    if metadata.slots:
        steps += f", of which {len(metadata.slots):,} a week occur"
    lines.append(f"time    {time_source}; {steps}; season {metadata.season}")
    gaps = "{missing_steps:,} missing steps, {empty_cells:,} empty cells, {repeated_rows:,} repeated rows"
    if audit["skipped_lines"]:
        gaps += f"; line(s) {format_names(audit['skipped_lines'])} skipped"
    lines.append(f"gaps    {gaps.format(**audit)}")

    lines.append(f"window  {metadata.lookback} steps in, {metadata.horizon} out")
    for split in windows.spans:
        lines.append(f"{split:<8}" + "{from} to {to}: {windows:,} windows".format(**audit[split]))
    saving_stride = windows.get_saving_stride("test")
    if saving_stride > 1:
        lines.append(f"saved   1 in {saving_stride} test forecasts; all are scored")
    for note in test_notes:
        lines.append(f"note    test: {note}")
    unused_row_count = (windows.series.ends - windows.spans["test"].ends).sum()
    if unused_row_count:
        lines.append(f"unused  the last {unused_row_count:,} rows, which lie past data.split")
    return "\n".join(lines)


def list_window_notes(windows: Windows, split: str) -> list[str]:
    """Return a sentence for each reason why series or windows of `split` are not scored, or are scored differently."""
    series = windows.series
    has_scale = windows.scoring_metadata.has_scale
    notes = []
    unscaled = _get_target_labels(series, np.flatnonzero(~has_scale).tolist())
    if unscaled:
        notes.append(
            f"{len(unscaled):,} series are not scored, because their training rows are constant or too few to "
            f"give a scale: {format_names(unscaled)}."
        )
    nonseasonal = _get_target_labels(series, windows.scoring_metadata.nonseasonal_indices)
    if nonseasonal:
        notes.append(
            f"MASE is not seasonal for {len(nonseasonal):,} series, whose seasonal error on the training rows is "
            f"zero or undefined: {format_names(nonseasonal)}."
        )
    if windows.strides[split] > 1:
        notes.append(f"One window in {windows.strides[split]} is scored.")
    lacks_window = has_scale.any(axis=1)
    lacks_window[windows.get_series_indices(split)] = False
    if lacks_window.any():
        names = [series.names[index] for index in np.flatnonzero(lacks_window)]
        notes.append(f"{len(names):,} series have no window in this part, and are not scored: {format_names(names)}.")
    return notes


def _get_target_labels(series: Series, indices: Iterable[int]) -> list[str]:
    """Return a label for each of `indices` into the flattened (series, targets)."""
    labels = []
    for index in indices:
        series_index, target_index = divmod(index, len(series.targets))
        if not series.names:
            labels.append(series.targets[target_index])
        elif len(series.targets) == 1:
            labels.append(series.names[series_index])
        else:
            labels.append(f"{series.targets[target_index]} of {series.names[series_index]}")
    return labels


def format_names(names: Sequence[object]) -> str:
    """Join the first few `names`, and count the rest."""
    text = ", ".join(map(str, names[:_MAX_LISTED_NAMES]))
    if len(names) > _MAX_LISTED_NAMES:
        text += f" and {len(names) - _MAX_LISTED_NAMES:,} more"
    return text
