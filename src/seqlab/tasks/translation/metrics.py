"""Corpus-level translation metrics. All use of sacreBLEU's metrics, and of its private methods, is here."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU, CHRF, TER
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from seqlab.tasks.metrics import MetricResult

# One or more translations of the whole corpus. None stands for a sentence that lacks this reference.
ReferenceSets = Sequence[Sequence[str | None]]


class SacreBleuScorer:
    """The metric `name`, which is bleu, chrf, chrf++ or ter. `tokenize` names the language's BLEU tokeniser."""

    def __init__(self, name: str, tokenize: str = "13a") -> None:
        self.metric = _create_sacrebleu_metric(name, tokenize)
        self.statistics_dtype = np.float64 if name == "ter" else np.int32  # TER averages the references' lengths.

    def score_corpus(self, hypotheses: Sequence[str], references: ReferenceSets) -> MetricResult:
        """Return the score, its signature, and each sentence's statistics, as sacreBLEU's bootstrap uses them."""
        rows = self.metric._extract_corpus_statistics(hypotheses, references)  # type: ignore[arg-type]
        statistics = np.array(rows, self.statistics_dtype)
        return MetricResult(self.compute_score(statistics.sum(axis=0)), str(self.metric.get_signature()), statistics)

    def compute_score(self, totals: NDArray[Any]) -> float:
        """Return the score of the sentences whose statistics sum to `totals`."""
        if self.statistics_dtype is np.int32:
            totals = totals.astype(int)
        return self.metric._compute_score_from_stats(totals.tolist()).score


def _create_sacrebleu_metric(name: str, tokenize: str) -> BLEU | CHRF | TER:
    match name:
        case "bleu":
            return BLEU(tokenize=tokenize, force=True)
        case "chrf":
            return CHRF()
        case "chrf++":
            return CHRF(word_order=2)
        case "ter" if tokenize == "char":
            return _CharacterTer()
        case "ter":
            has_no_spaces = tokenize in ("zh", "ja-mecab")
            return TER(normalized=has_no_spaces, asian_support=has_no_spaces)
    raise ValueError(f"name={name!r} is unknown. Expected bleu, chrf, chrf++ or ter.")


class _CharacterTer(TER):
    """TER over characters, for a script that has no spaces between words."""

    def __init__(self) -> None:
        super().__init__()
        self.tokenizer_signature = "char"

    def _preprocess_segment(self, sent: str) -> str:
        characters = "".join(super()._preprocess_segment(sent).split())
        return " ".join(characters)


def mark_missing_references(references: Sequence[str]) -> list[str | None]:
    """Replace the blank ones among one sentence's further `references` by None.

    sacreBLEU would treat a blank as a reference of length 0, which removes the brevity penalty.
    """
    marked: list[str | None] = [references[0]]
    for reference in references[1:]:
        marked.append(reference if reference else None)
    return marked


class CorpusScores(Metric):
    """BLEU and chrF over the detokenised outputs of all batches and ranks.

    With `requires_all`, each sentence of `references` must get exactly one hypothesis.
    """

    encoded_batches: list[Tensor]  # Each is a line of JSON as bytes, because ranks can exchange only tensors.

    def __init__(self, references: ReferenceSets, tokenize: str, requires_all: bool = True) -> None:
        super().__init__()
        self.references = references
        self.requires_all = requires_all
        self.scorers = {name: SacreBleuScorer(name, tokenize) for name in ("bleu", "chrf")}
        self.add_state("encoded_batches", [], dist_reduce_fx="cat")

    def update(self, indices: Sequence[int], hypotheses: Sequence[str]) -> None:
        line = json.dumps(list(zip(indices, hypotheses, strict=True))) + "\n"
        self.encoded_batches.append(torch.frombuffer(bytearray(line.encode()), dtype=torch.uint8).to(self.device))

    def compute(self) -> dict[str, Any]:
        """Return the `results` by metric name, the `hypotheses` in corpus order, and their `references`."""
        indexed_hypotheses = []
        for line in dim_zero_cat(self.encoded_batches).cpu().numpy().tobytes().splitlines():
            indexed_hypotheses += json.loads(line)
        indexed_hypotheses.sort()
        if self.requires_all:
            self._check_indices([index for index, _ in indexed_hypotheses])

        hypotheses_by_index = dict(indexed_hypotheses)
        hypotheses = list(hypotheses_by_index.values())
        references = []
        for reference_set in self.references:
            references.append([reference_set[index] for index in hypotheses_by_index])
        results = {name: scorer.score_corpus(hypotheses, references) for name, scorer in self.scorers.items()}
        return {"results": results, "hypotheses": hypotheses, "references": references}

    def _check_indices(self, sorted_indices: list[int]) -> None:
        """sacreBLEU checks no lengths, and would silently score a mismatch."""
        for reference_set in self.references:
            if sorted_indices != list(range(len(reference_set))):
                raise ValueError(
                    f"Each of {len(reference_set):,} references needs exactly one hypothesis, but there are "
                    f"{len(sorted_indices):,} hypotheses for {len(set(sorted_indices)):,} distinct indices."
                )
