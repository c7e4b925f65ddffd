"""The metrics that a study computes from stored translations, or from another system's."""

import math
from pathlib import Path
from typing import ClassVar

from seqlab.data.text import read_lines
from seqlab.tasks.metrics import MetricResult, OutputMetric, References
from seqlab.tasks.translation.bleu_tokenizer import select_bleu_tokenizer
from seqlab.tasks.translation.data import Parallel
from seqlab.tasks.translation.metrics import SacreBleuScorer, mark_missing_references

_MAX_OUTPUT_LINE_BYTES = 2**20


class _SacreBleuMetric(OutputMetric):
    name: ClassVar[str]
    value_range = (0.0, 100.0)

    def __call__(self, outputs: list[str], references: list[list[str]]) -> float:
        first_references = [sentence_references[0] for sentence_references in references]
        tokenize = select_bleu_tokenizer(None, None, first_references)
        return self.compute_result(outputs, References(references, "", {"tokenize": tokenize})).value

    def compute_result(self, outputs: list[str], expected: References) -> MetricResult:
        reference_sets = list(zip(*expected.references, strict=True))
        return SacreBleuScorer(self.name, expected.options["tokenize"]).score_corpus(outputs, reference_sets)


class Bleu(_SacreBleuMetric):
    name = "bleu"


class Chrf(_SacreBleuMetric):
    name = "chrf"


class ChrfPlusPlus(_SacreBleuMetric):
    name = "chrf++"


class Ter(_SacreBleuMetric):
    name = "ter"
    better = "lower"
    value_range = (0.0, math.inf)


METRICS = {"bleu": Bleu, "chrf": Chrf, "chrf++": ChrfPlusPlus, "ter": Ter}
OUTPUT_FILE_NAME = "test.txt"  # The file under RUN/predictions that has the test outputs.


def load_test_references(data: Parallel) -> References:
    """Return the references of the test split of `data`."""
    references = [mark_missing_references(targets) for _, *targets in data.examples["test"]]
    return References(references, data.scored_digest("test"), {"tokenize": data.bleu_tokenizers["test"]})


def read_outputs(path: Path) -> list[str]:
    return [line.strip() for line in read_lines(path, None, _MAX_OUTPUT_LINE_BYTES)]
