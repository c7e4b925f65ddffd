"""IBM Model 1: Brown et al. 1993, "The Mathematics of Statistical Machine Translation".

Each target word comes from one source word, or from an empty one, and all alignments are equally likely. EM finds
the table t(target word | source word). Departures: the table runs from source to target, and there is no language
model or search. Each word becomes its likeliest translation, and an unknown word is copied.
"""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seqlab.bounds import Count
from seqlab.models.base import Lexicon, WordTable
from seqlab.utils.hardware import Float64Module

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # In Chinese and Japanese, each character counts as a word.
# A word keeps the space before it, so that joining words gives text.
_WORD = re.compile(rf" ?(?:[{_CJK}]|[^\s{_CJK}!-/:-@\[-`{{-~«»„“”’。，！？]+|\S)")
_NULL_ID = 0  # The empty source word.
_UNKNOWN_ID = -1
_PADDING_ID = -2
_MIN_PROBABILITY = 1e-7  # Of a word that the table cannot explain.
_BATCHES_PER_MERGE = 256  # Bounds the memory for finding the distinct word pairs.

SentencePairs = Sequence[Sequence[str]]


def _split_words(line: str) -> list[str]:
    return _WORD.findall(" " + " ".join(line.split()))


def _encode_sentences(sentences: list[list[str]], word_ids: dict[str, int], add_words: bool) -> Tensor:
    """Return the padded ids (B, T) of `sentences`. With `add_words`, a new word is added to `word_ids`."""
    rows = []
    for words in sentences:
        if add_words:
            for word in words:
                word_ids.setdefault(word, len(word_ids))
        rows.append(torch.tensor([word_ids.get(word, _UNKNOWN_ID) for word in words], dtype=torch.int64))
    return pad_sequence(rows, batch_first=True, padding_value=_PADDING_ID)


def _build_pair_keys(sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the key (B, T, 1 + S) of each target word with each source word, and whether both words are known."""
    sources, targets = sources[:, None], targets[:, :, None]
    return (sources << 32) + targets, (sources >= 0) & (targets >= 0)


class TranslationTable(Float64Module, WordTable):
    """The sparse table t(target word | source word)."""

    pairs: Tensor  # (P,) source id * 2 ** 32 + target id, sorted, for the words that occur in one sentence pair
    probabilities: Tensor  # (P,)
    vocabulary: Tensor  # The source and target word ids as JSON bytes, so that a checkpoint can hold them.

    def __init__(self, iterations: int) -> None:
        super().__init__()
        self.iterations = iterations
        self.source_ids: dict[str, int] = {}
        self.target_ids: dict[str, int] = {}
        self.best_translations: dict[str, str] = {}
        for name in ("pairs", "probabilities", "vocabulary"):
            self.register_buffer(name, torch.empty(0))

    def solve(self, batches: Iterable[SentencePairs]) -> None:
        self.source_ids = {"": _NULL_ID}
        self.target_ids = {}
        encoded_batches = [self._encode_batch(batch, add_words=True) for batch in batches]
        self.pairs = self._find_distinct_pairs(encoded_batches)
        self.probabilities = torch.ones(len(self.pairs), dtype=torch.float64)
        pair_sources = self.pairs >> 32
        for _ in range(self.iterations):
            counts = torch.zeros_like(self.probabilities)
            for sources, targets in encoded_batches:  # E step: divide each target word among the source's words.
                indices, probabilities = self._look_up_pairs(sources, targets)
                posteriors = probabilities / probabilities.sum(dim=2, keepdim=True).clamp(min=1e-300)
                counts.index_add_(0, indices.flatten(), posteriors.flatten())
            # M step: normalise the counts of each source word.
            self.probabilities = counts / pair_sources.bincount(counts)[pair_sources]
        vocabulary_json = json.dumps([self.source_ids, self.target_ids])
        self.vocabulary = torch.tensor(list(vocabulary_json.encode()), dtype=torch.uint8)
        self._build_dictionary()

    def translate(self, line: str) -> str:
        return "".join(self.best_translations.get(word.strip(), word) for word in _split_words(line)).strip()

    def loss(self, batch: SentencePairs) -> tuple[float, int]:
        sources, targets = self._encode_batch(batch, add_words=False)
        sources, targets = sources.to(self.pairs.device), targets.to(self.pairs.device)
        _, pair_probabilities = self._look_up_pairs(sources, targets)
        probabilities = pair_probabilities.sum(dim=2) / (sources != _PADDING_ID).sum(dim=1, keepdim=True)
        losses = -probabilities[targets != _PADDING_ID].clamp(min=_MIN_PROBABILITY).log()
        return float(losses.sum()), len(losses)

    def _encode_batch(self, batch: SentencePairs, add_words: bool) -> tuple[Tensor, Tensor]:
        """Return the padded source ids (B, 1 + S), which begin with the empty word, and the target ids (B, T)."""
        source_sentences, target_sentences = [], []
        for source, target in batch:
            source_sentences.append(["", *map(str.strip, _split_words(source))])
            target_sentences.append(_split_words(target))
        sources = _encode_sentences(source_sentences, self.source_ids, add_words)
        targets = _encode_sentences(target_sentences, self.target_ids, add_words)
        return sources, targets

    @staticmethod
    def _find_distinct_pairs(encoded_batches: list[tuple[Tensor, Tensor]]) -> Tensor:
        pairs = torch.empty(0, dtype=torch.int64)
        for start in range(0, len(encoded_batches), _BATCHES_PER_MERGE):
            parts = [pairs]
            for sources, targets in encoded_batches[start : start + _BATCHES_PER_MERGE]:
                keys, is_known = _build_pair_keys(sources, targets)
                parts.append(keys[is_known])
            pairs = torch.cat(parts).unique()
        return pairs

    def _look_up_pairs(self, sources: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the index in `pairs` and the probability (B, T, 1 + S) of each word pair. An unseen pair has 0."""
        keys, is_known = _build_pair_keys(sources, targets)
        indices = torch.searchsorted(self.pairs, keys).clamp(max=len(self.pairs) - 1)
        return indices, self.probabilities[indices] * (is_known & (self.pairs[indices] == keys))

    def _build_dictionary(self) -> None:
        """Read the word ids from the buffers, and find the most probable translation of each source word."""
        self.source_ids, self.target_ids = json.loads(self.vocabulary.cpu().numpy().tobytes())
        source_words, target_words = list(self.source_ids), list(self.target_ids)
        pair_sources = self.pairs >> 32
        maxima = self.probabilities.new_zeros(len(source_words))
        maxima = maxima.scatter_reduce(0, pair_sources, self.probabilities, "amax")
        self.best_translations = {}
        for key in self.pairs[self.probabilities == maxima[pair_sources]].tolist():
            source_id, target_id = divmod(key, 2**32)
            self.best_translations[source_words[source_id]] = target_words[target_id]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        """Replace the buffers by the stored tensors, because their sizes depend on the data."""
        for name, buffer in list(self.named_buffers()):
            setattr(self, name, state_dict[prefix + name].to(buffer.device))
        self._build_dictionary()


@dataclass(frozen=True, kw_only=True)
class IBM1(Lexicon):
    iterations: Count

    def table(self) -> WordTable:
        return TranslationTable(self.iterations)
