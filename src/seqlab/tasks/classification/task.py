"""Classification: any encoder between an embedding of tokens or vectors and a softmax over classes."""

__lazy_modules__ = ["seqlab.tasks.classification.visualization"]

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_accuracy, multiclass_confusion_matrix, multiclass_f1_score

from seqlab.bounds import Rate
from seqlab.data.base import EVAL_BATCH_TOKENS, Data, Split
from seqlab.data.batching import make_sorted_batches
from seqlab.data.tokenizer import StoredTokenizer, Tokenizer
from seqlab.errors import SeqlabError
from seqlab.fast.batches import pad_layouts_to_bucket, pad_rows
from seqlab.layers.embedding import TokenEmbedding
from seqlab.layout import Layout
from seqlab.models.base import Encoding, Model, Standalone
from seqlab.tasks.base import Loss, Metrics, Scores, Task
from seqlab.tasks.classification.data import ClassBatch, ClassificationData, Predictions
from seqlab.tasks.classification.visualization import create_inspection_example
from seqlab.tasks.metrics import Rows

UserInput = str | Path | Sequence[str]  # A text, an image's path, or a pair of texts.
_INPUTS_PER_CHUNK = 2_000  # `classify_stream` sorts this many inputs by length at a time.
_IGNORE_INDEX = -100  # The label of a padding sequence, which `cross_entropy` ignores.


class Classification(Task):
    metrics: ClassVar[Metrics] = {"accuracy": "higher", "f1": "higher", "loss": "lower"}
    metric_ranges: ClassVar[Mapping[str, tuple[float, float]]] = {
        "accuracy": (0, 1),
        "f1": (0, 1),
        "loss": (0, math.inf),
    }
    models = (Encoding, Standalone)
    run_methods = ("classify", "classify_stream")
    data: ClassificationData

    def __init__(
        self,
        model: Encoding | Standalone,
        classes: list[str],
        tokenizer: StoredTokenizer | None,
        features: int | None,
        pooling: Literal["mean", "last"],
        label_smoothing: Rate,
    ) -> None:
        super().__init__()
        self.classes = classes
        self.pooling = pooling
        self.label_smoothing = label_smoothing
        self.is_standalone = isinstance(model, Standalone)
        if isinstance(model, Standalone):  # Its network includes the embedding and the pooling.
            if not features:
                raise SeqlabError(f"{type(model).__name__} takes whole inputs of one shape, such as images, not text.")
            self.encoder = model.network(features)
            self.classifier = nn.Linear(model.output_width, len(classes))
            return
        self.encoder = model.encoder()
        embedding: nn.Module
        if tokenizer:
            embedding = TokenEmbedding(len(Tokenizer.restore(tokenizer)), model.width)
        else:
            embedding = nn.Linear(features or 0, model.width)
        self.embeddings = nn.ModuleList([embedding])  # The other tasks use this name, so `init` can load their weights.
        self.classifier = nn.Linear(model.width, len(classes))

    @classmethod
    def unused_settings(cls, model: Model, settings: dict[str, Any]) -> list[str]:
        return ["task.pooling"] if isinstance(model, Standalone) else []

    def hidden_modules(self) -> list[nn.Module]:
        if self.is_standalone:
            return super().hidden_modules()
        return [self.encoder]

    def forward(self, inputs: Tensor, layout: Layout) -> Tensor:
        """Return the logits (B, classes) of the packed `inputs`."""
        self.check_sequence_length(layout)
        if self.is_standalone:
            grid = layout.grid or (-1,)
            return self.classifier(self.encoder(inputs.unflatten(0, (layout.count, *grid))))
        states = self.encoder(self.embeddings[0](inputs), layout).states
        pooled = layout.mean(states) if self.pooling == "mean" else layout.last(states)
        return self.classifier(pooled)

    # Training

    def loss(self, batch: ClassBatch) -> Loss:
        logits = self(batch.inputs, batch.layout).to(self.classifier.weight.dtype)
        smoothed_loss = F.cross_entropy(logits, batch.labels, reduction="sum", label_smoothing=self.label_smoothing)
        nll_loss = F.cross_entropy(logits.detach(), batch.labels, reduction="sum")
        return Loss(smoothed_loss, nll_loss, loss_mask=batch.labels != _IGNORE_INDEX)

    def with_fillers(self, batch: ClassBatch) -> ClassBatch:
        if self.data.has_fixed_length:
            return batch
        (layout,) = pad_layouts_to_bucket([batch.layout], self.max_sequence_length)
        return replace(
            batch,
            inputs=pad_rows(batch.inputs, len(layout.positions)),
            layout=layout,
            labels=pad_rows(batch.labels, layout.count, _IGNORE_INDEX),
            indices=pad_rows(batch.indices, layout.count, _IGNORE_INDEX),
        )

    # Validation and testing

    def start_scoring(self, data: Data, split: Split) -> None:
        self.example_results = Rows(4, self.device)

    def score(self, batch: ClassBatch) -> None:
        logits = self(batch.inputs, batch.layout)
        confidences, predicted = logits.softmax(dim=1).max(dim=1)
        losses = F.cross_entropy(logits, batch.labels, reduction="none")
        self.example_results.update(batch.indices, torch.stack([batch.labels, predicted, confidences, losses], dim=1))

    def finish_scoring(self) -> Scores:
        labels, predicted, confidences, losses = self.example_results.compute()["rows"].unbind(dim=1)
        labels, predicted = labels.long(), predicted.long()
        class_count = len(self.classes)
        metrics = {
            "accuracy": float(multiclass_accuracy(predicted, labels, class_count, average="micro")),
            "f1": float(multiclass_f1_score(predicted, labels, class_count, average="macro")),
            "loss": float(losses.mean()),
        }
        confusion = multiclass_confusion_matrix(predicted, labels, class_count).tolist()
        predictions = Predictions(predicted.tolist(), confidences.tolist(), confusion)
        scores = Scores(metrics, len(labels), predictions, references=labels.tolist())

        absent_classes = [name for name, row in zip(self.classes, confusion, strict=True) if not any(row)]
        if absent_classes:
            names = ", ".join(absent_classes[:10])
            scores.notes.append(f"It has no example of {len(absent_classes):,} class(es): {names}.")
        for name, values in [("accuracy", (predicted == labels).double()), ("loss", losses)]:
            scores.item_statistics[name] = torch.stack([values, torch.ones_like(values)], dim=1).numpy()
        return scores

    # Prediction

    def predict_step(self, batch: ClassBatch | None) -> list[str]:
        if batch is None:
            return []
        return self._predict_classes(batch.inputs, batch.layout)

    def _predict_classes(self, inputs: Tensor, layout: Layout) -> list[str]:
        return [self.classes[index] for index in self(inputs, layout).argmax(dim=1).tolist()]

    def classify(self, inputs: Iterable[UserInput]) -> list[str]:
        """Return the class of each of `inputs`, which are texts, pairs of texts or paths of images."""
        if isinstance(inputs, str):
            raise SeqlabError("inputs is a string, but a list was expected, as in classify(['A fine film.']).")
        return list(self.classify_stream(inputs))

    def classify_stream(self, inputs: Iterable[UserInput], one_by_one: bool = False) -> Iterator[str]:
        """Yield the class of each of `inputs` in bounded memory, or "" for a blank one, so that the lines align.

        With `one_by_one`, each class is yielded before the next input is read.
        """
        self.data.apply_metadata(self.metadata)
        chunk_size = 1 if one_by_one else _INPUTS_PER_CHUNK
        for lines in batched(map(_format_line, inputs), chunk_size):
            yield from self._classify_lines(lines)

    def _classify_lines(self, lines: Sequence[str]) -> list[str]:
        classes = [""] * len(lines)
        nonblank_indices = [index for index, line in enumerate(lines) if line.strip()]
        if not nonblank_indices:
            return classes
        inputs = self.data.parse_inputs([lines[index] for index in nonblank_indices])
        for batch_indices in make_sorted_batches(self.data.get_input_lengths(inputs), EVAL_BATCH_TOKENS):
            sequences, layout = self.data.encode_inputs(inputs[batch_indices])
            with self.evaluating():
                batch_classes = self._predict_classes(sequences.to(self.device), layout.to(self.device))
            for index, name in zip(batch_indices, batch_classes, strict=True):
                classes[nonblank_indices[index]] = name
        return classes

    def inspection_subject(self, data: Any, user_input: str | Path | None, index: int) -> Any:
        if self.is_standalone:
            raise SeqlabError("`inspect` draws sequences, and this network takes its inputs whole.")
        return create_inspection_example(self, data, user_input, index)


def _format_line(user_input: UserInput) -> str:
    """Return `user_input` as a line for `parse_inputs`. A TAB joins the texts of a pair."""
    if isinstance(user_input, str | Path):
        return str(user_input)
    return "\t".join(text.replace("\t", " ") for text in user_input)
