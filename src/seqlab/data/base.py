"""The LightningDataModule that every data set extends."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
from lightning import LightningDataModule
from numpy.typing import NDArray

from seqlab.bounds import Count
from seqlab.data.batching import make_sorted_batches
from seqlab.data.record import RecordedData
from seqlab.data.stream import (
    Batch,
    BatchLoader,
    EvalBatches,
    Indices,
    TrainingBatches,
    TrainingSampler,
    UnpaddedSampler,
    build_batch_loader,
)

Split = Literal["val", "test"]  # The splits that are scored.
SPLITS = ("train", "val", "test")
EVAL_BATCH_TOKENS = 4_000  # An evaluation batch pads to at most twice this many tokens.

# num_workers=0 is intended: slicing in-memory arrays is faster than receiving a batch from a worker.
warnings.filterwarnings("ignore", r"The '\w+_dataloader' does not have many workers")


@dataclass(kw_only=True, eq=False)
class Data(LightningDataModule, RecordedData):
    """The base DataModule. Its fields are the `data` settings, and its constructor reads no file.

    A subclass loads the splits and builds batches from example indices. `RecordedData` has the hooks for provenance,
    export and display. For tensors that fit in memory, subclass `TensorData`, which needs only one method.
    """

    default_steps: Count

    unit: ClassVar[str] = "examples"  # The items that training counts, and averages the loss over.
    batch_size_field: ClassVar[str] = "batch_examples"  # The name of the field that has the batch size.
    metadata_keys: ClassVar[tuple[str, ...]] = ()  # The keys of `metadata` that the task's constructor takes.

    def __post_init__(self) -> None:
        super().__init__()
        self.is_loaded = False
        self.has_fitted_metadata = False  # Stays false if `load_split` supplies the metadata of a trained task.
        self.training_seed = 0
        self.test_split: Split = "test"
        # Returns the metadata of the run that the setting `init` names, or {}.
        self.pretrained_metadata: Callable[[], dict[str, Any]] = dict

    def attach(
        self, *, training_seed: int, pretrained_metadata: Callable[[], dict[str, Any]], reader_settings: dict[str, Any]
    ) -> None:
        """Supply the values that come from the run instead of the `data` settings. Call it before `setup`.

        `reader_settings` are the attribute values that `convert_stored_run` returned, or empty for a new run.
        """
        self.training_seed = training_seed
        self.pretrained_metadata = pretrained_metadata
        vars(self).update(reader_settings)

    # Hooks that a subclass must write

    @abstractmethod
    def load(self) -> None:
        """Read and validate all splits, and fit any preprocessing on the training split."""

    @abstractmethod
    def load_split(self, split: Split, metadata: dict[str, Any], exported: Path | None) -> None:
        """Read only `split`, preprocessed according to a trained task's `metadata`.

        Read it from the directory `exported`, which `export` wrote, or from the settings' files if that is None.
        """

    @abstractmethod
    def lengths(self, split: str) -> NDArray[np.int32]:
        """Get the sequence length of each example of `split`."""

    @abstractmethod
    def gather(self, split: str, indices: Indices) -> Batch:
        """Collate the examples of `split` at `indices` into a batch. Evaluation calls this, and training calls
        `collate`.
        """

    # Hooks with a default

    def metadata(self) -> dict[str, Any]:
        """Get what the task needs to know about the data, such as its tokeniser, as plain values for a checkpoint."""
        return {}

    def collate(self, indices: Indices) -> Batch:
        """Build a training batch. Override it to augment the data: the global RNGs are seeded for each batch."""
        return self.gather("train", indices)

    def count(self, split: str) -> int:
        """Return the number of examples in `split`."""
        return len(self.lengths(split))

    def count_items(self, indices: Indices) -> int:
        """Count the items, in `unit`, of the training examples at `indices`."""
        return len(indices)

    def batches_per_epoch(self) -> int:
        return math.ceil(self.count("train") / getattr(self, self.batch_size_field))

    def sample_epoch_batches(self, rng: np.random.Generator) -> list[Indices]:
        """Return the example indices of each training batch of one epoch.

        The default does not group the examples by length, because length may correlate with the target.
        """
        return np.array_split(rng.permutation(self.count("train")), self.batches_per_epoch())

    def plan_scoring(self, split: str) -> Sequence[Indices]:
        """Return the example indices of each evaluation batch of `split`, as a batch sampler does.

        Each index must occur once, and the batches must not depend on the world size.
        """
        return make_sorted_batches(self.lengths(split), EVAL_BATCH_TOKENS)

    # Lightning's hooks

    def prepare_data(self) -> None:
        """Download, tokenise and cache. The ranks share the caches, so `setup` is then fast on the other ranks."""
        self.setup()

    def setup(self, stage: str | None = None) -> None:
        if not self.is_loaded:
            self.load()
            self.is_loaded = True
            self.has_fitted_metadata = True

    def train_dataloader(self) -> BatchLoader:
        trainer: Any = self.trainer
        stream = TrainingBatches(self, self.training_seed, trainer.accumulate_grad_batches if trainer else 1)
        if trainer and stream.batches_per_epoch % stream.batches_per_update:
            # Epoch lengths then differ by one update, and Lightning would reuse the length of the first epoch.
            trainer.reload_dataloaders_every_n_epochs = 1
        return build_batch_loader(stream, TrainingSampler(stream, trainer))

    def val_dataloader(self) -> BatchLoader:
        batches = self.plan_scoring("val")
        # `repr` distinguishes the fraction 1.0 from the count 1.
        if self.trainer and repr(self.trainer.limit_val_batches) != "1.0":
            # The batches are sorted by length, so an unshuffled prefix would have only the shortest examples.
            order = np.random.default_rng(0).permutation(len(batches))
            batches = [batches[index] for index in order.tolist()]
        return self._build_eval_loader("val", batches)

    def test_dataloader(self) -> BatchLoader:
        return self._build_eval_loader(self.test_split, self.plan_scoring(self.test_split))

    def predict_dataloader(self) -> BatchLoader:
        """Return a loader of the test split in its original order."""
        batch_count = len(self.plan_scoring("test"))
        return self._build_eval_loader("test", np.array_split(np.arange(self.count("test")), batch_count))

    def _build_eval_loader(self, split: Split, batches: Sequence[Indices]) -> BatchLoader:
        return build_batch_loader(EvalBatches(self, split, batches), UnpaddedSampler(len(batches)))
