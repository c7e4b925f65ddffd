"""Find the header and the columns of a table, for every task."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode
from typing import Any, Literal

from seqlab.data.rows import ABSENT, Row, read_rows
from seqlab.errors import SeqlabError, suggest_name

CellKind = Literal["value", "missing", "text"]
ColumnUse = dict[str, list[Any]]  # The names under "used" and "left_out", and any "skipped_lines".
HeaderTest = Callable[[list[str], int], object]  # Takes a row's cells, and its offset from the first multi-cell row.
_HeaderLocation = tuple[list[str] | None, int]  # The header's cells, if there is one, and the first data row's index.
TEXT_NAMES = ("text", "sentence", "review", "message", "content", "comment", "document", "tweet", "body", "input")
_HEAD_ROW_COUNT = 200
_MAX_TITLE_ROWS = 20
_MAX_LISTED_COLUMNS = 20  # In a message.
_ONE_WORD = re.compile(r"([A-Za-z][\w.-]*\w( ?\(\w+\))?|[01])?")
_COLUMN_PHRASE = re.compile(
    r"([\w-]+ ){0,2}(text|sentence|segment|phrase|source|target|translation|reference)s?( [\w()-]+){0,2}", re.IGNORECASE
)


@dataclass(frozen=True)
class TableSettings:
    """The `data` settings that say how to read a table of text."""

    columns: Sequence[str | int] | None = None  # By name, or by number from 1.
    header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    # False for the files of a run of format 1 or 2: they raise no error for ambiguity, and keep their TSV quoting.
    validate: bool = True

    @property
    def column_names(self) -> list[str]:
        """The `columns` that are names instead of numbers."""
        return [column for column in self.columns or [] if isinstance(column, str)]


# Column names


def normalize_column_name(name: str) -> str:
    return re.sub(r'[\s_"]+', "", unicodedata.normalize("NFKC", name).casefold())


def get_base_name(name: str) -> str:
    """Return `name` without its parent, number and suffix: `Target text`, `target_2` and `pair.target` give `target`."""
    name = re.sub(r"([ ._(]*\d+\)?|[ _][a-d])$", "", name.strip(' "').casefold())
    return re.sub(r"[ _](text|sentence)$", "", name.rpartition(".")[2])


def find_columns(names: Sequence[str], base_names: Iterable[str | None]) -> list[int]:
    """Return the indices of the least nested `names` that have the first of `base_names` that occurs."""
    actual_base_names = list(map(get_base_name, names))
    for base_name in filter(None, base_names):
        depths = {}
        for index, actual in enumerate(actual_base_names):
            if actual == base_name.casefold():
                depths[index] = names[index].count(".")
        if depths:
            min_depth = min(depths.values())
            return [index for index in depths if depths[index] == min_depth]
    return []


def has_other_candidate_column(names: Sequence[str], index: int, base_names: Iterable[str]) -> bool:
    """Return whether another of `base_names` occurs in `names`, and is nested no deeper than the column `index`."""
    other_base_names = set(base_names) - {get_base_name(names[index])}
    max_depth = _get_nesting_depth(names[index])
    return any(get_base_name(name) in other_base_names and _get_nesting_depth(name) <= max_depth for name in names)


def _get_nesting_depth(name: str) -> int:
    """Return the number of parents of the field `name`. A list is not the parent of its items."""
    return re.sub(r"\.\d+$", "", name).count(".")


def _make_unique_names(cells: Sequence[str]) -> list[str]:
    names: dict[str, None] = {}
    for number, cell in enumerate(cells, start=1):
        name = " ".join(cell.split())
        if not name:
            name = f"column {number}"
        if name in names:
            name = f"{name} ({number})"
        names[name] = None
    return list(names)


def _count_filled_cells(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


@dataclass(eq=False)
class Table:
    """The column names and the data rows of a file. The rows can be iterated once."""

    name: str
    separator: str | None
    names: list[str]
    has_header: bool
    preamble: list[Row]  # The titles and the header.
    head: list[Row]  # The first data rows.
    tail: Iterator[Row]

    def __iter__(self) -> Iterator[Row]:
        return chain(self.head, self.tail)

    @property
    def titles(self) -> list[Row]:
        return self.preamble[:-1] if self.has_header else self.preamble

    def read_cells(self, indices: Sequence[int], settings: TableSettings) -> Iterator[Row]:
        """Yield each row's cells at `indices`, and check that the row matches the header."""
        width = len(self.names)
        max_index = max(indices)
        requires_fields = settings.validate and not settings.columns
        header_cells = None
        if self.has_header and settings.validate and width > 1:
            _, header_cells = self.preamble[-1]
        for line_number, cells in self:
            if cells == header_cells:
                raise SeqlabError(f"{self.name}, line {line_number}, repeats the header. Delete that line.")
            if len(cells) <= max_index or (len(cells) > width and any(map(str.strip, cells[width:]))):
                raise self.make_row_width_error(line_number, cells)
            selected = [cells[index] for index in indices]
            if selected[0] is ABSENT and requires_fields and all(cell is ABSENT for cell in selected):
                raise SeqlabError(
                    f"{self.name}, line {line_number}, has none of the fields {self.get_column_use(indices)['used']}. "
                    "Give all records the same fields, or set data.columns to read such a record as blank."
                )
            yield line_number, selected

    def make_row_width_error(self, line_number: int, cells: list[str]) -> SeqlabError:
        """Return the error for a row whose number of `cells` differs from the number of columns."""
        return SeqlabError(
            f"{self.name}, line {line_number}, has {len(cells)} cell(s) where the first row has {len(self.names)}. "
            "Quote a cell that contains the separator or a line break, and replace a TAB with a space."
        )

    @cached_property
    def _column_indices(self) -> dict[str, int]:
        """The index of each column by its exact name, and of the first column with each normalised name."""
        indices: dict[str, int] = {}
        for index, name in enumerate(self.names):
            indices.setdefault(normalize_column_name(name), index)
            indices[name] = index
        return indices

    def get_column_index(self, column: str | int, setting: str) -> int:
        """Return the index of `column`, the value of `setting`. Letter case and spacing count only to break a tie."""
        if isinstance(column, str):
            for name in (column, normalize_column_name(column)):
                if name in self._column_indices:
                    return self._column_indices[name]
        elif column <= len(self.names):
            return column - 1
        raise SeqlabError(f"{self.name} has no column {column!r} ({setting}). {suggest_name(str(column), self.names)}")

    def make_columns_error(self, expected: str, example: str) -> SeqlabError:
        """Return the error for a table in which the `expected` columns cannot be identified."""
        advice = f"Name the columns, as in data.columns={example}."
        cells = self.names
        description = "Its columns are"
        if self.head and not self.has_header:
            line_number, cells = self.head[0]
            description = f"Its first row, line {line_number}, is"
            advice += " If that row is data, set data.header=false, and give column numbers if they are needed."
        listing = "missing"
        if cells:
            listing = ", ".join(repr(cell[:30]) for cell in cells[:_MAX_LISTED_COLUMNS])
        return SeqlabError(f"It is not clear where {self.name} has {expected}. {description} {listing}. {advice}")

    def check_first_row(self, settings: TableSettings) -> None:
        """Raise an error if the first data row may be a title, or a header whose names were not recognised."""
        if self.has_header or not self.head or settings.header is not None or not settings.validate:
            return
        line_number, first_cells = self.head[0]
        first_cells = list(map(str.strip, first_cells))
        if len(first_cells) > 1 and first_cells[0] and not any(first_cells[1:]):
            raise SeqlabError(
                f"{self.name}, line {line_number}, may be a title: {first_cells[0][:40]!r}. "
                "If it is, delete it. If it is data, set data.header=false."
            )
        sentence_count = sum(" " in "".join(map(str.strip, cells)) for _, cells in self.head)
        has_sentences = len(self.head) > 3 and 2 * sentence_count > len(self.head)
        may_be_names = all(_ONE_WORD.fullmatch(cell) or _COLUMN_PHRASE.fullmatch(cell) for cell in first_cells)
        if may_be_names and (has_sentences or any(map(_COLUMN_PHRASE.fullmatch, first_cells))):
            listing = ", ".join(map(repr, first_cells[:_MAX_LISTED_COLUMNS]))
            raise SeqlabError(
                f"{self.name}, line {line_number}, may be a header: {listing}. "
                "If it is, name the columns in data.columns. If it is data, set data.header=false."
            )

    def get_column_use(self, indices: Sequence[int]) -> ColumnUse:
        """Return the audit's record of this table, of which the columns at `indices` are read."""
        use: ColumnUse = {
            "used": [self.names[index] for index in indices],
            "left_out": [name for index, name in enumerate(self.names) if index not in indices],
        }
        if self.titles:
            use["skipped_lines"] = [line_number for line_number, _ in self.titles]
        return use


def describe_columns(use_by_split: dict[str, ColumnUse]) -> list[str]:
    """Return a line of the printed audit for each split's table."""
    lines = []
    for split, use in use_by_split.items():
        line = f"columns {split}: {', '.join(use['used'])}"
        if use["left_out"]:
            line += f"; left out {', '.join(use['left_out'][:_MAX_LISTED_COLUMNS])}"
        if "skipped_lines" in use:
            line += f"; skipped the title on line {', '.join(map(str, use['skipped_lines']))}"
        lines.append(line)
    return lines


def convert_column_use(use: ColumnUse) -> dict[str, Any]:
    """Return the `TableSettings` values that select the columns which a stored audit lists in `use`."""
    if all(re.fullmatch(r"column \d+", name) for name in use["used"] + use["left_out"]):
        return {"columns": [int(name.removeprefix("column ")) for name in use["used"]], "header": False}
    return {"columns": use["used"], "header": True}


# Finding the header


def open_table(path: Path, settings: TableSettings, is_header: HeaderTest, keep_spaces: bool = False) -> Table:
    """Open the table of text at `path`. Unless `settings` name the columns, `is_header` recognises the header.

    `keep_spaces` keeps the spaces after a separator, unless the header has them too.
    """
    rows, separator = read_rows(
        path, settings.encoding, settings.sheet, keep_spaces=keep_spaces, legacy_quoting=not settings.validate
    )
    table = build_table(str(path), rows, separator, is_header=is_header, settings=settings)
    if not table.has_header:
        return table
    _, header_cells = table.preamble[-1]
    if keep_spaces and any(cell.startswith(" ") for cell in header_cells[1:]):
        return open_table(path, settings, is_header)
    if settings.validate and settings.header is None and not settings.column_names:
        _check_inferred_header(table, settings, is_header)
    return table


def _check_inferred_header(table: Table, settings: TableSettings, is_header: HeaderTest) -> None:
    """Raise an error if `table` could have no header, and a title or its first data row resembles the inferred one."""
    header_line, header_cells = table.preamble[-1]
    is_header_optional = settings.columns or table.separator == "\t" or len(table.names) == 1
    if header_line == 0 or not is_header_optional:
        return
    similar_lines = []
    for line_number, cells in table.titles:
        if _count_filled_cells(cells) >= _count_filled_cells(header_cells):
            similar_lines.append(line_number)
    for line_number, cells in table.head[:1]:
        if is_header(cells, 0):
            similar_lines.append(line_number)
    if similar_lines:
        raise SeqlabError(
            f"{table.name}, line {header_line}, may be the header, or data like line {similar_lines[0]}. Set "
            f"data.header=true to start after line {header_line}, or data.header=false to read every row."
        )


def build_table(
    name: str,
    rows: Iterator[Row],
    separator: str | None,
    *,
    classify_cell: Callable[[str], CellKind] | None = None,
    is_header: HeaderTest = lambda cells, offset: False,
    settings: TableSettings = TableSettings(),
) -> Table:
    """Return the table of `rows`, with the header that is among the first of them.

    In a table of values, which `classify_cell` identifies, the header is above the first values. In a table of text, it
    is the row with the names in `settings.columns`, or else the row that `is_header` accepts.
    """
    head = list(islice(rows, _HEAD_ROW_COUNT))
    head_cells = [cells for _, cells in head]
    header_cells: list[str] | None
    if not head:
        return Table(name, separator, [], False, [], [], rows)
    first_line_number, _ = head[0]
    if first_line_number == 0:  # The field names of JSON Lines or Parquet.
        header_cells = head_cells[0]
        data_index = 1
    elif classify_cell:
        header_cells, data_index = _find_header_by_values(head_cells, classify_cell)
    else:
        header_cells, data_index = _find_header_by_names(head_cells[:_MAX_TITLE_ROWS], is_header, settings)

    names = []
    data_cells = head_cells[data_index:]
    if header_cells:
        names = _make_unique_names(header_cells)
    elif data_cells:
        width = mode(map(len, data_cells)) if classify_cell else len(data_cells[0])
        names = _make_unique_names([""] * width)
    return Table(name, separator, names, header_cells is not None, head[:data_index], head[data_index:], rows)


def _find_header_by_names(rows: list[list[str]], is_header: HeaderTest, settings: TableSettings) -> _HeaderLocation:
    if settings.header is not False:
        # Rows with one filled cell above the first multi-cell row may be titles.
        first_index = next((index for index, cells in enumerate(rows) if _count_filled_cells(cells) > 1), 0)
        expected_names = set(map(normalize_column_name, settings.column_names))
        for index, cells in enumerate(rows):
            if expected_names:
                is_match = expected_names <= set(map(normalize_column_name, _make_unique_names(cells)))
            else:
                is_match = bool(is_header(cells, index - first_index))
            if is_match:
                return cells, index + 1
        if settings.header or expected_names:
            return rows[first_index], first_index + 1
    return None, next((index for index, cells in enumerate(rows) if len(cells) > 1), 0)


def _find_header_by_values(rows: list[list[str]], classify_cell: Callable[[str], CellKind]) -> _HeaderLocation:
    """Return the row above the first row of values, skipping a row of units, and the index of that first row."""
    rows = [list(map(str.strip, cells)) for cells in rows]
    width = mode(map(len, rows))
    kinds = [list(map(classify_cell, cells)) for cells in rows]
    column_counts = list(map(Counter, zip_longest(*kinds, fillvalue="missing")))
    value_columns = [index for index, counts in enumerate(column_counts) if counts["value"] > counts["text"]]
    if not value_columns:
        return None, len(rows)
    # The column with the fewest missing cells, usually the time, has no text in any data row.
    key_column = min(value_columns, key=lambda index: column_counts[index]["missing"])

    def is_data_row(index: int) -> bool:
        row_kinds = kinds[index] + ["missing"] * (len(column_counts) - len(kinds[index]))
        counts = Counter(row_kinds[column] for column in value_columns)
        filled_count = counts["value"] + counts["text"]
        if not filled_count:
            return "text" not in row_kinds and any(rows[index][key_column : key_column + 1])
        is_title = len(rows[index]) < width and filled_count == 1 and len(value_columns) > 1
        return not is_title and row_kinds[key_column] != "text" and counts["value"] >= counts["text"]

    data_index = 0
    default_names = list(map(str, range(width)))  # pandas names unnamed columns 0, 1, 2 ...
    if rows[0] == ["", *default_names[:-1]] or (width > 2 and rows[0] == default_names):
        data_index = 1
    while data_index < len(rows) and not is_data_row(data_index):
        data_index += 1
    candidates = []
    for index in range(max(0, data_index - 2), data_index):
        if 2 * _count_filled_cells(rows[index]) >= width and set(kinds[index]) != {"missing"}:
            candidates.append((rows[index] + [""] * width)[:width])
    if not candidates:
        return None, data_index
    # A unit is empty, or begins with a bracket, a degree sign or a percent sign.
    has_unit_row = all(candidates[0]) and any(cell[:1] in "([°%" for cell in candidates[-1])
    if has_unit_row:
        return candidates[0], data_index
    return candidates[-1], data_index
