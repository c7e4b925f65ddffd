"""Translation from one text to another."""

from seqlab.tasks.translation.task import Translation

__all__ = ["Translation"]
