"""The base class of batches, and the datasets and samplers of the DataLoaders.

Training reads one endless, indexed stream of micro-batches: one shuffled epoch after another. With G micro-batches in
an update, update u takes the indices in [u * G, (u + 1) * G), however they are divided among ranks and accumulation
steps. The examples and the random seed of a micro-batch depend only on its index, so a run resumes exactly from its
update count.
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.distributed as dist
from lightning import Trainer
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from seqlab.fast.batches import copy_batch_to_device

if TYPE_CHECKING:
    from seqlab.data.base import Data, Split

Indices = NDArray[np.int64]

# The second entry of a SeedSequence, after the run's seed. They make shuffling and batch seeds independent.
_EPOCH_SEED_KEY = 1
_BATCH_SEED_KEY = 2


@dataclass
class Batch:
    """The base class of batches. A subclass adds the tensors, and the DataLoaders set these fields."""

    examples: int = field(default=1, kw_only=True)  # The number of examples.
    seed: int = field(default=0, kw_only=True)  # For dropout.
    update_item_count: int = field(default=1, kw_only=True)  # Non-padding tokens, or other items, in the whole update.
    batches_per_update: int = field(default=1, kw_only=True)  # Micro-batches in the whole update, over all ranks.
    item_count: int | None = field(default=None, kw_only=True)  # The items in this batch, if it is for training.

    def to(self, device: torch.device) -> Self:
        batch = copy_batch_to_device(self, device) if device.type == "cuda" else self
        moved = {name: value.to(device) for name, value in vars(batch).items() if hasattr(value, "to")}
        return replace(self, **moved)


def get_rank_and_world_size() -> tuple[int, int]:
    if not dist.is_initialized():
        return 0, 1
    return dist.get_rank(), dist.get_world_size()


def _seed_global_rngs(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class TrainingBatches(Dataset[Batch]):
    """The dataset of training micro-batches. Its length is one epoch, but larger indices continue into later epochs."""

    def __init__(self, data: "Data", seed: int, accumulation: int = 1) -> None:
        self.data = data
        self.seed = seed
        self.accumulate_grad_batches = accumulation
        self.batches_per_epoch = data.batches_per_epoch()
        self._get_epoch_batches = lru_cache(maxsize=2)(self._sample_epoch_batches)  # An update may span two epochs.
        self._get_update_item_count = lru_cache(maxsize=1)(self._count_items)

    def __len__(self) -> int:
        return self.batches_per_epoch

    def __getitem__(self, batch_index: int) -> Batch:
        seed_sequence = np.random.SeedSequence([self.seed, _BATCH_SEED_KEY, batch_index])
        dropout_seed, collate_seed = seed_sequence.generate_state(2, np.uint64).tolist()
        _seed_global_rngs(collate_seed)  # `collate` and hooks then draw the same random numbers after a restart.
        indices = self.get_example_indices(batch_index)
        update_start = batch_index - batch_index % self.batches_per_update
        batch = self.data.collate(indices)
        batch.examples = len(indices)
        batch.seed = dropout_seed
        batch.item_count = self.data.count_items(indices)
        batch.batches_per_update = self.batches_per_update
        batch.update_item_count = self._get_update_item_count(
            range(update_start, update_start + self.batches_per_update)
        )
        return batch

    @property
    def batches_per_update(self) -> int:
        _, world_size = get_rank_and_world_size()
        return self.accumulate_grad_batches * world_size

    def get_example_indices(self, batch_index: int) -> Indices:
        """Return the indices of the training examples in micro-batch `batch_index`."""
        epoch, index_in_epoch = divmod(batch_index, self.batches_per_epoch)
        return self._get_epoch_batches(epoch)[index_in_epoch]

    def get_first_update(self, epoch: int) -> int:
        """Return the first update of `epoch`. An update belongs to the epoch in which it begins, and no epoch is empty."""
        return math.ceil(epoch * max(self.batches_per_epoch, self.batches_per_update) / self.batches_per_update)

    def get_epoch(self, update: int) -> int:
        return update * self.batches_per_update // max(self.batches_per_epoch, self.batches_per_update)

    def _sample_epoch_batches(self, epoch: int) -> list[Indices]:
        return self.data.sample_epoch_batches(np.random.default_rng([self.seed, _EPOCH_SEED_KEY, epoch]))

    def _count_items(self, batch_indices: range) -> int:
        return sum(self.data.count_items(self.get_example_indices(index)) for index in batch_indices)


class TrainingSampler(DistributedSampler[int]):
    """This rank's micro-batch indices in one epoch. It subclasses DistributedSampler so that Lightning keeps it."""

    def __init__(self, stream: TrainingBatches, trainer: Trainer | None) -> None:
        self.stream = stream
        self.trainer = trainer
        self.epoch = 0  # Used only without a Trainer.

    def __len__(self) -> int:
        epoch = self.trainer.current_epoch if self.trainer else self.epoch
        update_count = self.stream.get_first_update(epoch + 1) - self.stream.get_first_update(epoch)
        return update_count * self.stream.accumulate_grad_batches

    def __iter__(self) -> Iterator[int]:
        rank, world_size = get_rank_and_world_size()
        # After a restart in the middle of an epoch, Lightning takes only as many indices as that epoch has left.
        start = self._get_next_update() * self.stream.batches_per_update
        yield from range(start + rank, start + len(self) * world_size, world_size)
        self.epoch += 1

    def _get_next_update(self) -> int:
        if not self.trainer:
            return self.stream.get_first_update(self.epoch)
        if self.trainer.lightning_module.automatic_optimization:
            return self.trainer.global_step
        # With manual optimisation, `global_step` counts the steps of every optimiser.
        progress: Any = self.trainer.fit_loop.epoch_loop.batch_progress
        return int(progress.total.processed)


@dataclass
class EvalBatches(Dataset[Batch | None]):
    """The dataset of the evaluation batches of one split."""

    data: "Data"
    split: "Split"
    batch_indices: Sequence[Indices]  # The example indices of each batch.

    def __len__(self) -> int:
        return len(self.batch_indices)

    def __getitem__(self, index: int) -> Batch | None:
        if index >= len(self.batch_indices):
            return None  # For a rank without a batch, because Lightning raises an error for an empty DataLoader.
        batch = self.data.gather(self.split, self.batch_indices[index])
        batch.examples = len(self.batch_indices[index])
        return batch


class UnpaddedSampler(DistributedSampler[int]):
    """This rank's evaluation batch indices. Lightning's sampler would repeat batches to give all ranks equally many."""

    def __init__(self, batch_count: int) -> None:
        self.batch_count = batch_count

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __iter__(self) -> Iterator[int]:
        rank, world_size = get_rank_and_world_size()
        return iter(range(rank, max(self.batch_count, world_size), world_size))


class BatchLoader(DataLoader[Any]):
    """A DataLoader with an empty state. Without these methods, Lightning warns that it cannot resume in mid-epoch."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def build_batch_loader(batches: Dataset[Any], sampler: DistributedSampler[int]) -> BatchLoader:
    # Without its own generator, a DataLoader would draw from torch's global one in each epoch.
    return BatchLoader(batches, batch_size=None, sampler=sampler, generator=torch.Generator())
