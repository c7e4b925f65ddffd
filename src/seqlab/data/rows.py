"""Read the rows of a file as cells of text. The extension gives the format; an unknown one means delimited text."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet", "python_calamine"]

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

from pyarrow import ArrowException
from pyarrow.parquet import ParquetFile
from python_calamine import CalamineError, CalamineWorkbook

from seqlab.data.text import MAX_ROW_BYTES, open_input, read_lines
from seqlab.data.work_cache import get_or_build_cache_entry
from seqlab.errors import SeqlabError
from seqlab.utils.files import compute_sha256, read_json, write_json
from seqlab.utils.provenance.source import compute_class_hashes

Row = tuple[int, list[str]]  # The number of a line or record, and its cells.
Record = tuple[int, dict[str, str]]  # The number of a line or record, and its cells by field name.
JSON_FORMATS = (".jsonl", ".ndjson", ".json")
NAMED_FORMATS = (*JSON_FORMATS, ".parquet", ".pq")  # Their first row, number 0, has the field names.
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
_HEAD_LINE_COUNT = 200  # The separator and the quoting are inferred from these first lines.
_MAX_FIELD_COUNT = 100_000
_PARQUET_BATCH_CELLS = 2**20
_MIN_CACHED_BYTES = 2**20  # The field names of a larger file are cached, so that it is scanned once.
_JSON_ADVICE = 'Save one object on each line, as pandas does with `to_json(orient="records", lines=True)`.'
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')
_CELL_AND_TAB = re.compile(r'("(?:[^"]|"")*"|[^\t]*)\t')
_UNCLOSED_CELL = re.compile(r'(^|\t)"([^"\t]|"")*$')
_NEEDS_QUOTING = re.compile('""|[\t\n]')
_NUMBER_OR_EMPTY = re.compile(r"([-\d. ]+(,\d+)?)?")

csv.field_size_limit(MAX_ROW_BYTES)


class _AbsentCell(str):
    """An empty string that can be identified with `is`."""


ABSENT = _AbsentCell()  # The cell of a field that a record lacks.


def get_format_suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(path: Path) -> bool:
    return get_format_suffix(path) in (".csv", ".tsv", *NAMED_FORMATS, *WORKBOOKS)


def read_rows(
    path: Path,
    encoding: str | None,
    sheet: str | None,
    *,
    keep_blank_rows: bool = False,
    keep_spaces: bool = False,
    legacy_quoting: bool = False,
) -> tuple[Iterator[Row], str | None]:
    """Return the rows of the file at `path`, and its separator if it is delimited text.

    Spaces after a separator are skipped unless `keep_spaces` is set. `legacy_quoting` reads as runs of formats 1 and 2
    did: a TSV file that quotes its text cells but not its numbers keeps the quotation marks.
    """
    suffix = get_format_suffix(path)
    separator = None
    if suffix in WORKBOOKS:
        rows = _read_workbook(path, sheet)
    elif suffix in JSON_FORMATS:
        rows = _convert_records(partial(_read_json_lines, path, encoding), path, encoding)
    elif suffix in NAMED_FORMATS:
        rows = _convert_records(partial(_read_parquet, path), path, None)
    else:
        read_file_lines = partial(read_lines, path, encoding, MAX_ROW_BYTES)
        head = list(islice(read_file_lines(newline=""), _HEAD_LINE_COUNT))
        separator = _infer_separator(head, suffix)
        if separator == "\t":
            rows = _TsvParser(head, legacy_quoting).parse_lines(read_file_lines())
        else:
            rows = parse_delimited_lines(read_file_lines(newline=""), separator, path, keep_spaces)
    if not keep_blank_rows:
        rows = (row for row in rows if any(map(str.strip, row[1])))
    return rows, separator


# Delimited text


def _infer_separator(head: list[str], suffix: str) -> str:
    """Return the separator that splits the most lines of `head` into equally many cells.

    `Table.read_cells` checks the number of cells in every later row.
    """
    if suffix == ".tsv" and "\t" in "".join(head):
        return "\t"

    def count_uniform_rows(separator: str) -> int:
        quoting = csv.QUOTE_NONE if separator == "\t" else csv.QUOTE_MINIMAL
        rows = csv.reader(head, delimiter=separator, quoting=quoting)  # type: ignore[arg-type]
        widths = Counter(len(cells) for cells in rows if len(cells) > 1 and any(cells))
        return max(widths.values(), default=0)

    text_lines = [line for line in head if not _NUMBER_OR_EMPTY.fullmatch(line)]
    has_number_lines = len(text_lines) < sum(map(bool, head))
    text = "".join(text_lines)
    if has_number_lines and any(map(str.isalpha, text)) and "," not in text:
        return max(";\t|", key=count_uniform_rows)  # Any comma is the decimal separator of a single column.
    separator = max("\t;|,", key=count_uniform_rows)  # A comma may be a decimal separator, so it loses a tie.
    row_count = count_uniform_rows(separator)
    has_one_column = not row_count or (head[0].isidentifier() and 2 * row_count < len(head))
    if not has_one_column:
        return separator
    return "\t" if suffix == ".tsv" else ","


def parse_delimited_lines(
    lines: Iterable[str], separator: str, name: object, keep_spaces: bool = False
) -> Iterator[Row]:
    """Parse `lines` as CSV. `name` identifies them in errors."""
    terminated_lines = (f"{line}\n" for line in lines)
    reader = csv.reader(terminated_lines, delimiter=separator, skipinitialspace=not keep_spaces, strict=True)
    line_number = 1
    try:
        for cells in reader:
            yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise SeqlabError(f"{name}, line {line_number}: {error}. Check for an unclosed quotation mark.") from error


class _TsvParser:
    """A parser of TSV, in which a quotation mark is text unless an exporter added it.

    Exporters quote either every text cell, or the cells that contain a quotation mark, a TAB or a line feed. The csv
    module cannot tell these from a sentence that begins with a quotation mark, so it would join or alter rows.
    """

    def __init__(self, head: list[str], legacy_quoting: bool) -> None:
        tab_counts = []
        self.quotes_all_text = True
        for line in head:
            if "\t" not in line:
                continue
            tab_counts.append(line.count("\t"))
            for cell in filter(None, line.split("\t")):
                is_quoted = cell.startswith('"') or cell.endswith('"')
                if not is_quoted and (legacy_quoting or not _NUMBER_OR_EMPTY.fullmatch(cell)):
                    self.quotes_all_text = False
        self.tabs_per_row = mode(tab_counts) if tab_counts else 0

    def parse_lines(self, lines: Iterator[str]) -> Iterator[Row]:
        pending: list[str] = []  # The lines of a row whose last cell has no closing quotation mark yet.
        start_line = pending_tab_count = pending_length = 0
        for line_number, line in enumerate(lines, start=1):
            if pending and (pending_tab_count + line.count("\t") > self.tabs_per_row or pending_length > MAX_ROW_BYTES):
                yield from self._parse_pending_lines(pending, start_line)  # `line` cannot belong to the same row.
                pending = []
            if not pending:
                if '"' not in line:
                    yield line_number, line.split("\t")
                    continue
                start_line = line_number
                pending_tab_count = pending_length = 0
            is_unclosed = _UNCLOSED_CELL.search(f'"{line}' if pending else line)
            pending.append(line)
            pending_tab_count += line.count("\t")
            pending_length += len(line) + 1
            if not is_unclosed:
                yield from self._parse_pending_lines(pending, start_line)
                pending = []
        if pending:
            yield from self._parse_pending_lines(pending, start_line)

    def _parse_pending_lines(self, lines: list[str], start_line: int) -> Iterator[Row]:
        """Yield one row if each break between `lines` is inside a quoted cell, and otherwise a row for each line."""
        row = "\n".join(lines)
        if all(_QUOTED_CELL.fullmatch(cell) for cell in row.split("\t") if "\n" in cell):
            lines = [row]
        yield from enumerate(map(self._split_row, lines), start=start_line)

    def _split_row(self, row: str) -> list[str]:
        cells = row.split("\t")
        if len(cells) > self.tabs_per_row + 1:  # A quoted cell may contain a TAB.
            cells = _CELL_AND_TAB.findall(f"{row}\t")
        for index, cell in enumerate(cells):
            if (self.quotes_all_text or _NEEDS_QUOTING.search(cell)) and _QUOTED_CELL.fullmatch(cell):
                cells[index] = cell[1:-1].replace('""', '"')
        return cells


# JSON Lines and Parquet


def _flatten_fields(fields: Iterable[tuple[Any, Any]], prefix: str = "") -> dict[str, str]:
    """Return the text of each field. Nested fields get dotted names, and list items are numbered from 1."""
    cells: dict[str, str] = {}
    for key, value in fields:
        name = f"{prefix}{key}"
        if isinstance(value, str):
            cells[name] = value
        elif isinstance(value, dict):
            cells |= _flatten_fields(value.items(), f"{name}.")
        elif isinstance(value, list):
            cells |= _flatten_fields(enumerate(value, start=1), f"{name}.")
        elif isinstance(value, bytes):
            cells[name] = value.decode()
        elif value is None:
            cells[name] = ""
        else:
            cells[name] = str(value)
    return cells


def _collect_field_names(records: Iterator[Record], path: Path) -> list[str]:
    """Return the name of every field in `records`, in the order of first occurrence."""
    fields: dict[str, str] = {}
    for record_number, record in records:
        fields |= record
        if len(fields) > _MAX_FIELD_COUNT:
            raise SeqlabError(
                f"{path}, record {record_number}: the file has over {_MAX_FIELD_COUNT:,} distinct fields."
            )
    return list(fields)


def _get_field_names(read_records: Callable[[], Iterator[Record]], path: Path, encoding: str | None) -> list[str]:
    """Return the field names of the file at `path`, from the cache if the file is large."""
    if not path.is_file() or path.stat().st_size < _MIN_CACHED_BYTES:
        return _collect_field_names(read_records(), path)

    def write_field_names(directory: Path) -> None:
        write_json(directory / "names.json", {"names": _collect_field_names(read_records(), path)})

    module_hashes = compute_class_hashes(_AbsentCell)  # Any class of this module gives the hash of its code.
    key = [compute_sha256(path), get_format_suffix(path), encoding, module_hashes]
    return read_json(get_or_build_cache_entry("fields", key, write_field_names) / "names.json")["names"]


def _convert_records(read_records: Callable[[], Iterator[Record]], path: Path, encoding: str | None) -> Iterator[Row]:
    """Yield the field names of the whole file as row 0, and then a row for each record."""
    field_names = dict.fromkeys(_get_field_names(read_records, path, encoding))
    # A field that is a list in some records is a list of one item in the others.
    column_names = [name for name in field_names if f"{name}.1" not in field_names]
    column_indices = {name: index for index, name in enumerate(column_names)}
    for name in sorted(field_names.keys() - column_indices.keys(), key=len, reverse=True):
        column_indices[name] = column_indices[f"{name}.1"]
    yield 0, column_names
    for record_number, record in read_records():
        cells: list[str] = [ABSENT] * len(column_names)
        for name, cell in record.items():
            cells[column_indices[name]] = cell
        yield record_number, cells


def _read_json_lines(path: Path, encoding: str | None) -> Iterator[Record]:
    for line_number, line in enumerate(read_lines(path, encoding, MAX_ROW_BYTES), start=1):
        try:
            cells = _flatten_fields(json.loads(line).items()) if line.strip() else {}
            if "\\u" in line:
                "".join(cells.values()).encode()  # Raises for an escape that is an unpaired surrogate.
        except (ValueError, AttributeError, RecursionError) as error:
            raise SeqlabError(f"{path}, line {line_number}, is not one JSON object: {error}. {_JSON_ADVICE}") from error
        # By default, pandas writes one object that maps each column to its cells by row index.
        starts_at_index_0 = line_number == 1 and any(name.endswith(".0") for name in cells)
        if starts_at_index_0 and all(re.search(r"\.\d+$", name) for name in cells):
            raise SeqlabError(f"{path} has a whole table in its first line. {_JSON_ADVICE}")
        yield line_number, cells


def _read_parquet(path: Path) -> Iterator[Record]:
    try:
        with open_input(path) as file:
            parquet = ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            if "pandas.period" in parquet.schema_arrow.to_string(show_schema_metadata=False, truncate_metadata=False):
                raise SeqlabError(f"{path} stores pandas periods as integers. Convert them with `.dt.to_timestamp()`.")
            column_count = max(1, len(parquet.schema))
            batch_size = max(1, min(4_096, _PARQUET_BATCH_CELLS // column_count))
            record_number = 0
            for batch in parquet.iter_batches(batch_size):
                for record in batch.to_pylist():
                    record_number += 1
                    yield record_number, _flatten_fields(record.items())
    except (ArrowException, UnicodeError) as error:
        raise SeqlabError(f"Cannot read {path} as Parquet: {error}") from error


# Workbooks


def _read_workbook(path: Path, sheet: str | None) -> Iterator[Row]:
    """Yield the rows of `sheet`, or of the only sheet with more than one row if that is None."""
    try:
        with open_input(path) as file:
            workbook = CalamineWorkbook.from_filelike(file)
        load_sheet = partial(workbook.get_sheet_by_name, load_merged_cells=False)
        if not sheet:
            candidates = [name for name in workbook.sheet_names if load_sheet(name).height > 1]
            if len(candidates) == 1:
                sheet = candidates[0]
        if sheet is None or sheet not in workbook.sheet_names:
            raise SeqlabError(
                f"{path} has the sheets {', '.join(workbook.sheet_names)}. Set data.sheet to the one with the data."
            )
        for row_number, values in enumerate(load_sheet(sheet).to_python(skip_empty_area=False), start=1):
            yield row_number, list(map(_format_workbook_cell, values))
    except CalamineError as error:
        raise SeqlabError(f"Cannot read {path} as a workbook: {error}") from error


def _format_workbook_cell(value: object) -> str:
    if isinstance(value, float):
        return str(value).removesuffix(".0")  # A workbook stores integers as floats.
    return str(value)
