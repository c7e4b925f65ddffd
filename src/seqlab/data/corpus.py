"""A training corpus: split, tokenised once in bounded memory, and stored in a cache that runs share."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, filterfalse, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import sentencepiece
from numpy.typing import NDArray
from rich.progress import track

from seqlab.data.batching import Sequences
from seqlab.data.overlap import Fingerprints, compute_fingerprint, isin_sorted
from seqlab.data.tokenizer import Tokenizer
from seqlab.data.work_cache import get_or_build_cache_entry
from seqlab.errors import SeqlabError
from seqlab.utils.console import console
from seqlab.utils.files import read_json, write_json

TOKENIZER_EXAMPLES = 200_000  # The maximum size of the evenly spaced sample on which the vocabulary is fitted.
_CHUNK_EXAMPLES = 10_000  # The number of examples that are tokenised at a time.
# The size of each held-out split: a fraction of the distinct sources, up to a maximum count.
_HELD_OUT_FRACTION = 0.05
_MAX_HELD_OUT_SOURCES = 1_000

Example = tuple[str, ...]  # One text for each side: a source and its target, or a single text.
ExampleReader = Callable[[], Iterator[Example]]


@dataclass(frozen=True)
class TrainingText:
    """The functions that read a corpus. Each is called once for each pass over it."""

    read_examples: ExampleReader  # Yields the examples from which splits are held out.
    read_more_examples: ExampleReader | None = None  # Yields further examples, which are only for training.
    get_segments: Callable[[Example], list[Example]] = lambda example: [example]  # Applied after the split.


@dataclass(frozen=True)
class CorpusSettings:
    held_out_splits: Sequence[str]  # The names of the splits to hold out from the training text.
    max_length: int  # Training drops an example that has more tokens on any side.
    vocab_size: int
    tokenizer_class: type[Tokenizer] = Tokenizer
    tokenizer_model: bytes | None = None  # An existing model. If it is None, one of `vocab_size` pieces is fitted.


class Corpus:
    """The tokeniser, the memory-mapped training tokens and the held-out examples of one cache entry."""

    def __init__(self, directory: Path, tokenizer_class: type[Tokenizer]) -> None:
        self.directory = directory
        self.tokenizer = tokenizer_class((directory / "tokenizer.model").read_bytes())
        record = read_json(directory / "corpus.json")
        self.counts: dict[str, int] = record["counts"]
        self.held_out: dict[str, list[Example]] = {}
        for split, examples in record["held_out"].items():
            self.held_out[split] = list(map(tuple, examples))
        self.sides: list[Sequences] = []  # The source side and the target side, or the only side.
        for path in sorted(directory.glob("*.tokens")):
            tokens = np.memmap(path, _get_token_dtype(self.tokenizer), mode="r")
            self.sides.append(Sequences(tokens, np.fromfile(path.with_suffix(".lengths"), np.int32)))

    @classmethod
    def load_or_build(cls, text: TrainingText, text_key: object, settings: CorpusSettings) -> Self:
        """Return the cached corpus of `text`. `text_key` must identify its examples and the code that reads them."""
        key = [
            text_key,
            settings.held_out_splits,
            settings.max_length,
            repr(settings.tokenizer_class),
            str(settings.tokenizer_model or settings.vocab_size),
            sentencepiece.__version__,
        ]
        directory = get_or_build_cache_entry("corpora", key, lambda directory: _build_corpus(directory, text, settings))
        return cls(directory, settings.tokenizer_class)

    def load_fingerprints(self, name: str) -> Fingerprints:
        """Load the sorted fingerprints of the training "sources", "targets" or whole "examples"."""
        return np.load(self.directory / f"{name}.npy", mmap_mode="r")

    def count_training_matches(self, examples: Sequence[Example]) -> int:
        """Count the `examples` that equal a training example on all sides."""
        fingerprints = np.fromiter(map(_compute_example_fingerprint, examples), np.uint64)
        return int(isin_sorted(fingerprints, self.load_fingerprints("examples")).sum())


def assign_splits(
    sources: Fingerprints, held_out_splits: Sequence[str], fraction: float, max_count: int
) -> NDArray[np.int8]:
    """Return each example's index into `held_out_splits`, or -1 for training.

    Each split gets `fraction` of the distinct `sources`, but at least 1 and at most `max_count`. They are selected in
    the order of their fingerprints, so duplicates stay together, independently of the seed and the order of the lines.
    """
    split_indices = np.full(len(sources), -1, np.int8)
    if not held_out_splits:
        return split_indices
    distinct_sources = np.unique(sources)
    if len(distinct_sources) <= len(held_out_splits):
        raise SeqlabError(
            f"data.train has {len(distinct_sources)} distinct input(s), too few to hold out "
            f"{' and '.join(held_out_splits)} from. Add more examples, or set data.val and data.test."
        )
    size = int(np.clip(len(distinct_sources) * fraction, 1, max_count))
    for split_index in range(len(held_out_splits)):
        split_sources = distinct_sources[split_index * size : (split_index + 1) * size]
        split_indices[np.isin(sources, split_sources)] = split_index
    return split_indices


def _compute_example_fingerprint(example: Example) -> int:
    return compute_fingerprint("\0".join(example))


def _get_token_dtype(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.min_scalar_type(len(tokenizer) - 1)


def _has_blank_side(example: Example) -> bool:
    return not all(map(str.strip, example))


class _SplitText:
    """The assignment of each example of `text` to a split. It stores a few bytes for each example, and not the text."""

    def __init__(self, text: TrainingText, held_out_splits: Sequence[str]) -> None:
        self.text = text
        self.held_out_splits = held_out_splits
        self.counts = {"kept": 0, "blank": 0, "too_long": 0, "held_out": 0}
        self.training_segment_count = 0
        self._split_indices = self._assign_examples()
        self._keeps_more_example = bytearray()  # One flag for each example of `text.read_more_examples`.
        if text.read_more_examples:
            self._filter_more_examples(text.read_more_examples())

    def _assign_examples(self) -> NDArray[np.int8]:
        """Return the split index of each example that has no blank side."""
        sources = array("Q")
        segment_counts = array("I")
        for example in self.text.read_examples():
            if _has_blank_side(example):
                self.counts["blank"] += 1
            else:
                sources.append(compute_fingerprint(example[0]))
                segment_counts.append(len(self.text.get_segments(example)))
        if not sources:
            expected = "pair with text on both sides" if self.counts["blank"] else "text"
            raise SeqlabError(f"data.train holds no {expected}.")
        split_indices = assign_splits(
            np.frombuffer(sources, np.uint64), self.held_out_splits, _HELD_OUT_FRACTION, _MAX_HELD_OUT_SOURCES
        )
        self.training_segment_count += int(np.frombuffer(segment_counts, np.uint32)[split_indices < 0].sum())
        return split_indices

    def _filter_more_examples(self, examples: Iterator[Example]) -> None:
        """Flag the `examples` to keep: those with no side that is blank or that occurs in a held-out example."""
        held_out_texts: set[int] = set()
        if self.held_out_splits:
            for example, split_index in self._read_with_split_indices():
                if split_index >= 0:
                    held_out_texts.update(map(compute_fingerprint, example))
        self.counts["repeats_held_out"] = 0
        for example in examples:
            is_kept = False
            if _has_blank_side(example):
                self.counts["blank"] += 1
            elif held_out_texts and not held_out_texts.isdisjoint(map(compute_fingerprint, example)):
                self.counts["repeats_held_out"] += 1
            else:
                is_kept = True
                self.training_segment_count += len(self.text.get_segments(example))
            self._keeps_more_example.append(is_kept)

    def _read_with_split_indices(self) -> Iterator[tuple[Example, int]]:
        return zip(filterfalse(_has_blank_side, self.text.read_examples()), self._split_indices.data, strict=True)

    def read_training_segments(self, held_out: dict[str, list[Example]] | None = None) -> Iterator[Example]:
        """Yield the training segments. In the same pass, append the other segments to their lists in `held_out`."""
        for example, split_index in self._read_with_split_indices():
            if split_index < 0:
                yield from self.text.get_segments(example)
            elif held_out is not None:
                held_out[self.held_out_splits[split_index]].extend(self.text.get_segments(example))
        if self.text.read_more_examples:
            for example in compress(self.text.read_more_examples(), self._keeps_more_example):
                yield from self.text.get_segments(example)


def _build_corpus(directory: Path, text: TrainingText, settings: CorpusSettings) -> None:
    """Write the files that `Corpus` loads into `directory`."""
    with console.status("Reading the training text"):
        split_text = _SplitText(text, settings.held_out_splits)
    segment_count = split_text.training_segment_count

    held_out: dict[str, list[Example]] = {split: [] for split in settings.held_out_splits}
    with console.status("Fitting the vocabulary"):
        sample: list[str] = []
        stride = math.ceil(segment_count / TOKENIZER_EXAMPLES)
        for segment in islice(split_text.read_training_segments(held_out), stride - 1, None, stride):
            for side in segment:
                sample.extend(side.split("\n"))  # No piece may contain a line feed.
        if settings.tokenizer_model is None:
            tokenizer = settings.tokenizer_class.fit(sample, settings.vocab_size)
        else:
            tokenizer = settings.tokenizer_class(settings.tokenizer_model)
        (directory / "tokenizer.model").write_bytes(tokenizer.model)

    segments = split_text.read_training_segments()
    kept_count = _write_tokens(directory, segments, segment_count, tokenizer, settings.max_length)
    if not kept_count:
        raise SeqlabError(
            f"Every training example is longer than data.max_length={settings.max_length} pieces. Increase it."
        )
    counts = split_text.counts | {
        "kept": kept_count,
        "too_long": segment_count - kept_count,
        "held_out": sum(map(len, held_out.values())),
    }
    write_json(directory / "corpus.json", {"counts": counts, "held_out": held_out})


def _write_tokens(
    directory: Path, examples: Iterator[Example], example_count: int, tokenizer: Tokenizer, max_length: int
) -> int:
    """Write the tokens and the fingerprints of the `examples` that fit `max_length`, and return their number."""
    fingerprints = {"sources": array("Q"), "targets": array("Q"), "examples": array("Q")}
    chunk_indices = range(math.ceil(example_count / _CHUNK_EXAMPLES))
    for _ in track(chunk_indices, "Tokenising", console=console, transient=True, disable=not console.is_terminal):
        chunk = list(islice(examples, _CHUNK_EXAMPLES))
        sides = [Sequences.from_lists(tokenizer.encode(list(lines))) for lines in zip(*chunk, strict=True)]
        is_kept = np.max([side.lengths for side in sides], axis=0) <= max_length
        for side_index, side in enumerate(sides):
            tokens = side.tokens[np.repeat(is_kept, side.lengths)].astype(_get_token_dtype(tokenizer))
            with (directory / f"{side_index}.tokens").open("ab") as file:
                file.write(tokens.tobytes())
            with (directory / f"{side_index}.lengths").open("ab") as file:
                file.write(side.lengths[is_kept].tobytes())
        for example in compress(chunk, is_kept.tolist()):
            fingerprints["sources"].append(compute_fingerprint(example[0]))
            fingerprints["targets"].extend(map(compute_fingerprint, example[1:]))
            fingerprints["examples"].append(_compute_example_fingerprint(example))
    for name, values in fingerprints.items():
        np.save(directory / f"{name}.npy", np.sort(np.frombuffer(values, np.uint64)))
    return len(fingerprints["examples"])
