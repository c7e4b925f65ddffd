"""Classification of texts, images and sequences of numbers."""

from seqlab.tasks.classification.task import Classification

__all__ = ["Classification"]
