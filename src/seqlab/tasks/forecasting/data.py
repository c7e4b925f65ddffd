"""The base class of forecasting data: series that are split by time, scaled by their training rows, and windowed."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from annotated_types import Len
from numpy.typing import NDArray
from torch import Tensor

from seqlab.bounds import Count, Positive
from seqlab.data.base import Data, Split
from seqlab.data.overlap import Fingerprints
from seqlab.data.record import StoredRun
from seqlab.data.stream import Indices
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.audit import build_audit, describe_windows, format_names, list_window_notes
from seqlab.tasks.forecasting.export import (
    StoredReading,
    build_prediction_table,
    load_saved_split,
    matches_stored_run,
    recover_reader_settings,
    save_split,
)
from seqlab.tasks.forecasting.metadata import (
    SeriesMetadata,
    fit_effects,
    fit_naive_errors,
    fit_scaler,
    fit_season,
    resolve_window,
)
from seqlab.tasks.forecasting.series import Series, Span, SplitBy, compute_spans
from seqlab.tasks.forecasting.timeline import Cycle, compute_calendar_features
from seqlab.tasks.forecasting.windows import WindowBatch, Windows, get_eval_batch_size
from seqlab.utils.files import format_csv, write_text


@dataclass(kw_only=True, eq=False)
class ForecastingData(Data):
    """A subclass implements `read`. Loading sets `windows`, which has the series, its splits and its metadata."""

    lookback: Count | None
    horizon: Count | None
    season: Count | None
    split: Annotated[list[Positive], Len(3, 3)]
    calendar: list[Cycle]
    holidays: str | None
    batch_windows: Count
    split_by: SplitBy | None = None

    unit = "windows"
    batch_size_field = "batch_windows"
    metadata_keys = ("series",)
    model_inputs = ("calendar", "holidays", "split_by")
    deciding_settings = ("season", "inputs")
    training_settings = (
        *("lookback", "horizon", "season", "split", "calendar", "holidays", "targets", "inputs"),
        *("future", "split_by", "batch_windows", "default_steps"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stored_reading: StoredReading | None = None  # `convert_stored_run` sets it.
        self._untrained_names: list[str] = []  # The series that are scored but were not trained on.

    @abstractmethod
    def read(self, trained: SeriesMetadata | None = None) -> Series:
        """Read the series. With `trained`, read the columns and the frequency of that model."""

    def read_stored_candidates(self, trained: SeriesMetadata) -> Iterator[Series]:
        """Yield each reading of the data that a run of format 1 or 2 with the metadata `trained` may have used."""
        yield self.read(trained)

    @property
    def resolved_split_by(self) -> SplitBy:
        return self.split_by or "time"

    # Loading

    def load(self) -> None:
        if self.stored_reading:
            metadata = SeriesMetadata(**self.stored_reading["metadata"])
            series, spans = self._read_as_stored(metadata)
        else:
            series, spans = self._split_series(self.read())
            metadata = self._fit_metadata(series, spans)
        self._build_windows(series, spans, metadata, metadata)
        # The last training time is known only once the windows are.
        self.windows.metadata = self.windows.scoring_metadata = replace(
            metadata,
            time_columns=series.audit.get("time"),
            is_clock=series.timeline.is_clock,
            last_training_time=float(self.windows.get_times("train", metadata.horizon - 1).max()),
        )

    def load_split(self, split: Split, metadata: dict[str, Any], exported: Path | None) -> None:
        trained = SeriesMetadata(**metadata["series"])
        if exported is not None:
            series, span = load_saved_split(exported / f"{split}.npz", trained)
            self._build_windows(series, {split: span}, trained, trained)
            return
        series, spans = self._split_series(self.read(trained))
        self._untrained_names = sorted(set(series.names) - set(trained.names))
        if self._matches_stored_run(series, spans, trained):
            self._build_windows(series, {split: spans[split]}, trained, trained)
        else:  # The model keeps its training scale, but errors are scaled by the scored series' own training rows.
            fitted = trained.refit(series, spans["train"].ends)
            self._build_windows(series, {split: spans[split]}, trained.merge_scaling(fitted), fitted)

    def _split_series(self, series: Series) -> tuple[Series, dict[str, Span]]:
        """Drop the rows after each series' last target, which only a forecast uses, and split the rest."""
        ends = series.find_ends(series.observed.any(axis=1))
        keeps_trailing_rows = self.stored_reading is not None and self.stored_reading["keeps_trailing_rows"]
        if (ends < series.ends).any() and not keeps_trailing_rows:
            series = series.select_rows(series.starts, np.maximum(ends, series.starts + 1))
        return series, compute_spans(series, self.split, self.resolved_split_by)

    def _fit_metadata(self, series: Series, spans: dict[str, Span]) -> SeriesMetadata:
        """Fit the window, the scaling, the season and the effects of the future columns on the training rows."""
        lookback, horizon = resolve_window(series, spans, self.lookback, self.horizon, self.season)
        if series.timeline.is_clock and (self.holidays or set(self.calendar) - {"hour"}):
            raise SeqlabError(
                "The time column has no dates, so data.calendar can only be [hour], with no data.holidays."
            )
        train_ends = spans["train"].ends
        metadata = SeriesMetadata(
            targets=series.targets,
            inputs=series.inputs,
            future=series.future,
            names=series.names,
            named_by=series.id_columns,
            **fit_scaler(series, train_ends),
            lookback=lookback,
            horizon=horizon,
            season=self.season or 1,
            calendar_width=2 * len(self.calendar) + bool(self.holidays) + len(series.future),
            frequency=series.timeline.frequency,
            slots=series.timeline.slots,
            uses_local_clock=True,
            holidays_span_step=True,
        )
        is_empty = np.isnan(metadata.mean_array).all(axis=0)
        if is_empty.any():
            raise SeqlabError(
                f"The column {series.columns[is_empty.argmax()]!r} has no value in the training rows. "
                "Leave it out of data.targets and data.inputs."
            )
        if self.season is None:
            metadata = replace(metadata, season=fit_season(series, spans["train"], metadata))
        effects = fit_effects(series, train_ends, metadata)
        return replace(metadata, effects=effects, **fit_naive_errors(series, train_ends, metadata))

    def _build_windows(
        self, series: Series, spans: dict[str, Span], metadata: SeriesMetadata, scoring_metadata: SeriesMetadata
    ) -> None:
        if not scoring_metadata.has_scale.any():
            raise SeqlabError(
                f"data.targets: {format_names(series.targets)} never varies in the training rows, so no error can be "
                "scaled. Choose other data.targets, or a longer training part in data.split."
            )
        date_features = self.compute_date_features(series, metadata, series.timeline.steps, slice(None))
        self.windows = Windows(series, spans, metadata, scoring_metadata, date_features)

    def compute_date_features(
        self, series: Series, metadata: SeriesMetadata, steps: pd.Index, rows: Indices | slice
    ) -> Tensor:
        """Return the calendar features of `steps`, as `metadata` defines them. `rows` of `series` give the UTC offsets."""
        if metadata.uses_local_clock:
            steps = series.get_local_times(steps, rows)
        frequency = metadata.frequency if metadata.holidays_span_step else "D"
        return torch.from_numpy(compute_calendar_features(steps, self.calendar, self.holidays, frequency))

    def metadata(self) -> dict[str, Any]:
        return {"series": asdict(self.windows.metadata)}

    # Runs of format 1 or 2

    def convert_stored_run(self, stored: StoredRun) -> dict[str, Any]:
        return recover_reader_settings(stored)

    def _read_as_stored(self, metadata: SeriesMetadata) -> tuple[Series, dict[str, Span]]:
        """Return the first reading of the data that matches `stored_reading`, whose metadata is `metadata`."""
        for candidate in self.read_stored_candidates(metadata):
            if metadata.names:  # Format 2 skipped a series whose name begins like a comment.
                is_stored = np.isin(candidate.names, metadata.names)
                selected = candidate.select_rows(candidate.starts[is_stored], candidate.ends[is_stored])
                candidate = replace(selected, names=np.array(candidate.names)[is_stored].tolist())
            if candidate.names == metadata.names:
                series, spans = self._split_series(candidate)
                if self._matches_stored_run(series, spans, metadata):
                    return series, spans
        raise SeqlabError(
            "The data does not give the values and the split that the stored run recorded. Either the file has "
            "changed, or the release that trained the run read it differently. `seqlab evaluate` still works on the "
            "run's own splits. To train on the data as it is read now, start a new run with another out=DIRECTORY."
        )

    def _matches_stored_run(self, series: Series, spans: dict[str, Span], metadata: SeriesMetadata) -> bool:
        if self.stored_reading is None:
            return False
        return matches_stored_run(series, spans, metadata, self.stored_reading["checksum"])

    # Batching

    def gather(self, split: str, indices: Indices) -> WindowBatch:
        return self.windows.gather(split, indices)

    def lengths(self, split: str) -> NDArray[np.int32]:
        length = max(self.windows.metadata.lookback, self.windows.metadata.horizon)
        return np.full(len(self.windows.origins[split]), length, np.int32)

    def plan_scoring(self, split: str) -> list[Indices]:
        batch_size = get_eval_batch_size(self.windows.metadata)
        window_count = self.count(split)
        return np.split(np.arange(window_count), range(batch_size, window_count, batch_size))

    # The run's record

    def get_resolved_settings(self) -> dict[str, Any]:
        metadata = self.windows.metadata
        return {"lookback": metadata.lookback, "horizon": metadata.horizon, "season": metadata.season}

    def fingerprints(self, split: str) -> list[Fingerprints]:
        return [self.windows.compute_fingerprints(split)]

    def count_other_overlap(self, split: str) -> dict[str, int]:
        """Count the windows that begin no later than the last training time of a model of several series."""
        metadata = self.windows.metadata
        if metadata.last_training_time is None or not metadata.named_by:
            return {}
        count = int((self.windows.get_times(split) <= metadata.last_training_time).sum())
        return {"train_times": count} if count else {}

    def scored_digest(self, split: Split) -> str:
        return self.windows.compute_target_digest(split)

    def audit(self) -> dict[str, Any]:
        return build_audit(self.windows, self.resolved_split_by)

    def describe(self) -> str:
        return describe_windows(self.windows, self.audit(), self.get_score_notes("test"))

    def get_score_notes(self, split: Split) -> list[str]:
        notes = list_window_notes(self.windows, split)
        if self._untrained_names:
            names = format_names(self._untrained_names)
            notes.append(f"The model was not trained on {len(self._untrained_names):,} series: {names}.")
        has_several_series = len(self.windows.series.names) > 1
        if self.split_by == "series" and has_several_series and self.windows.metadata.last_training_time is None:
            notes.append("Each series is split by its own rows, so training may have covered the scored times.")
        return notes

    def export(self, directory: Path) -> None:
        windows = self.windows
        for split in ("val", "test"):
            save_split(windows.series, windows.spans[split], windows.metadata.lookback, directory / f"{split}.npz")

    def write_predictions(self, split: Split, predictions: Tensor, directory: Path) -> None:
        write_text(directory / f"{split}.csv", format_csv(build_prediction_table(self.windows, split, predictions)))
