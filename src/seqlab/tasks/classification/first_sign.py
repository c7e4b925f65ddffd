"""A synthetic test of long memory: the class is the sign of the first of many random numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqlab.bounds import Count, Whole
from seqlab.data.base import SPLITS
from seqlab.errors import SeqlabError
from seqlab.tasks.classification.data import FixedLengthData, Items

_MAX_VALUE_COUNT = 500_000_000


@dataclass(kw_only=True, eq=False)
class FirstSign(FixedLengthData):
    length: Count
    train_examples: Count
    scored_examples: Count
    seed: Whole

    kind = "numbers"
    synthetic = True
    training_settings = ("train_examples", "batch_examples", "default_steps")

    def checksums(self) -> dict[str, str]:
        return {}

    def read(self, split: str) -> Items:
        example_count = self.train_examples if split == "train" else self.scored_examples
        if example_count * self.length > _MAX_VALUE_COUNT:
            raise SeqlabError(
                f"{example_count:,} examples of data.length={self.length} exceed the limit of {_MAX_VALUE_COUNT:,} "
                "numbers. Lower data.length or the number of examples."
            )
        rng = np.random.default_rng([self.seed, SPLITS.index(split)])
        inputs = rng.standard_normal((example_count, self.length), np.float32)
        labels = np.where(inputs[:, 0] > 0, "positive", "negative")
        return Items.of(inputs, labels.tolist())

    def fit(self, inputs: NDArray[Any]) -> dict[str, Any]:
        return {"features": 1}

    def vectors(self, inputs: NDArray[Any]) -> Tensor:
        return torch.from_numpy(inputs)[:, :, None]
