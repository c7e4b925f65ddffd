"""Text in one language, for language models: a user's files, or one side of a translation corpus."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from seqlab.data.base import Split
from seqlab.data.corpus import Example
from seqlab.data.record import StoredRun, get_data_paths
from seqlab.data.rows import is_table
from seqlab.data.sentences import TextData
from seqlab.data.stream import Batch, Indices
from seqlab.data.table import (
    TEXT_NAMES,
    Table,
    TableSettings,
    find_columns,
    get_base_name,
    has_other_candidate_column,
    open_table,
)
from seqlab.data.text import (
    MAX_LINE_BYTES,
    MAX_ROW_BYTES,
    check_no_markup,
    exceeds_line_limit,
    make_length_error,
    read_lines,
)
from seqlab.errors import SeqlabError
from seqlab.layout import Layout
from seqlab.utils.config import read_data_preset
from seqlab.utils.files import write_text
from seqlab.utils.schema import find_class, instantiate

_LINE_WITH_BLANK_LINES = re.compile(r"\s*+\S[^\n]*(?:\s*\Z|\s*\n)")  # A non-blank line with the adjacent whitespace.
_NOT_ONE_LINE = re.compile("[\n\0]|\r$|^\ufeff")  # What `read_lines` would split, reject or remove.


@dataclass
class TextBatch(Batch):
    tokens: Tensor  # (N,) each line ends with the end token
    layout: Layout
    indices: list[int]


@dataclass
class MaskedBatch(TextBatch):
    input_tokens: Tensor  # (N,) the model's input: `tokens` after masking
    masked_indices: Tensor  # (M,) the indices of the tokens to predict


@dataclass(kw_only=True, eq=False)
class Text(TextData):
    """Monolingual text. An example is a line of a text file, or a document of a table."""

    train: str | None
    val: str | None
    test: str | None
    preset: str | None
    lang: str | None

    example_name = "sequence"
    side_names = ("text",)
    file_forms = "FILE"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lang and not self.preset:
            raise SeqlabError(f"data.lang={self.lang} selects a side of data.preset, which is not set.")
        self.synthetic = bool(self.preset) and self._preset_data.synthetic
        # `convert_stored_run` sets these. Their names are stored in provenance.json.
        self.reads_tables = True
        self.keeps_documents = True  # If it is false, each line of a document is a separate, stripped example.

    @cached_property
    def _preset_data(self) -> TextData:
        """The translation corpus `preset`, with `lang` as its source side."""
        settings = read_data_preset(str(self.preset))
        if not settings.get("src_lang"):
            raise SeqlabError(f"data.preset={self.preset} is not a translation corpus, such as multi30k.")
        if self.lang == settings["tgt_lang"]:
            settings["tgt_lang"] = settings["src_lang"]
        if self.lang:
            settings["src_lang"] = self.lang
        try:
            return instantiate(find_class(settings["_target_"], TextData, None), settings)  # type: ignore[type-abstract]
        except SeqlabError as error:
            raise SeqlabError(f"data.preset={self.preset} has no text in data.lang={self.lang}.") from error

    # Loading

    def get_preset_files(self, split: str) -> list[Path]:
        if not self.preset:
            return []
        return [self._preset_data.get_source_file(split)]

    def read(self, split: str) -> Iterator[Example]:
        """Yield each stripped line of a text file, or each whole document of a table. Skip those that are blank."""
        (path,) = self.get_files(split)
        settings = self.get_table_settings(split)
        opened = self.open_split(split, settings)
        if opened:
            table, indices = opened
            texts = self._read_documents(table, indices, settings)
        else:
            if settings.validate:
                check_no_markup(path, settings.encoding)
            texts = map(str.strip, read_lines(path, settings.encoding))
        for text in texts:
            if text.strip():
                yield (text,)

    def _read_documents(self, table: Table, indices: list[int], settings: TableSettings) -> Iterator[str]:
        for row_number, cells in table.read_cells(indices, settings):
            document = "\n".join(filter(None, cells))
            lines = document.split("\n")
            if exceeds_line_limit(document) and any(map(exceeds_line_limit, lines)):
                raise make_length_error(f"A line of the text in {table.name}, row {row_number},")
            if self.keeps_documents:
                yield document
            else:
                yield from map(str.strip, lines)

    def open_split(self, split: str, settings: TableSettings) -> tuple[Table, list[int]] | None:
        paths = self.get_files(split)
        if not self.reads_tables or not paths or not is_table(paths[0]):
            return None
        table = open_table(paths[0], settings, lambda cells, _: find_columns(cells, TEXT_NAMES), self.keeps_documents)
        if settings.columns:
            table.check_first_row(settings)
            return table, [table.get_column_index(column, "data.columns") for column in settings.columns]
        indices = find_columns(table.names, TEXT_NAMES)
        if indices:
            is_named_text = get_base_name(table.names[indices[0]]) == "text"
            if (
                is_named_text
                or not settings.validate
                or not has_other_candidate_column(table.names, indices[0], TEXT_NAMES)
            ):
                return table, indices
        elif len(table.names) == 1 and (table.has_header or settings.header is False or not settings.validate):
            return table, [0]
        raise table.make_columns_error("the text", "[article]")

    def segment_example(self, example: Example) -> list[Example]:
        """Cut a document at line ends into segments that fit `max_length`, and whose concatenation is the document.

        The limit is in bytes, so that the segments do not depend on the vocabulary. No piece is shorter than a byte.
        """
        (document,) = example
        max_bytes = min(self.max_length, MAX_LINE_BYTES) - 2  # The tokeniser adds a space mark and the end token.
        if "\n" not in document or len(document.encode()) <= max_bytes:
            return [example]
        segments = [""]
        segment_bytes = 0
        for line in _LINE_WITH_BLANK_LINES.findall(document):
            line_bytes = len(line.encode())
            if segment_bytes and segment_bytes + line_bytes > max_bytes:
                segments.append("")
                segment_bytes = 0
            segments[-1] += line
            segment_bytes += line_bytes
        return [(segment,) for segment in segments]

    def _compute_reader_key(self) -> list[Any]:
        return [*super()._compute_reader_key(), self.reads_tables, self.keeps_documents]

    def metadata(self) -> dict[str, Any]:
        metadata = super().metadata()
        if self.keeps_documents and any(map(self.get_column_use, self.training_splits)):
            metadata["is_multiline"] = True
        return metadata

    def gather(self, split: str, indices: Indices) -> TextBatch:
        (sequences,) = self.corpus.sides if split == "train" else self.eval_sequences[split]
        return TextBatch(*sequences.gather(indices), indices.tolist())

    # Provenance and export

    def audit(self) -> dict[str, Any]:
        (statistics,) = self.compute_length_statistics()
        return super().audit() | {"pieces": statistics}

    def convert_stored_run(self, stored: StoredRun) -> dict[str, Any]:
        values = super().convert_stored_run(stored) | {"keeps_documents": False}
        if stored.rules == 1 and any(map(is_table, get_data_paths(self))):  # Format 1 read every file as plain lines.
            values |= {"reads_tables": False, "stored_table_settings": {}}
        return values

    def write_export(self, directory: Path, split: str, examples: list[Example]) -> None:
        """Write JSON Lines instead of plain text if any example could not be read back from one line."""
        if any(_NOT_ONE_LINE.search(text) for (text,) in examples):
            lines = [json.dumps({"text": text}, ensure_ascii=False) + "\n" for (text,) in examples]
            write_text(directory / f"{split}.text.jsonl", "".join(lines))
        else:
            super().write_export(directory, split, examples)

    def read_export(self, directory: Path, split: Split) -> list[Example]:
        path = directory / f"{split}.text.jsonl"
        if path.exists():
            return [(json.loads(line)["text"],) for line in read_lines(path, limit=MAX_ROW_BYTES)]
        return super().read_export(directory, split)

    def write_predictions(self, split: Split, predictions: NDArray[Any], directory: Path) -> None:
        """Write each example's summed loss, its number of correct predictions and its number of scored tokens."""
        lines = ["loss,right,tokens\n"]
        for loss, correct_count, token_count in predictions:
            lines.append(f"{loss:.6f},{correct_count:.0f},{token_count:.0f}\n")
        write_text(directory / f"{split}.lines.csv", "".join(lines))
