"""A user's table of texts, or pairs of texts, and their labels."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
from annotated_types import Len
from numpy.typing import NDArray
from torch import Tensor

from seqlab.bounds import Count
from seqlab.data.base import Split
from seqlab.data.batching import Sequences
from seqlab.data.corpus import TOKENIZER_EXAMPLES
from seqlab.data.record import StoredRun
from seqlab.data.table import Table, TableSettings, convert_column_use, describe_columns
from seqlab.data.text import MAX_LINE_BYTES, detect_encoding
from seqlab.data.tokenizer import END, Tokenizer
from seqlab.errors import SeqlabError
from seqlab.layout import Layout
from seqlab.tasks.classification.data import ClassificationData, Items
from seqlab.tasks.classification.labels import (
    check_single_labels,
    find_format_1_columns,
    find_missing_code,
    normalize_label_cell,
    open_labelled_table,
)
from seqlab.utils.files import compute_sha256

_MAX_ROW_COUNT = 5_000_000
_MAX_ROWS_WITHOUT_HEADER_CHECK = 20  # In so few rows, a unique label is no sign of a header.
_MAX_CHARACTERS_PER_TOKEN = 64  # No token is this long, so the rest of a long text need not be tokenised.
_INPUTS_PER_CHUNK = 10_000


class LabelledRow(NamedTuple):
    line_number: int
    text: str  # A TAB joins the texts of a pair.
    label: str  # Empty if the row has none.


@dataclass(kw_only=True, eq=False)
class Labelled(ClassificationData):
    train: str | None
    val: str | None
    test: str | None
    columns: Annotated[list[str] | list[Count], Len(2, 3)] | None
    vocab_size: Count
    max_length: Count
    header: bool | None = None
    missing: list[str | int] | None = None
    encoding: str | None = None
    sheet: str | None = None

    kind = "texts"
    tokenizer_class: ClassVar[type[Tokenizer]] = Tokenizer
    path_settings = ("train", "val", "test")
    training_settings = (*ClassificationData.training_settings, "vocab_size", "max_length")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stored_table_settings: dict[str, dict[str, Any]] = {}  # By split. `convert_stored_run` sets it.
        self._unlabelled_counts: dict[str, int] = {}  # By split, the rows whose label is in `missing`.
        self._blank_count = 0  # The training rows with a blank text or label.

    # Reading

    def load_split(self, split: Split, metadata: dict[str, Any], exported: Path | None) -> None:
        self.stored_table_settings = {}  # They apply only to the files that the stored run was trained with.
        super().load_split(split, metadata, exported)

    def read(self, split: str) -> Items | None:
        path = getattr(self, split)
        if not path:
            return None
        all_rows = list(self.read_labelled_rows(split))
        missing_labels = set(map(str, self.missing or []))
        rows = []
        unlabelled_count = 0
        for row in all_rows:
            if row.label in missing_labels:
                unlabelled_count += 1
            elif split != "train" or (row.text.strip() and row.label):
                rows.append(row)
        self._unlabelled_counts[split] = unlabelled_count
        if split == "train":
            self._blank_count = len(all_rows) - unlabelled_count - len(rows)
        if not rows:
            raise SeqlabError(f"{path} has no row with a text and a label.")
        for row in rows:
            if not row.label:
                raise SeqlabError(f"{path}, line {row.line_number}, has no label, so it cannot be scored.")
        if self.validates_files:
            self._check_first_row(path, all_rows)
            self._check_labels(split, rows)
        return Items.of(np.array([row.text for row in rows], object), [row.label for row in rows])

    def read_labelled_rows(self, split: str) -> Iterator[LabelledRow]:
        """Yield every row of `split`, with its whitespace normalised."""
        table, indices = self._open_table(split)
        for row_count, (line_number, cells) in enumerate(table.read_cells(indices, self._get_table_settings(split))):
            if row_count >= _MAX_ROW_COUNT:
                raise SeqlabError(f"{table.name} has more than the limit of {_MAX_ROW_COUNT:,} rows.")
            *texts, label = map(_normalize_whitespace, cells)
            yield LabelledRow(line_number, "\t".join(texts), normalize_label_cell(label))

    def _get_table_settings(self, split: str) -> TableSettings:
        settings = TableSettings(self.columns, self.header, self.encoding, self.sheet, self.validates_files)
        return replace(settings, **self.stored_table_settings.get(split, {}))

    def _open_table(self, split: str) -> tuple[Table, list[int]]:
        return open_labelled_table(Path(getattr(self, split)), self._get_table_settings(split))

    def _check_first_row(self, path: str, rows: list[LabelledRow]) -> None:
        """Raise an error if `columns` are numbers, and the first of `rows` is the only one with a unique label."""
        has_numbered_columns = bool(self.columns and isinstance(self.columns[0], int))
        if not has_numbered_columns or self.header is not None or len(rows) <= _MAX_ROWS_WITHOUT_HEADER_CHECK:
            return
        label_counts = Counter(row.label for row in rows)
        if label_counts[rows[0].label] == 1 and list(label_counts.values()).count(1) == 1:
            raise SeqlabError(
                f"{path}, line {rows[0].line_number}, looks like a header: no other row has the label "
                f"{rows[0].label!r}. Set data.header=true or data.header=false."
            )

    def _check_labels(self, split: str, rows: list[LabelledRow]) -> None:
        """Raise an error if a label in `rows` may be several labels, or a code for "no label"."""
        path = getattr(self, split)
        labels = [row.label for row in rows]
        known_labels = set()
        if split == "train":
            check_single_labels(set(labels), path)
        else:
            known_labels = set(self.classes)
        code = find_missing_code(known_labels.union(labels))
        if code and code not in known_labels and (self.missing is None or known_labels):
            raise SeqlabError(
                f"{path}, line {rows[labels.index(code)].line_number}: the label {code} may mean no label, and "
                f"{labels.count(code):,} row(s) have it. Set \"data.missing=['{code}']\" to leave them out, or train "
                "with data.missing=[] if it is a class."
            )

    def parse_inputs(self, lines: Sequence[str]) -> NDArray[Any]:
        inputs = []
        for line in lines:
            texts = line.split("\t") if self._is_pair else [line]
            inputs.append("\t".join(map(_normalize_whitespace, texts)))
        return np.array(inputs, object)

    # Tokenising

    def fit(self, inputs: NDArray[Any]) -> dict[str, Any]:
        tokenizer = self.pretrained_metadata().get("tokenizer")
        if not tokenizer:
            tokenizer = self.tokenizer_class.fit(_sample_texts(inputs), self.vocab_size).stored()
        return {"tokenizer": tokenizer, "max_length": self.max_length, "is_pair": "\t" in inputs[0]}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.restore(self.fitted["tokenizer"])

    @property
    def _is_pair(self) -> bool:
        return bool(self.fitted.get("is_pair"))

    def encode_inputs(self, inputs: NDArray[Any]) -> tuple[Tensor, Layout]:
        return self._tokenize(inputs).gather(np.arange(len(inputs)))

    def get_input_lengths(self, inputs: NDArray[Any]) -> NDArray[np.int32]:
        lengths = []
        for start in range(0, len(inputs), _INPUTS_PER_CHUNK):
            lengths.append(self._tokenize(inputs[start : start + _INPUTS_PER_CHUNK]).lengths)
        return np.concatenate(lengths)

    def _tokenize(self, inputs: NDArray[Any]) -> Sequences:
        """Return the tokens of `inputs`, with END after each text. The longer text of a pair is truncated first."""
        max_length = self.fitted["max_length"]
        texts = []
        for line in inputs:
            if line.count("\t") != int(self._is_pair):
                expected = "pairs: two texts with a TAB between them" if self._is_pair else "single texts, not pairs"
                raise SeqlabError(f"This run classifies {expected}, but got {line[:40]!r}.")
            for text in line.split("\t"):
                texts.append(text[: _MAX_CHARACTERS_PER_TOKEN * max_length])
        encoded = self.tokenizer.encode(texts)
        if not self._is_pair:
            return Sequences.from_lists([_truncate(tokens, max_length) for tokens in encoded])

        half_length = max_length // 2
        pairs = []
        for first, second in zip(encoded[::2], encoded[1::2], strict=True):
            max_first_length = max(half_length, max_length - len(second))
            max_second_length = max(max_length - half_length, max_length - len(first))
            pairs.append(_truncate(first, max_first_length) + _truncate(second, max_second_length))
        return Sequences.from_lists(pairs)

    # The run's record

    def checksums(self) -> dict[str, str]:
        if not self.train:
            raise SeqlabError("data.train is not set. Name the training examples, as in data.train=FILE.csv.")
        checksums = {}
        for split in self.path_settings:
            if getattr(self, split):
                checksums[split] = compute_sha256(Path(getattr(self, split)))
        return checksums

    def get_resolved_settings(self) -> dict[str, Any]:
        if self.pretrained_metadata().get("tokenizer"):
            return {"vocab_size": len(self.tokenizer)}
        return {}

    def get_score_notes(self, split: Split) -> list[str]:
        notes = []
        max_length = self.fitted["max_length"]
        truncated_count = self._count_truncated(split)
        if truncated_count:
            notes.append(f"{truncated_count:,} of {self.count(split):,} texts reach data.max_length={max_length}.")
        if self._unlabelled_counts.get(split):
            notes.append(f"{self._unlabelled_counts[split]:,} rows with a label in data.missing are left out.")
        return notes

    def _count_truncated(self, split: str) -> int:
        return int((self.lengths(split) >= self.fitted["max_length"]).sum())

    def audit(self) -> dict[str, Any]:
        audit = super().audit()
        for split in self.items:
            audit[split]["at_max_length"] = int((self.lengths(split) == self.max_length).sum())
        audit["train"]["blank"] = self._blank_count
        columns = {}
        for split, unlabelled_count in self._unlabelled_counts.items():
            table, indices = self._open_table(split)
            columns[split] = table.get_column_use(indices)
            if self.missing:
                audit[split]["unlabelled"] = unlabelled_count
        return audit | {"vocabulary": len(self.tokenizer), "columns": columns}

    def describe(self) -> str:
        truncated_count = sum(map(self._count_truncated, self.items))
        text_line = (
            f"text    {self._blank_count:,} rows dropped for a blank and "
            f"{sum(self._unlabelled_counts.values()):,} for a label in data.missing; {truncated_count:,} texts end at "
            f"data.max_length={self.max_length}; {len(self.tokenizer):,} pieces in the vocabulary"
        )
        return "\n".join([*describe_columns(self.audit()["columns"]), super().describe(), text_line])

    def convert_stored_run(self, stored: StoredRun) -> dict[str, Any]:
        table_settings = {}
        for split in self.path_settings:
            if stored.rules == 2 and split in stored.audit.get("columns", {}):
                table_settings[split] = convert_column_use(stored.audit["columns"][split])
            elif getattr(self, split):
                with suppress(SeqlabError):  # A run that only predicts does not need its files.
                    table_settings[split] = self._recover_table_settings(split, stored)
        return super().convert_stored_run(stored) | {"stored_table_settings": table_settings}

    def _recover_table_settings(self, split: str, stored: StoredRun) -> dict[str, Any]:
        """Return the `TableSettings` values of `split` for a `stored` run whose audit lists no columns."""
        path = Path(getattr(self, split))
        settings = replace(self._get_table_settings(split), validate=False)
        if stored.rules == 1:  # Format 1 detected the encoding.
            settings = replace(settings, encoding=self.encoding or detect_encoding(path))
            table, _ = open_labelled_table(path, replace(settings, columns=[1]))
            columns = find_format_1_columns(table.names)
            if len(columns) == 2 and not self.columns:
                settings = replace(settings, columns=columns)
        table, indices = open_labelled_table(path, settings)
        return convert_column_use(table.get_column_use(indices)) | {"encoding": settings.encoding}


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


def _sample_texts(inputs: NDArray[Any]) -> Iterator[str]:
    """Yield the texts of evenly spaced `inputs`, truncated to the length that the tokeniser trains on."""
    for line in inputs[:: math.ceil(len(inputs) / TOKENIZER_EXAMPLES)]:
        for text in line.split("\t"):
            yield text.encode()[:MAX_LINE_BYTES].decode(errors="ignore")


def _truncate(tokens: list[int], max_length: int) -> list[int]:
    """Return at most `max_length` of `tokens`, which end with END, and keep the END."""
    return [*tokens[:-1][: max(0, max_length - 1)], END]
