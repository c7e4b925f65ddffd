"""Read a source and its references, from aligned files or from a table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

from seqlab.data.corpus import Example
from seqlab.data.rows import JSON_FORMATS, NAMED_FORMATS, Row, get_format_suffix, is_table, read_rows
from seqlab.data.table import Table, TableSettings, find_columns, get_base_name, has_other_candidate_column, open_table
from seqlab.data.text import check_no_markup, exceeds_line_limit, make_length_error, read_lines
from seqlab.errors import SeqlabError

_SOURCE_NAMES = ("source", "src", "input")
_TARGET_NAMES = ("target", "tgt", "trg", "reference", "ref", "references", "targets", "translation", "output")
_ROW_ID_NAMES = ("id", "no", "nr")  # They are also language codes.
_LANGUAGE_CODE = re.compile(r"[a-z]{2}([-_]([a-z]{2}|[a-z]{4}))?|[a-z]{3}_[a-z]{4}")  # en, pt-BR or eng_Latn
_NUMBER = re.compile(r"[-\d.]+")
_MAX_NUMBER_FRACTION = 0.9  # A column with a larger fraction of numbers has row ids or scores.


@dataclass
class PairReader:
    settings: TableSettings
    languages: Sequence[str | None]  # Of the source and the target.
    defines_direction: bool = False  # The file is `data.train`, so the order of its columns may give the languages.

    def read(self, files: Sequence[Path], keep_blank_rows: bool = False) -> Iterator[Example]:
        """Yield the examples of aligned `files`, or of one table, whose blank rows are skipped by default."""
        if len(files) > 1:
            return self._read_aligned_files(files)
        return self._read_table(files[0], keep_blank_rows)

    # One table

    def _read_table(self, path: Path, keep_blank_rows: bool) -> Iterator[Example]:
        table, indices = self.open(path)
        if not indices:
            return
        if keep_blank_rows:
            table.head = []
            table.tail = self._read_with_blank_rows(path, table)
        for line_number, cells in table.read_cells(indices, self.settings):
            if any(map(exceeds_line_limit, cells)):
                raise make_length_error(f"{table.name}, line {line_number},")
            yield tuple([cell.replace("\r\n", " ").replace("\n", " ").strip() for cell in cells])

    def _read_with_blank_rows(self, path: Path, table: Table) -> Iterator[Row]:
        """Yield every row of `path` after the preamble of its `table`. A blank row gets a cell for each column."""
        rows, _ = read_rows(path, self.settings.encoding, self.settings.sheet, keep_blank_rows=True)
        last_preamble_line = 0
        if table.preamble:
            last_preamble_line, _ = table.preamble[-1]
        for line_number, cells in rows:
            if not any(map(str.strip, cells)):
                cells = [""] * len(table.names)
            if line_number > last_preamble_line:
                yield line_number, cells

    def open(self, path: Path) -> tuple[Table, list[int]]:
        """Return the table at `path`, and the column indices of its source and references."""
        if self.settings.validate and not is_table(path):
            check_no_markup(path, self.settings.encoding)
        table = open_table(path, self.settings, self._is_header)
        if not table.head:
            return table, []
        table.check_first_row(self.settings)
        if self.settings.columns:
            indices = [table.get_column_index(column, "data.columns") for column in self.settings.columns]
            if self.settings.validate:
                self._check_selected_columns(path, _get_names(table, indices), self.settings.columns)
            return table, indices

        indices = [0, 1]
        if table.has_header:
            indices = self.find_named_columns(table.names)
        uses_inferred_languages = not indices
        if uses_inferred_languages:
            indices = self._find_language_columns(table.names)
        if not indices or len(table.names) < 2 or (self.settings.validate and self._is_ambiguous(table, indices)):
            raise table.make_columns_error("the source and the target", "[english,german]")
        if self.settings.validate and uses_inferred_languages:
            self._check_direction(path, _get_names(table, indices))
        return table, indices

    def infer_languages(self, path: Path) -> Sequence[str | None]:
        """Return `languages`, with each missing one taken from the names of the columns that are read at `path`."""
        codes = _find_language_codes(_get_names(*self.open(path)))
        if len(codes) != 2:
            return self.languages
        for index, language in enumerate(self.languages):
            if language:
                codes[index] = language
        return codes

    def find_named_columns(self, names: list[str]) -> list[int]:
        """Return the indices of the source and the references among `names`, by `languages` or else by their roles."""
        return _find_pair_columns(names, *self.languages)

    def _find_language_columns(self, names: list[str]) -> list[int]:
        """Return the indices of the source and the references if `names` have two codes that agree with `languages`."""
        source_language, target_language = map(_normalize_language, self.languages)
        codes = _find_language_codes(names)
        if len(codes) != 2:
            return []
        if codes[0] == target_language or codes[1] == source_language:
            codes.reverse()
        source_code, target_code = codes
        if source_language not in (None, source_code) or target_language not in (None, target_code):
            return []
        return _find_pair_columns(names, source_code, target_code)

    def _is_header(self, cells: list[str], offset: int) -> bool:
        # Language codes are also short words, so they count only in the first three rows that have several cells.
        return bool(self.find_named_columns(cells)) or (offset < 3 and len(_find_language_codes(cells)) > 1)

    def _is_ambiguous(self, table: Table, indices: list[int]) -> bool:
        """Return whether other columns than `indices` could be the source and the target, or a row could be a header."""
        names = table.names
        source_index, target_index = indices[:2]
        source_name = get_base_name(names[source_index])
        has_source_role = source_name in _SOURCE_NAMES
        has_target_role = get_base_name(names[target_index]) in _TARGET_NAMES
        if not has_source_role and _has_numeric_column(table, indices[:2]):
            return True
        if not table.has_header:
            # Only a TSV file has no header by convention.
            return self.settings.header is None and table.separator != "\t"
        if has_source_role != has_target_role and len(_find_language_codes(names)) > 1:
            return True
        return (
            len(find_columns(names, [source_name])) > 1
            or (has_source_role and has_other_candidate_column(names, source_index, _SOURCE_NAMES))
            or (has_target_role and has_other_candidate_column(names, target_index, _TARGET_NAMES))
        )

    def _check_selected_columns(self, path: Path, names: list[str], columns: Sequence[str | int]) -> None:
        """Raise an error if `columns` select `names` by the order of JSON keys, or contradict `languages`."""
        selection = f"In {path}, data.columns={list(columns)} selects {', '.join(map(repr, names))}"
        has_numbers = len(self.settings.column_names) < len(columns)
        if has_numbers and get_format_suffix(path) in JSON_FORMATS:
            raise SeqlabError(f"{selection} by the order of the JSON keys. Give their names instead of numbers.")
        source_language, target_language = map(_normalize_language, self.languages)
        is_reversed = get_base_name(names[0]) == target_language or get_base_name(names[1]) == source_language
        if is_reversed and source_language != target_language:
            raise SeqlabError(
                f"{selection}, but data.src_lang={self.languages[0]} and data.tgt_lang={self.languages[1]}."
            )

    def _check_direction(self, path: Path, names: list[str]) -> None:
        """Raise an error unless `languages`, or the column order of `data.train`, says which of `names` is the source."""
        suffix = get_format_suffix(path)
        are_keys = suffix in JSON_FORMATS or (suffix in NAMED_FORMATS and "." in names[0])
        if any(self.languages) or (self.defines_direction and not are_keys):
            return
        cause = "The order of keys gives no direction" if are_keys else "The run has no source language"
        raise SeqlabError(
            f"{path} has the columns {', '.join(map(repr, names))}. {cause}: "
            f"set data.src_lang to {get_base_name(names[0])} or {get_base_name(names[1])}, or set data.columns."
        )

    # Aligned files

    def _read_aligned_files(self, paths: Sequence[Path]) -> Iterator[Example]:
        if self.settings.validate:
            self._check_plain_text(paths)
        readers = [read_lines(path, self.settings.encoding) for path in paths]
        for lines in zip_longest(*readers):
            if None not in lines:
                yield tuple(map(str.strip, lines))
            elif "".join(filter(None, lines)).strip():  # Blank lines past the end of another file are ignored.
                raise self._make_alignment_error(paths)

    def _make_alignment_error(self, paths: Sequence[Path]) -> SeqlabError:
        phrases = []
        for path in paths:
            line_count = sum(1 for _ in read_lines(path, self.settings.encoding))
            phrases.append(f"{path} has {line_count:,} lines")
        return SeqlabError(f"{', but '.join(phrases)}. Line n of each file must correspond to line n of the others.")

    def _check_plain_text(self, paths: Sequence[Path]) -> None:
        """Raise an error if the files at `paths` are tables or markup instead of one sentence on each line."""
        has_table_suffix = any(is_table(path) and get_format_suffix(path) != ".tsv" for path in paths)
        if has_table_suffix or all(map(self._is_tab_separated, paths)):
            raise SeqlabError(
                f"[{','.join(map(str, paths))}] lists a table, but a list means [source_file,target_file] in plain "
                "text. To train on several corpora, give one as data.train, and each of the others as "
                "+data.more_train.NAME=FILE."
            )
        for path in paths:
            check_no_markup(path, self.settings.encoding)

    def _is_tab_separated(self, path: Path) -> bool:
        """Return whether most of the non-blank lines at the start of the file at `path` contain a TAB."""
        head = islice(read_lines(path, self.settings.encoding), 50)
        lines = list(filter(None, map(str.strip, head)))
        return 2 * sum("\t" in line for line in lines) > len(lines)


def _get_names(table: Table, indices: list[int]) -> list[str]:
    return [table.names[index] for index in indices]


def _normalize_language(language: str | None) -> str | None:
    return language.casefold() if language else None


def _find_pair_columns(names: list[str], source_language: str | None, target_language: str | None) -> list[int]:
    """Return the index of the source and then those of the references, or an empty list if `names` lack either."""
    source_indices = find_columns(names, [source_language, *_SOURCE_NAMES])
    target_indices = find_columns(names, [target_language, *_TARGET_NAMES])
    if not source_indices or not target_indices or source_indices == target_indices:
        return []
    return [source_indices[0], *target_indices]


def _find_language_codes(names: list[str]) -> list[str]:
    """Return the distinct language codes among `names`. Among more than two columns, `_ROW_ID_NAMES` do not count."""
    codes = []
    for name in dict.fromkeys(map(get_base_name, names)):
        is_row_id = len(names) > 2 and name in _ROW_ID_NAMES
        if _LANGUAGE_CODE.fullmatch(name) and not is_row_id:
            codes.append(name)
    return codes


def _has_numeric_column(table: Table, indices: list[int]) -> bool:
    """Return whether nearly all of the first rows of `table` have a number in a column at `indices`."""
    numeric_row_count = 0
    for _, cells in table.head:
        if any(index < len(cells) and _NUMBER.fullmatch(cells[index].strip()) for index in indices):
            numeric_row_count += 1
    return numeric_row_count > _MAX_NUMBER_FRACTION * len(table.head)
