"""Translation data from files: the user's, and the base class of every preset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from annotated_types import Len
from torch import Tensor

from seqlab.bounds import Count
from seqlab.data.base import Split
from seqlab.data.corpus import Example
from seqlab.data.record import StoredRun
from seqlab.data.sentences import TextData
from seqlab.data.stream import Batch, Indices
from seqlab.data.table import Table, TableSettings, convert_column_use
from seqlab.data.tokenizer import Tokenizer
from seqlab.layout import Layout
from seqlab.tasks.translation.bleu_tokenizer import check_one_tokenizer, select_bleu_tokenizer
from seqlab.tasks.translation.pairs import PairReader
from seqlab.utils.files import write_text

_SAMPLE_COUNT = 3


@dataclass
class PairBatch(Batch):
    source: Tensor  # (N,) each sentence ends with the end token
    source_layout: Layout
    target: Tensor  # (N,) each sentence ends with the end token
    target_layout: Layout


@dataclass
class ScoringBatch(PairBatch):
    indices: list[int]
    pairs: list[Example]  # The text before tokenisation.


@dataclass(kw_only=True, eq=False)
class Parallel(TextData):
    """A parallel corpus. Each split is a list of aligned text files, or one table."""

    columns: Annotated[list[str | Count], Len(2)] | None
    src_lang: str | None
    tgt_lang: str | None
    bleu_tokenizer: Literal["13a", "intl", "char", "zh", "ja-mecab", "ko-mecab", "none"] | None

    example_name = "pair"
    side_names = ("source", "reference")
    file_forms = "[source_file,target_file] or one table"
    scoring_settings = ("bleu_tokenizer",)

    @cached_property
    def languages(self) -> Sequence[str | None]:
        """The source and target languages, from the settings or else from the header of `data.train`."""
        configured = [self.src_lang, self.tgt_lang]
        if all(configured) or not self._has_training_table():
            return configured
        reader = PairReader(self.get_table_settings("train"), configured, defines_direction=True)
        return reader.infer_languages(self.get_files("train")[0])

    def _has_training_table(self) -> bool:
        return bool(self.train) and len(self.get_files("train")) == 1

    # Loading

    def read(self, split: str) -> Iterator[Example]:
        return PairReader(self.get_table_settings(split), self.languages).read(self.get_files(split))

    def open_split(self, split: str, settings: TableSettings) -> tuple[Table, list[int]] | None:
        paths = self.get_files(split)
        if len(paths) != 1:
            return None
        table, indices = PairReader(settings, self.languages).open(paths[0])
        if split in self.training_splits:
            return table, indices[:2]  # Training uses only the first reference.
        return table, indices

    def load_split(self, split: Split, metadata: dict[str, Any], exported: Path | None) -> None:
        # The run's settings have the resolved languages, and its training file may no longer exist.
        self.languages = [self.src_lang, self.tgt_lang]
        super().load_split(split, metadata, exported)

    def _set_eval_examples(self, tokenizer: Tokenizer, examples_by_split: dict[str, list[Example]]) -> None:
        self.bleu_tokenizers = {}
        for split, examples in examples_by_split.items():
            _, target_language = self.languages
            references = [reference for _, reference, *_ in examples]
            if self.validates_files and not self.bleu_tokenizer:
                check_one_tokenizer(target_language, references, split)
            self.bleu_tokenizers[split] = select_bleu_tokenizer(self.bleu_tokenizer, target_language, references)
        super()._set_eval_examples(tokenizer, examples_by_split)

    # Batching

    def gather(self, split: str, indices: Indices) -> ScoringBatch:
        sources, targets = self.eval_sequences[split]
        pairs = [self.examples[split][index][:2] for index in indices]
        return ScoringBatch(*sources.gather(indices), *targets.gather(indices), indices.tolist(), pairs)

    def collate(self, indices: Indices) -> PairBatch:
        sources, targets = self.corpus.sides
        return PairBatch(*sources.gather(indices), *targets.gather(indices))

    def decode_training_batches(self) -> Iterator[list[Example]]:
        """Yield the decoded training pairs, in batches of similar length."""
        sources, targets = self.corpus.sides
        decode = self.loaded_tokenizer.decode
        for indices in self.sample_epoch_batches(np.random.default_rng(0)):
            yield [(decode(sources[index]), decode(targets[index])) for index in indices]

    # Provenance, export and display

    def get_file_roles(self, file_count: int) -> list[str]:
        if file_count == 1:
            return [".tsv"]
        return [".source", ".target", *(f".target{number}" for number in range(2, file_count))]

    def get_resolved_settings(self) -> dict[str, Any]:
        source_language, target_language = self.languages
        return super().get_resolved_settings() | {"src_lang": source_language, "tgt_lang": target_language}

    def get_inherited_settings(self) -> dict[str, Any]:
        settings = super().get_inherited_settings()
        for name in ("src_lang", "tgt_lang"):
            if getattr(self, name):
                settings[name] = getattr(self, name)
        return settings

    def recover_table_settings(self, split: str, stored: StoredRun) -> dict[str, Any]:
        paths = self.get_files(split)
        if len(paths) != 1:
            return {}
        settings = replace(self.get_table_settings(split), validate=False)
        reader = PairReader(settings, [self.src_lang, self.tgt_lang])
        if stored.rules == 2 and self._has_training_table():
            reader = PairReader(settings, reader.infer_languages(self.get_files("train")[0]))
        if stored.rules == 1 and not settings.column_names:
            # Format 1 read a row of language codes as data, unless the settings named those languages.
            table, _ = PairReader(replace(settings, columns=[1, 2]), reader.languages).open(paths[0])
            if not reader.find_named_columns(table.names):
                return {"columns": self.columns if self.columns else [1, 2], "header": False}
        table, indices = reader.open(paths[0])
        reference_count = max(1, len(list(stored.export_directory.glob(f"{split}.reference*.txt"))))
        return convert_column_use(table.get_column_use(indices[: 1 + reference_count]))

    def audit(self) -> dict[str, Any]:
        audit = super().audit()
        source_statistics, target_statistics = self.compute_length_statistics()
        audit["pieces"] = {"source": source_statistics, "target": target_statistics}
        for split, examples in self.examples.items():
            counts = {}
            for name, count in audit[split].items():
                counts[name.replace("inputs", "sources").replace("examples", "pairs")] = count
            counts["pairs_in_train"] = self.corpus.count_training_matches([example[:2] for example in examples])
            counts["references"] = len(examples[0]) - 1
            audit[split] = counts
        return audit

    def write_predictions(self, split: Split, predictions: list[str], directory: Path) -> None:
        write_text(directory / f"{split}.txt", "".join(f"{line}\n" for line in predictions))

    def describe(self) -> str:
        source, target, *_ = self.examples["val"][0]
        return f"{super().describe()}\na pair  {source[:60]!r} -> {target[:60]!r}"

    def samples(self, split: Split, predictions: list[str]) -> list[dict[str, str]]:
        rows = []
        for (source, reference, *_), output in zip(self.examples[split][:_SAMPLE_COUNT], predictions, strict=False):
            rows.append({"source": source, "output": output, "reference": reference})
        return rows
