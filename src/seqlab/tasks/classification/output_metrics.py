"""Accuracy and F1, for classes that are stored or that come from another system."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

from seqlab.data.text import read_lines
from seqlab.tasks.classification.data import ClassificationData
from seqlab.tasks.metrics import MetricResult, OutputMetric, References


class Accuracy(OutputMetric):
    def __call__(self, outputs: list[str], references: list[list[str]]) -> float:
        return self.compute_result(outputs, References(references, "")).value

    def compute_result(self, outputs: list[str], truth: References) -> MetricResult:
        is_correct = [output in labels for output, labels in zip(outputs, truth.references, strict=True)]
        item_statistics = np.column_stack([is_correct, np.ones(len(outputs))])  # A sum and a count.
        return MetricResult(float(np.mean(is_correct)), "", item_statistics)


class F1(OutputMetric):
    """The macro average over the classes that occur in the references or in the outputs."""

    def __call__(self, outputs: list[str], references: list[list[str]]) -> float:
        true_positives: Counter[str] = Counter()
        labels = [label for label, *_ in references]
        occurrences = Counter([*labels, *outputs])  # For each class, 2 TP + FP + FN.
        for label, output in zip(labels, outputs, strict=True):
            true_positives[label] += label == output
        return float(np.mean([2 * true_positives[name] / count for name, count in occurrences.items()]))


METRICS = {"accuracy": Accuracy, "f1": F1}
OUTPUT_FILE_NAME = "test.labels.csv"


def load_test_references(data: ClassificationData) -> References:
    references = [[data.classes[index]] for index in data.labels["test"].tolist()]
    return References(references, data.scored_digest("test"), {"closed": data.classes})


def read_outputs(path: Path) -> list[str]:
    """Read the predicted classes from a run's predictions, or from a text file with one class on each line."""
    if path.name != OUTPUT_FILE_NAME:
        return list(map(str.strip, read_lines(path)))
    predicted = pd.read_csv(path, dtype=str, keep_default_na=False)["predicted"]
    return list(predicted.str.replace(r"^'(?=\s*[=+@-])", "", regex=True))  # Undo the escaping of formulas.
