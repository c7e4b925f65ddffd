"""The base class of translation and language modelling data: text with one example on each line or row."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from annotated_types import Len
from numpy.typing import NDArray

from seqlab.bounds import Count
from seqlab.data.base import Data, Split
from seqlab.data.batching import Sequences, count_batches, make_shuffled_batches, make_sorted_batches
from seqlab.data.corpus import Corpus, CorpusSettings, Example, TrainingText
from seqlab.data.overlap import Fingerprints, compute_fingerprint
from seqlab.data.record import StoredRun, compute_auxiliary_checksums, get_non_path_settings
from seqlab.data.rows import WORKBOOKS, get_format_suffix
from seqlab.data.stream import Indices
from seqlab.data.table import ColumnUse, Table, TableSettings, convert_column_use, describe_columns
from seqlab.data.text import read_lines
from seqlab.data.tokenizer import UNKNOWN, Tokenizer
from seqlab.errors import SeqlabError
from seqlab.utils.files import compute_digest, compute_sha256, open_atomic, write_text
from seqlab.utils.provenance.source import compute_class_hashes

# An evaluation batch pads to at most twice this many source tokens. It is fixed, so that no setting affects a score.
EVAL_BATCH_TOKENS = 2_000
_MAX_EVAL_EXAMPLES = 200_000
_MAX_DROPPED_FRACTION = 0.05  # If training drops a larger fraction of its examples as too long, each score has a note.

Files = str | Annotated[list[str], Len(1)] | None


@dataclass(kw_only=True, eq=False)
class TextData(Data):
    """Data whose examples have one or two texts, called sides. The model predicts the last side.

    Wherever a method reads files, `split` may also be "more_train.NAME".
    """

    train: Files
    val: Files
    test: Files
    vocab_size: Count
    batch_tokens: Count
    max_length: Count
    more_train: dict[str, Files] = field(default_factory=dict)
    columns: Annotated[list[str | Count], Len(1)] | None = None
    header: bool | None = None
    encoding: str | None = None
    sheet: str | None = None
    tokenizer: str | None = None  # The path of a sentencepiece model. The object in use is `loaded_tokenizer`.

    example_name: ClassVar[str]  # For messages, such as "pair".
    side_names: ClassVar[tuple[str, ...]]  # For messages and the names of the exported files.
    file_forms: ClassVar[str]  # The valid forms of a split's setting, for error messages.
    tokenizer_class: ClassVar[type[Tokenizer]] = Tokenizer

    unit = "tokens"
    metadata_keys = ("tokenizer",)
    batch_size_field = "batch_tokens"
    path_settings = ("train", "val", "test", "more_train", "tokenizer")
    training_settings = (
        "train",
        "more_train",
        "tokenizer",
        "vocab_size",
        "batch_tokens",
        "max_length",
        "default_steps",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        # `convert_stored_run` sets these. Their names are stored in provenance.json.
        self.validates_files = True
        self.holds_out_more_train = False
        self.stored_table_settings: dict[str, dict[str, Any]] = {}  # By split.

    # Files

    @abstractmethod
    def read(self, split: str) -> Iterator[Example]:
        """Yield the examples of `split`. An example may have further references after its sides."""

    @abstractmethod
    def open_split(self, split: str, settings: TableSettings) -> tuple[Table, list[int]] | None:
        """Return the table of `split` and the indices of the columns to read, or None if `split` is not a table."""

    def segment_example(self, example: Example) -> list[Example]:
        """Return the sequences into which `example` is cut. They all belong to one split."""
        return [example]

    def get_preset_files(self, split: str) -> list[Path]:
        """Return the files of `split` that are used if its setting is None."""
        return []

    def get_source_file(self, split: str) -> Path:
        """Return the preset's file with the first side of each example of `split`."""
        return self.get_preset_files(split)[0]

    def get_file_roles(self, file_count: int) -> list[str]:
        """Return the suffix of the key in `checksums` for each of a split's files."""
        return [""]

    @property
    def training_splits(self) -> list[str]:
        return ["train", *(f"more_train.{name}" for name in sorted(self.more_train))]

    @property
    def all_splits(self) -> list[str]:
        return [*self.training_splits, "val", "test"]

    def get_files(self, split: str) -> list[Path]:
        """Return the files that the setting `split` names, or else the preset's."""
        if split.startswith("more_train."):
            names = self.more_train[split.removeprefix("more_train.")]
            if not names:
                return []
        else:
            names = getattr(self, split)
            if names is None:
                return self.get_preset_files(split)
        paths = [Path(names)] if isinstance(names, str) else list(map(Path, names))
        if split in self.training_splits and len(paths) > len(self.side_names):
            raise SeqlabError(
                f"data.{split} lists {len(paths)} files, but takes {self.file_forms}. "
                "Add a corpus with +data.more_train.NAME=..."
            )
        for path in paths:
            if not path.is_file():
                raise SeqlabError(f"data.{split} names {path}, which is not a file.")
        return paths

    def _is_user_file(self, split: str) -> bool:
        return split.startswith("more_train.") or bool(getattr(self, split))

    def get_table_settings(self, split: str) -> TableSettings:
        encoding = self.encoding if self._is_user_file(split) else None  # A preset's files are in UTF-8.
        settings = TableSettings(self.columns, self.header, encoding, self.sheet, self.validates_files)
        return replace(settings, **self.stored_table_settings.get(split, {}))

    def get_column_use(self, split: str) -> ColumnUse | None:
        """Return the audit's record of the columns of `split`, or None if it is not a table."""
        opened = self.open_split(split, self.get_table_settings(split))
        if not opened:
            return None
        table, indices = opened
        return table.get_column_use(indices)

    # Loading

    def load(self) -> None:
        checksums = self.checksums()
        training_checksums = [checksums[role] for role in checksums if role.startswith(("train", "more_train"))]
        eval_examples = {split: self._read_eval_examples(split) for split in ("val", "test") if self.get_files(split)}

        held_out_splits = [split for split in ("test", "val") if split not in eval_examples]
        settings = CorpusSettings(held_out_splits, self.max_length, self.vocab_size, self.tokenizer_class)
        tokenizer = self._load_existing_tokenizer()
        if tokenizer:
            settings = replace(settings, tokenizer_class=type(tokenizer), tokenizer_model=tokenizer.model)

        if self.more_train and not self.holds_out_more_train:
            read_examples = partial(self._read_training_examples, ["train"])
            read_more_examples = partial(self._read_training_examples, self.training_splits[1:])
        else:
            read_examples = partial(self._read_training_examples, self.training_splits)
            read_more_examples = None
        text = TrainingText(read_examples, read_more_examples, self.segment_example)

        self.corpus = Corpus.load_or_build(text, [training_checksums, self._compute_reader_key()], settings)
        self._set_eval_examples(self.corpus.tokenizer, eval_examples | self.corpus.held_out)
        source_lengths = self.corpus.sides[0].lengths
        target_lengths = self.corpus.sides[-1].lengths
        self._lengths = np.maximum(source_lengths, target_lengths)
        # The budget counts target tokens, but very long sources must not make a batch arbitrarily large.
        self._costs = np.maximum(target_lengths, source_lengths // 2)

    def load_split(self, split: Split, metadata: dict[str, Any], exported: Path | None) -> None:
        # New files are read by the current rules, even for a run of an older format.
        self.validates_files = exported is None
        self.stored_table_settings = {}
        if exported is not None:
            examples = self.read_export(exported, split)
        elif self.get_files(split):
            examples = self._read_eval_examples(split)
        else:
            raise SeqlabError(f"Name the text to score: data.{split}={self.file_forms}.")
        self._set_eval_examples(Tokenizer.restore(metadata["tokenizer"]), {split: examples})

    def _load_existing_tokenizer(self) -> Tokenizer | None:
        """Return the tokeniser of `data.tokenizer` or of the `init` run, or None if one must be fitted."""
        stored = self.pretrained_metadata().get("tokenizer")
        pretrained = Tokenizer.restore(stored) if stored else None
        if not self.tokenizer:
            return pretrained
        tokenizer = self.tokenizer_class.from_file(Path(self.tokenizer))
        if pretrained and pretrained.compute_digest() != tokenizer.compute_digest():
            raise SeqlabError(
                f"data.tokenizer={self.tokenizer} differs from the tokeniser of the `init` run. Omit one of the two."
            )
        return tokenizer

    def _compute_reader_key(self) -> list[Any]:
        """Return the part of the cache key that covers the code, settings and auxiliary files that `read` may use."""
        settings = get_non_path_settings(self)
        for name in ("vocab_size", "batch_tokens", "default_steps", "val_set", "test_set", *self.scoring_settings):
            settings.pop(name, None)
        return [
            type(self).__name__,
            compute_class_hashes(type(self)),
            repr(settings),
            compute_auxiliary_checksums(self),
            [self.validates_files, self.holds_out_more_train, self.stored_table_settings],
        ]

    def _read_training_examples(self, splits: list[str]) -> Iterator[Example]:
        side_count = len(self.side_names)
        for split in splits:
            for example in self.read(split):
                yield example[:side_count]

    def _read_eval_examples(self, split: str) -> list[Example]:
        segments = chain.from_iterable(map(self.segment_example, self.read(split)))
        examples = list(islice(segments, _MAX_EVAL_EXAMPLES + 1))
        if len(examples) > _MAX_EVAL_EXAMPLES:
            raise SeqlabError(f"data.{split} holds more than the limit of {_MAX_EVAL_EXAMPLES:,} {self.example_name}s.")
        if not any(all(map(str.strip, example[:2])) for example in examples):
            expected = "text on both sides" if len(self.side_names) > 1 else "text"
            raise SeqlabError(f"data.{split} holds no {self.example_name} with {expected}.")
        return examples

    def _set_eval_examples(self, tokenizer: Tokenizer, examples_by_split: dict[str, list[Example]]) -> None:
        self.loaded_tokenizer = tokenizer
        self.examples = examples_by_split
        self.eval_sequences: dict[str, list[Sequences]] = {}  # The tokens of each side, without further references.
        for split, examples in examples_by_split.items():
            sides = list(zip(*examples, strict=True))[:2]
            self.eval_sequences[split] = [Sequences.from_lists(tokenizer.encode(list(texts))) for texts in sides]

    def metadata(self) -> dict[str, Any]:
        return {"tokenizer": self.loaded_tokenizer.stored()}

    # Batching

    def lengths(self, split: str) -> NDArray[np.int32]:
        if split == "train":
            return self._lengths
        return np.max([side.lengths for side in self.eval_sequences[split]], axis=0)

    def count_items(self, indices: Indices) -> int:
        return int(self.corpus.sides[-1].lengths[indices].sum())

    def batches_per_epoch(self) -> int:
        return count_batches(self._costs, self.batch_tokens)

    def sample_epoch_batches(self, rng: np.random.Generator) -> list[Indices]:
        return make_shuffled_batches(self._lengths, self._costs, self.batch_tokens, rng)

    def plan_scoring(self, split: str) -> list[Indices]:
        """Batch by source length only, so that the references cannot affect a prediction."""
        return make_sorted_batches(self.eval_sequences[split][0].lengths, EVAL_BATCH_TOKENS)

    # Provenance

    def checksums(self) -> dict[str, str]:
        if not self.get_files("train"):
            raise SeqlabError(f"Name the training text: data.train={self.file_forms}")
        checksums = {}
        if self.tokenizer:
            checksums["tokenizer"] = compute_sha256(Path(self.tokenizer))
        for split in self.all_splits:
            paths = self.get_files(split)
            for role, path in zip(self.get_file_roles(len(paths)), paths, strict=False):
                checksums[split + role] = compute_sha256(path)
        return checksums

    def scored_digest(self, split: Split) -> str:
        return compute_digest(self.examples[split])

    def fingerprints(self, split: str) -> list[Fingerprints]:
        if split == "train":
            return [self.corpus.load_fingerprints("sources"), self.corpus.load_fingerprints("targets")]
        sides = zip(*self.examples[split], strict=True)
        return [np.fromiter(map(compute_fingerprint, texts), np.uint64) for texts in sides]

    def audit(self) -> dict[str, Any]:
        return super().audit() | {
            "train": self.corpus.counts,
            "vocabulary": len(self.loaded_tokenizer),
            "columns": self._get_column_use_by_split(),
        }

    def _get_column_use_by_split(self) -> dict[str, ColumnUse]:
        use_by_split = {}
        for split in self.all_splits:
            use = self.get_column_use(split)
            if use:
                use_by_split[split] = use
        return use_by_split

    def compute_length_statistics(self) -> list[dict[str, float]]:
        """Return the mean and the maximum number of tokens for each side of the training examples."""
        statistics = []
        for side in self.corpus.sides:
            statistics.append({"mean": round(float(side.lengths.mean()), 1), "max": int(side.lengths.max())})
        return statistics

    def convert_stored_run(self, stored: StoredRun) -> dict[str, Any]:
        table_settings = {}
        for split in self.all_splits:
            if stored.rules == 2 and split in stored.audit.get("columns", {}):
                table_settings[split] = convert_column_use(stored.audit["columns"][split])
            elif self._is_user_file(split):
                with suppress(SeqlabError):  # A run that only predicts does not need its files.
                    table_settings[split] = self.recover_table_settings(split, stored)
        return {"validates_files": False, "holds_out_more_train": True, "stored_table_settings": table_settings}

    def recover_table_settings(self, split: str, stored: StoredRun) -> dict[str, Any]:
        """Return the `TableSettings` values of `split` for a stored run whose audit lists no columns."""
        opened = self.open_split(split, replace(self.get_table_settings(split), validate=False))
        if not opened:
            return {}
        table, indices = opened
        return convert_column_use(table.get_column_use(indices))

    def unused_settings(self) -> list[str]:
        paths = list(chain.from_iterable(map(self.get_files, self.all_splits)))
        unused = []
        if not any(map(self.get_column_use, self.all_splits)):
            unused += ["columns", "header"]
        if not any(get_format_suffix(path) in WORKBOOKS for path in paths):
            unused.append("sheet")
        if not any(map(self._is_user_file, self.all_splits)):
            unused.append("encoding")
        if self.tokenizer:
            unused.append("vocab_size")
        return unused

    def get_resolved_settings(self) -> dict[str, Any]:
        if self.pretrained_metadata().get("tokenizer") or self.tokenizer:
            return {"vocab_size": len(self.loaded_tokenizer)}
        return {}

    # Export

    def export(self, directory: Path) -> None:
        with open_atomic(directory / "tokenizer.model") as file:
            file.write(self.loaded_tokenizer.model)
        for split, examples in self.examples.items():
            self.write_export(directory, split, examples)

    def write_export(self, directory: Path, split: str, examples: list[Example]) -> None:
        """Write one file for each side and each further reference of `examples`."""
        paths = self._get_export_paths(directory, split, len(examples[0]) - len(self.side_names))
        for path, lines in zip(paths, zip(*examples, strict=True), strict=True):
            write_text(path, "".join(f"{line}\n" for line in lines))

    def read_export(self, directory: Path, split: Split) -> list[Example]:
        """Return the examples of `split` that `write_export` wrote to `directory`."""
        further_paths = list(directory.glob(f"{split}.{self.side_names[-1]}[0-9]*.txt"))
        paths = self._get_export_paths(directory, split, len(further_paths))
        return list(zip(*map(read_lines, paths), strict=True))

    def _get_export_paths(self, directory: Path, split: str, further_reference_count: int) -> list[Path]:
        names = list(self.side_names)
        for index in range(further_reference_count):
            names.append(f"{self.side_names[-1]}{index + 2}")
        return [directory / f"{split}.{name}.txt" for name in names]

    # Display

    def describe(self) -> str:
        counts = self.corpus.counts
        training_line = (
            f"train   {counts['kept']:,} {self.example_name}s kept; dropped {counts['blank']:,} blank and "
            f"{counts['too_long']:,} too long; {counts['held_out']:,} held out"
        )
        if counts.get("repeats_held_out"):
            training_line += f"; dropped {counts['repeats_held_out']:,} of data.more_train that repeat held-out text"
        lines = [*describe_columns(self._get_column_use_by_split()), training_line]
        for split in ("val", "test"):
            lines.append(f"{split:8}{self.count(split):,} {self.example_name}s")

        pieces_line = f"pieces  {len(self.loaded_tokenizer):,} in the vocabulary"
        for name, statistics in zip(self.side_names, self.compute_length_statistics(), strict=True):
            pieces_line += f"; {name} {statistics['mean']} on average, {statistics['max']} at most"
        if self.tokenizer:
            val_tokens = np.concatenate([side.tokens for side in self.eval_sequences["val"]])
            pieces_line += f"; {np.mean(val_tokens == UNKNOWN):.2%} of the validation pieces are unknown"
        return "\n".join([*lines, pieces_line])

    def get_score_notes(self, split: Split) -> list[str]:
        notes = []
        tokens = self.eval_sequences[split][-1].tokens
        unknown_count = int((tokens == UNKNOWN).sum())
        if unknown_count:
            notes.append(f"{unknown_count:,} of {len(tokens):,} scored pieces are <unk>, which lowers the loss.")
        if self.has_fitted_metadata:
            dropped_count = self.corpus.counts["too_long"]
            total_count = self.corpus.counts["kept"] + dropped_count
            if dropped_count > _MAX_DROPPED_FRACTION * total_count:
                notes.append(
                    f"Training dropped {dropped_count:,} of {total_count:,} {self.example_name}s as longer than "
                    f"data.max_length={self.max_length}."
                )
        return notes
