"""Read a table into columns of numbers, dates and text. Each type and decimal mark holds for the whole file."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched, islice
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from seqlab.data.rows import Row
from seqlab.data.table import CellKind, Table
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.reading.numbers import (
    are_units_compatible,
    get_valid_marks,
    is_missing,
    normalize_cell,
    parse_numbers,
)

MAX_CELLS = 200_000_000
_MAX_FOOTER_ROWS = 20
_SAMPLE_SIZE = 20
_CHUNK_ROWS = 256  # Small chunks stay in the CPU's cache, and are freed before the garbage collector scans them.
_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|(nov|dec)(ember)?)"
)
_DATE_OR_CLOCK = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d{8}t\d|\d{4}年|\d\d?:\d\d"  # A day in digits, or a clock
    rf"|(\w+,? )?(\d\d?(st|nd|rd|th|\.)?[ -])?{_MONTH}\.?(,?[ -]\d|$)"  # With the month's name
    r"|\d{4}([-/]|[- ]?[qmw])\d\d?$|q?\d\d?[-/]\d{4}$|q\d \d{4}$",  # A quarter, a month or a week
    re.IGNORECASE,
)
_TOTAL = re.compile(
    r"(grand |sub)?(total[es]?|totaal|sum(me)?|gesamt|average|mean|итого|[合总總][计計])\b", re.IGNORECASE
)
_BARE_NUMBER = re.compile(r"-?\d+([.,]\d+)?")
_ROW_COUNT = re.compile(r"\(?\d+ rows?\b", re.IGNORECASE)  # As database clients print it.
_HORIZONTAL_RULE = re.compile(r"[\s=_+:*-]*[=_*-]{3}[\s=_+:*-]*")
# In a chunk: a cell with a point or a comma, unless it has the ambiguous form 1.234.
_CELL_WITH_MARK = re.compile(r"\0(?!-?[1-9]\d{0,2}[.,]\d{3}\0)([^\0.,]*[.,][^\0]*)")

CellType = Literal["number", "date", "missing", "text"]
Chunks = list[str]  # A column's cells. Each chunk joins its cells with NUL, which takes far less memory than a list.


class Cells(NamedTuple):
    """A column as text. The cell of row i is `distinct[indices[i]]`."""

    indices: NDArray[np.int64]
    distinct: list[str]


@dataclass
class Columns:
    table: Table
    names: list[str]
    lines: NDArray[np.int64]  # The line number of each row.
    numbers: dict[str, NDArray[np.float64]] = field(default_factory=dict)  # NaN for a missing value.
    date_names: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # Raised only if the column is used as numbers.
    skipped_lines: list[int] = field(default_factory=list)  # Totals and notes below the data.
    chunks: dict[str, Chunks] = field(default_factory=dict)
    cells: dict[str, Cells] = field(default_factory=dict)  # The cache of `get_cells`.

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def text_names(self) -> list[str]:
        return [name for name in self.names if name not in self.numbers and name not in self.date_names]

    def find_name(self, name: str, setting: str) -> str:
        """Return the table's spelling of the column `name`, which `setting` gave."""
        if name in self.numbers or name in self.cells:
            return name
        return self.table.names[self.table.get_column_index(name, setting)]

    def get_cells(self, name: str) -> Cells:
        """Return the column `name` as it is written, so that an id keeps its leading zeros."""
        if name not in self.cells:
            stripped = list(map(str.strip, "\0".join(self.chunks[name]).split("\0")))
            indices, distinct = pd.factorize(np.array(stripped, object))
            self.cells[name] = Cells(indices, distinct.tolist())
        return self.cells[name]

    def get_cell(self, name: str, row: int) -> str:
        indices, distinct = self.get_cells(name)
        return distinct[indices[row]]

    def check_numbers(self, name: str) -> None:
        if name in self.errors:
            raise SeqlabError(f"{self.name}, {self.errors[name]}")

    def convert_flags(self, name: str) -> None:
        """If the column `name` holds only true and false, or yes and no, convert them to 1 and 0."""
        if name in self.numbers:
            return
        flags = {"true": 1, "yes": 1, "false": 0, "no": 0, "": np.nan, "na": np.nan}
        indices, distinct = self.get_cells(name)
        if all(cell.casefold() in flags for cell in distinct):
            self.numbers[name] = np.array([flags[cell.casefold()] for cell in distinct], float)[indices]


def get_cell_type(cell: str, missing: Sequence[str] = ()) -> CellType:
    if _BARE_NUMBER.fullmatch(cell) and cell not in missing:  # The fast path.
        return "number"
    if is_missing(cell) or cell.strip() in missing:
        return "missing"
    if _DATE_OR_CLOCK.match(normalize_cell(cell)):
        return "date"
    return "number" if get_valid_marks(cell) else "text"


def classify_cell(cell: str, missing: Sequence[str] = ()) -> CellKind:
    cell_type = get_cell_type(cell, missing)
    if cell_type == "missing" or cell_type == "text":
        return cell_type
    return "value"


def skip_comments(rows: Iterator[Row]) -> Iterator[Row]:
    """Skip horizontal rules and comments. A row that begins with "# " is data if it, or its series, has a value."""
    series_names = set()
    for line, cells in rows:
        first_cell = cells[0]
        if first_cell[:1].isalnum() or line == 0:
            yield line, cells
        elif first_cell.startswith(("# ", "##")):
            if first_cell in series_names or "value" in map(classify_cell, cells[1:]):
                series_names.add(first_cell)
                yield line, cells
        elif not _HORIZONTAL_RULE.fullmatch(" ".join(cells)):
            yield line, cells


def read_columns(table: Table, decimal_mark: str | None, missing: Sequence[str]) -> Columns:
    """Read all rows of `table`. `decimal_mark` is inferred if it is None, and `missing` lists more missing markers."""
    if not table.head:
        raise SeqlabError(f"{table.name} has no column of numbers. It needs rows of values, separated by , ; | or TAB.")
    columns = _read_chunks(table)
    number_chunks = {}
    for name, chunks in columns.chunks.items():
        column_type = _infer_column_type(chunks, missing)
        if column_type == "date":
            columns.date_names.append(name)
        elif column_type == "number":
            number_chunks[name] = chunks

    _check_last_skipped_row(columns, list(number_chunks))

    if decimal_mark is None and table.separator is None:  # Workbooks, JSON and Parquet have typed numbers.
        decimal_mark = "."
    column_marks = {name: decimal_mark or _infer_decimal_mark(chunks) for name, chunks in number_chunks.items()}
    file_marks = set(column_marks.values()) - {None}
    file_mark = file_marks.pop() if len(file_marks) == 1 else None
    missing_markers = frozenset(["", "NA", *missing])
    for name, chunks in number_chunks.items():
        mark = column_marks[name] or file_mark
        cell_chunks = (chunk.split("\0") for chunk in chunks)
        columns.numbers[name], first_rows = parse_numbers(cell_chunks, mark or ".", missing_markers)
        error = None
        if mark is None and table.separator != ",":
            error = _find_ambiguous_number(columns, name)
        error = error or _find_inconsistent_cell(columns, name, first_rows, mark or ".")
        if error:
            columns.errors[name] = error
    return columns


def _find_inconsistent_cell(columns: Columns, name: str, first_rows: dict[str | None, int], mark: str) -> str | None:
    """Return an error for the first cell of the column `name` that is no number, or has a conflicting unit.

    `first_rows` comes from `parse_numbers`.
    """
    for index, (unit, row) in enumerate(first_rows.items()):
        if unit is None:
            return (
                f"line {columns.lines[row]}: {columns.get_cell(name, row)!r} in the column {name!r} is not a number "
                f"with the decimal mark {mark!r}. Correct it, list it in data.missing=[...] if it means a missing "
                "value, or set data.decimal."
            )
        for other_unit, other_row in islice(first_rows.items(), index):
            if not are_units_compatible(unit, other_unit):
                return (
                    f"line {columns.lines[row]}: the column {name!r} mixes {other_unit} and {unit}: "
                    f"{columns.get_cell(name, row)!r} here, and {columns.get_cell(name, other_row)!r} in line "
                    f"{columns.lines[other_row]}. Use one unit."
                )
    return None


def _check_last_skipped_row(columns: Columns, number_names: list[str]) -> None:
    """Raise an error if the row above the first data row is a data row with text in it, and not the header."""
    preamble = columns.table.preamble
    if len(preamble) < 2:
        return
    line, cells = preamble[-1]
    column_types = dict.fromkeys(number_names, "number") | dict.fromkeys(columns.date_names, "date")
    has_value = False
    for name, cell in zip(columns.names, cells, strict=False):
        has_value |= get_cell_type(cell) == column_types.get(name)
    for header_line, header_cells in preamble[:-1]:
        if has_value and list(map(get_cell_type, header_cells)) == ["text"] * len(columns.names):
            raise SeqlabError(
                f"{columns.name}, line {line}, has both values and text, below the header in line {header_line}: "
                f"{', '.join(cells[:10])}. Correct it, or list the words for a missing value in data.missing."
            )


def _read_chunks(table: Table) -> Columns:
    """Read the rows of `table` as text, except for a footer of totals and notes."""
    width = len(table.names)
    lines: list[int] = []
    chunks: dict[str, Chunks] = {name: [] for name in table.names}

    def append_rows(rows: list[Row]) -> None:
        for line, cells in rows:
            lines.append(line)
            if len(cells) != width:
                if any(map(str.strip, cells[width:])):
                    raise table.make_row_width_error(line, cells)
                cells[:] = (cells + [""] * width)[:width]
        if len(lines) * width > MAX_CELLS:
            raise SeqlabError(f"{table.name} has more than the limit of {MAX_CELLS:,} cells.")
        transposed = zip(*(cells for _, cells in rows), strict=True)
        for name, column in zip(table.names, transposed, strict=False):
            chunks[name].append("\0".join(column))
            if chunks[name][-1].count("\0") >= len(column):
                raise SeqlabError(f"{table.name}, lines {rows[0][0]} to {rows[-1][0]}: {name!r} has a NUL character.")

    last_rows: list[Row] = []
    for rows in batched(table, _CHUNK_ROWS):
        last_rows += rows
        append_rows(last_rows[:-_MAX_FOOTER_ROWS])
        del last_rows[:-_MAX_FOOTER_ROWS]
    footer_start = _find_footer_start([cells for _, cells in last_rows], width)
    append_rows(last_rows[:footer_start])
    skipped_lines = [line for line, _ in last_rows[footer_start:]]
    return Columns(table, table.names, np.array(lines), skipped_lines=skipped_lines, chunks=chunks)


def _find_footer_start(rows: list[list[str]], width: int) -> int:
    """Return the index of the first of the totals and notes that end `rows`. Any other row is data."""
    start = len(rows)
    while start > 1:
        cells = rows[start - 1]
        types = ["text" if _ROW_COUNT.match(cell) else get_cell_type(cell) for cell in cells]
        if "text" not in types or "date" in types:
            break
        label_index = types.index("text")
        label = cells[label_index].strip()
        if any(cells[label_index] in other[label_index : label_index + 1] for other in rows[: start - 1]):
            break  # The label names a series.
        is_total = _TOTAL.match(label) and "number" not in types[:label_index]
        is_note = "number" not in types and (width > 1 or " " in label)
        if not (is_total or is_note):
            break
        start -= 1
    return start


def _infer_column_type(chunks: Chunks, missing: Sequence[str]) -> CellType:
    """Return the type of most distinct cells. The parsers of numbers and dates then check every cell."""
    first_types = {get_cell_type(cell, missing) for cell in chunks[0].split("\0")[:_SAMPLE_SIZE]}
    if first_types in ({"number"}, {"date"}):
        return first_types.pop()
    distinct = list(dict.fromkeys("\0".join(chunks).split("\0")))
    sample = distinct[:: len(distinct) // (5 * _SAMPLE_SIZE) + 1]
    counts = Counter(get_cell_type(cell, missing) for cell in sample)
    candidates: list[CellType] = ["number", "date", "text"]
    return max(candidates, key=counts.__getitem__)


def _infer_decimal_mark(chunks: Chunks) -> str | None:
    """Return the decimal mark of the first unambiguous numbers, wherever they are, or None if there are none."""
    marks: list[str] = []
    for chunk in chunks:
        if "." not in chunk and "," not in chunk:
            continue
        for match in _CELL_WITH_MARK.finditer(f"\0{chunk}\0"):
            valid_marks = get_valid_marks(match[1])
            if len(valid_marks) == 1:
                marks += valid_marks
            if len(marks) == _SAMPLE_SIZE:
                return max(".,", key=marks.count)
    return max(".,", key=marks.count) if marks else None


def _find_ambiguous_number(columns: Columns, name: str) -> str | None:
    """Return an error for a column whose marks may all be thousands separators, as in 950 and 1.243."""
    if not any("." in chunk or "," in chunk for chunk in columns.chunks[name]):
        return None
    indices, distinct = columns.get_cells(name)
    numbers = [cell for cell in distinct if not is_missing(cell)]
    ambiguous = [cell for cell in numbers if "." in cell or "," in cell]
    # Points in every cell are a fixed format such as %.3f, except among semicolons, which go with decimal commas.
    is_fixed_format = columns.table.separator != ";" and all("." in cell for cell in numbers)
    if not ambiguous or is_fixed_format:
        return None
    line = columns.lines[np.argmax(indices == distinct.index(ambiguous[0]))]
    return (
        f"line {line}: {ambiguous[0]!r} in the column {name!r} may have a decimal mark or a thousands separator. "
        "Set data.decimal=point or data.decimal=comma."
    )
