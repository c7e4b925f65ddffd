"""Annotated types for settings. utils/schema.py checks their bounds before any object is constructed."""

from typing import Annotated

from annotated_types import Ge, Gt, Lt

Count = Annotated[int, Gt(0)]  # A positive integer.
Whole = Annotated[int, Ge(0)]  # A non-negative integer.
Rate = Annotated[float, Ge(0), Lt(1)]  # A probability below 1.
Positive = Annotated[float, Gt(0)]
NonNegative = Annotated[float, Ge(0)]

# A path whose content is not an input of the run, and so gets no checksum. An output directory is an example.
NotInput = Annotated[str, "not an input"]
