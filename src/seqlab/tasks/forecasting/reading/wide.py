"""The wide layout, in which each row is a series and each column is a time step."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from seqlab.data.table import Table
from seqlab.errors import SeqlabError
from seqlab.tasks.forecasting.reading.columns import Cells, Columns, get_cell_type

TIME_COLUMN = "time"
VALUE_COLUMN = "value"
_MIN_STEP_COLUMNS = 12  # With fewer columns, a row is too short to be a series.
_NUMBERED_NAME = re.compile(r"(\D*)(\d+)")


def _find_step_names(names: Sequence[str]) -> list[str]:
    """Return the largest group of `names` that are dates, or that differ only in their number, as V1 and V2 do."""
    groups: dict[str, str | None] = {}
    for name in names:
        match = _NUMBERED_NAME.fullmatch(name)
        if get_cell_type(name) == "date":
            groups[name] = None
        elif match and match[1] != "column ":
            groups[name] = match[1]
    if not groups:
        return []
    largest_group = Counter(groups.values()).most_common(1)[0][0]
    return [name for name, group in groups.items() if group == largest_group]


def check_long_layout(columns: Columns, has_time_column: bool) -> None:
    """Raise an error if the rows of `columns` may be series and not time steps."""
    if len(columns.numbers) < _MIN_STEP_COLUMNS:
        return
    row_count = len(columns.lines)
    has_step_names = len(_find_step_names(list(columns.numbers))) >= _MIN_STEP_COLUMNS
    has_row_names = any(len(columns.get_cells(name).distinct) == row_count for name in columns.text_names)
    if has_time_column:  # In a wide file, that column would be the start of each series.
        may_be_wide = has_step_names and has_row_names
    else:
        may_be_wide = has_step_names or has_row_names or len(columns.numbers) > row_count
    if may_be_wide:
        raise SeqlabError(
            f"{columns.name} has {row_count:,} rows of {len(columns.numbers):,} numbers, and its layout is ambiguous. "
            "Set data.layout=wide if each row is a series, or data.layout=long if each row is a time step."
        )


def read_wide_header(table: Table) -> None:
    """Make the first row the header of `table` if it has none: dates and years are not recognised as names."""
    if table.has_header or not table.head:
        return
    line, cells = table.head.pop(0)
    names = [cell.strip() or f"column {number}" for number, cell in enumerate(cells, start=1)]
    step_names = _find_step_names(names)
    numbers = [int(name) for name in step_names if name.isdecimal()]
    is_increasing = all(first < second for first, second in pairwise(numbers))
    if 2 * len(step_names) < len(names) or len(set(names)) < len(names) or not is_increasing:
        raise SeqlabError(
            f"{table.name}, line {line}: data.layout=wide requires a header that names each step once, "
            "as in id,V1,V2 or id,2024-01-01,2024-01-02."
        )
    table.names = names


def convert_to_long(wide: Columns, series_columns: Sequence[str] | None) -> tuple[Columns, list[str]]:
    """Return a table with a row for each value of `wide`, and the columns that name its series."""
    id_names = [wide.find_name(name, "data.series") for name in series_columns or []]
    # M4 calls its first column V1, although it holds the ids.
    first_step = next((index for index, name in enumerate(wide.names) if name in wide.numbers), len(wide.names))
    step_names = _find_step_names([name for name in wide.names[first_step:] if name not in id_names])
    if len(step_names) < 2:
        raise SeqlabError(
            f"data.layout=wide requires columns that are named by dates or numbered, as in V1,V2, but {wide.name} has "
            f"{', '.join(wide.names[:10])}."
        )
    for name in step_names:
        if name not in wide.numbers:
            raise SeqlabError(f"The step {name!r} of {wide.name} holds text. List missing markers in data.missing.")
        wide.check_numbers(name)
    step_name_set = set(step_names)
    other_names = [name for name in wide.names if name not in step_name_set]
    for name in wide.names[wide.names.index(step_names[0]) : wide.names.index(step_names[-1])]:
        if name not in step_name_set and name not in id_names:
            raise SeqlabError(
                f"The column {name!r} of {wide.name} is between the steps of data.layout=wide, but is not named like "
                f"{step_names[0]!r}. Rename or remove it."
            )
    if not other_names:
        other_names = ["line"]
        wide.cells["line"] = Cells(np.arange(len(wide.lines)), list(map(str, wide.lines)))
    id_names = id_names or _find_id_column(wide, other_names)

    values = np.column_stack([wide.numbers[name] for name in step_names])
    rows, steps = np.nonzero(~np.isnan(values))
    long = Columns(wide.table, [*other_names, TIME_COLUMN, VALUE_COLUMN], wide.lines[rows])
    long.skipped_lines = wide.skipped_lines
    long.numbers[VALUE_COLUMN] = values[rows, steps]
    for name in id_names:
        indices, distinct = wide.get_cells(name)
        long.cells[name] = Cells(indices[rows], distinct)
    long.cells[TIME_COLUMN] = Cells(steps, step_names)
    if get_cell_type(step_names[0]) == "date":
        long.date_names.append(TIME_COLUMN)
    else:
        long.numbers[TIME_COLUMN] = np.array([float(re.sub(r"\D", "", name)) for name in step_names])[steps]
    return long, id_names


def _find_id_column(wide: Columns, candidates: list[str]) -> list[str]:
    for name in candidates:
        if len(wide.get_cells(name).distinct) == len(wide.lines):
            return [name]
    raise SeqlabError(
        f"No column of {wide.name} has a different value in each row. Set data.series to the columns that "
        f"identify a series, from {', '.join(candidates[:20])}."
    )
