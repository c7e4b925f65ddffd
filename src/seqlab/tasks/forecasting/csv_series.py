"""Series from a table: the user's own, or a public one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from seqlab.data.downloads import fetch_file
from seqlab.data.rows import NAMED_FORMATS, WORKBOOKS, get_format_suffix, parse_delimited_lines, read_rows
from seqlab.data.table import Table, build_table
from seqlab.data.text import detect_encoding
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.data import ForecastingData
from seqlab.tasks.forecasting.metadata import SeriesMetadata
from seqlab.tasks.forecasting.reading import wide
from seqlab.tasks.forecasting.reading.alignment import Repeated
from seqlab.tasks.forecasting.reading.columns import Columns, classify_cell, read_columns, skip_comments
from seqlab.tasks.forecasting.reading.dates import TimeType, find_time_columns, parse_times
from seqlab.tasks.forecasting.reading.selection import ColumnSelection, build_series, find_unordered_steps
from seqlab.tasks.forecasting.series import Series
from seqlab.tasks.forecasting.timeline import Timeline, is_numeric_frequency
from seqlab.utils.files import compute_sha256

_DECIMAL_MARKS = {"point": ".", "comma": ",", None: None}
Name = str | int  # A column may be called 3.
Names = Name | list[Name] | None


def _list_names(names: Names) -> list[str] | None:
    """Return a setting of one or several column names as a list of strings."""
    if names is None:
        return None
    if not isinstance(names, list):
        names = [names]
    return list(map(str, names))


@dataclass(kw_only=True, eq=False)
class CsvSeries(ForecastingData):
    path: str | None
    time: Names
    targets: Names
    inputs: Names
    frequency: str | float | None
    day_first: bool | None
    decimal: Literal["point", "comma"] | None
    missing: list[str | int | float] | None
    repeated: Repeated
    series: Names = None
    future: Names = None
    encoding: str | None = None
    sheet: str | None = None
    layout: Literal["auto", "long", "wide"] = "auto"
    time_type: TimeType | None = None

    path_settings = ("path",)

    def get_path(self) -> Path:
        if self.path is None:
            raise SeqlabError("data.path is not set. Name the series, as in data.path=FILE.csv.")
        if not Path(self.path).is_file():
            raise SeqlabError(f"data.path names {self.path}, which is not a file.")
        return Path(self.path)

    def checksums(self) -> dict[str, str]:
        return {"series": compute_sha256(self.get_path())}

    def get_canonical_settings(self) -> dict[str, Any]:
        return {"missing": self.missing or []}

    def validate_for_training(self) -> None:
        if self.missing is None:
            self.windows.series.check_missing_codes()

    def unused_settings(self) -> list[str]:
        unused = []
        if get_format_suffix(self.get_path()) not in WORKBOOKS:
            unused.append("sheet")
        if len(self.windows.series.starts) == 1:
            unused.append("split_by")
        return unused

    def read(self, trained: SeriesMetadata | None = None) -> Series:
        return self.read_table(self.get_path(), trained)

    def read_table(self, source: Path | pd.DataFrame, trained: SeriesMetadata | None) -> Series:
        """Read a file or a frame. With `trained`, read the columns and the frequency of that model."""
        decimal = "point" if isinstance(source, pd.DataFrame) else self.decimal
        columns = read_columns(self._open_table(source), _DECIMAL_MARKS[decimal], self._missing_markers)
        series = self._build_series(columns, _list_names(self.time), trained)
        if trained and series.audit["time"] and series.timeline.frequency != trained.frequency:
            raise SeqlabError(
                f"{columns.name} has steps of {series.timeline.frequency}, but the model was trained on steps of "
                f"{trained.frequency}. Check data.time and data.frequency."
            )
        if trained and self.missing is None and self.stored_reading is None:
            series.check_missing_codes()
        return series

    def read_stored_candidates(self, trained: SeriesMetadata) -> Iterator[Series]:
        yield self._read_stored_candidate(trained, _DECIMAL_MARKS[self.decimal])
        for decimal_mark in ".,":  # Format 2 chose it from the first rows, and did not record it.
            with suppress(SeqlabError):
                yield self._read_stored_candidate(trained, decimal_mark)

    def _read_stored_candidate(self, trained: SeriesMetadata, decimal_mark: str | None) -> Series:
        table = self._open_table(self.get_path(), legacy_quoting=True)
        columns = read_columns(table, decimal_mark, self._missing_markers)
        columns.errors.clear()  # The caller compares the values with those that the run recorded.
        time_columns = _list_names(self.time) if trained.time_columns is None else trained.time_columns
        return self._build_series(columns, time_columns, trained)

    def _build_series(self, columns: Columns, time_columns: list[str] | None, trained: SeriesMetadata | None) -> Series:
        selection = ColumnSelection(*map(_list_names, [self.series, self.targets, self.inputs, self.future]))
        trained_timeline = None
        time_type = self.time_type
        if trained:
            selection = ColumnSelection(
                selection.series or trained.named_by, trained.targets, trained.inputs, trained.future
            )
            trained_timeline = Timeline(pd.Index([]), trained.frequency, trained.slots)
            if time_columns is None and trained.time_columns and set(trained.time_columns) <= set(columns.names):
                time_columns = trained.time_columns
            if time_type is None and self.stored_reading and trained.time_columns != []:
                time_type = "steps" if is_numeric_frequency(trained.frequency) else "dates"

        if self.layout == "wide":
            if self.time is not None:
                raise SeqlabError("data.time has no effect with data.layout=wide, where the header gives the times.")
            columns, selection.series = wide.convert_to_long(columns, selection.series)
            selection.targets = selection.targets or [wide.VALUE_COLUMN]
            time_columns = [wide.TIME_COLUMN]
        elif time_columns is None:
            time_columns = find_time_columns(columns, allow_ambiguous=self.stored_reading is not None)
            if self.layout == "auto" and trained is None:
                wide.check_long_layout(columns, has_time_column=bool(time_columns))
            if not time_columns:
                time_columns = find_unordered_steps(columns, selection.series)
        time_columns = [columns.find_name(name, "data.time") for name in time_columns]
        times = parse_times(columns, time_columns, self.day_first, time_type) if time_columns else None
        frequency = None if self.frequency is None else str(self.frequency)
        return build_series(columns, times, selection, frequency, self.repeated, trained_timeline)

    @property
    def _missing_markers(self) -> list[str]:
        return list(map(str, self.missing or []))

    def _open_table(self, source: Path | pd.DataFrame, legacy_quoting: bool = False) -> Table:
        separator: str | None
        if not isinstance(source, Path):  # A frame is parsed as CSV text, so that it is read exactly as its file is.
            has_index = any(source.index.names) or not pd.api.types.is_numeric_dtype(source.index)
            name = "the frame"
            separator = ","
            rows = parse_delimited_lines(source.to_csv(index=has_index, na_rep="NA").splitlines(), ",", name)
        elif get_format_suffix(source) == ".tsf":
            raise SeqlabError(
                f"{source} is a Monash .tsf file, with one series in each line. Convert it to a table with a header "
                "such as id,V1,V2 and set data.layout=wide, or to a table with a row for each series and time."
            )
        else:
            name = str(source)
            encoding = self.encoding
            if encoding is None and get_format_suffix(source) not in (*WORKBOOKS, *NAMED_FORMATS):
                encoding = detect_encoding(source)
            rows, separator = read_rows(source, encoding, self.sheet, legacy_quoting=legacy_quoting)
        classify = partial(classify_cell, missing=self._missing_markers)
        table = build_table(name, skip_comments(rows), separator, classify_cell=classify)
        if self.layout == "wide":
            wide.read_wide_header(table)
        return table


@dataclass(kw_only=True, eq=False)
class DownloadedSeries(CsvSeries):
    base_url: str
    name: str  # The file's path within the download cache.

    def get_path(self) -> Path:
        if self.path is not None:
            return super().get_path()
        return fetch_file(self.name, self.base_url)
