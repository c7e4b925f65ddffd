"""Language modelling: predicting the next token, or filling masks."""

from seqlab.tasks.language.task import LanguageModelling

__all__ = ["LanguageModelling"]
