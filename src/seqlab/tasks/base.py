"""The LightningModule that every task extends, and the values that its hooks return."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn, Self

import torch
from lightning import Callback, LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from numpy.typing import NDArray
from torch import Tensor, nn

from seqlab.data.base import Data, Split
from seqlab.errors import SeqlabError
from seqlab.fast import checks
from seqlab.layers.stack import Block
from seqlab.layout import Layout
from seqlab.models.base import Architecture, Model
from seqlab.search import BeamSearch
from seqlab.training import lightning_internals
from seqlab.training.compatibility import check_checkpoint_settings, check_metadata_matches, get_checkpoint_settings
from seqlab.training.cuda_graphs import CudaGraphs
from seqlab.training.hooks import TaskHooks
from seqlab.training.metrics import TrainingMetrics
from seqlab.training.optimization import Optimization
from seqlab.training.optimizer import MuonAdamW
from seqlab.training.schedule import Schedule, count_total_updates
from seqlab.utils import hardware

Metrics = Mapping[str, Literal["higher", "lower"]]  # Maps each metric's name to the direction that is better.

_RESERVED_TERM_NAMES = ("loss", "lr", "grad_norm", "items", "seconds")  # Training logs these as train/NAME.


@dataclass
class Loss:
    """The loss of a batch. Each value is a sum over the batch's items, such as its target tokens, and never a mean."""

    objective: Tensor  # The value that training minimises.
    reported: Tensor  # The loss without label smoothing or auxiliary terms, logged as train/loss. For tokens, the NLL.
    terms: dict[str, Tensor] = field(default_factory=dict)  # Each is logged as train/NAME.
    loss_mask: Tensor | None = None  # (N,) False for the padding items that a batch for CUDA graphs has.
    # The length of each term that `plus` added without a `loss_mask`, for `check_term_lengths`.
    term_lengths: dict[str, int] = field(default_factory=dict)

    def plus(self, name: str, values: Tensor, weight: float = 1.0) -> Self:
        """Add an auxiliary loss in place, `weight * values.sum()`, and return self. Its mean is logged as train/`name`.

        `values` must have one element for each item of the batch, because the training step divides the sum by the item
        count. Any other length would scale the term silently.
        """
        if values.ndim != 1:
            raise SeqlabError(
                f"The loss term {name!r} has the shape {tuple(values.shape)}. Give one value for each token or "
                "other item, and no sum or mean. To add one number, give `number.expand(item_count)`."
            )
        if name in _RESERVED_TERM_NAMES or name in self.terms:
            raise SeqlabError(f"The loss term {name!r} needs another name, because train/{name} is already logged.")
        if self.loss_mask is None:
            self.term_lengths[name] = len(values)
        else:
            _check_term_length(name, len(values), len(self.loss_mask))
            values = values.where(self.loss_mask, 0)
        self.terms[name] = values.float().sum()
        self.objective = self.objective + weight * self.terms[name]
        return self

    def check_term_lengths(self, item_count: int | None) -> None:
        """Raise if a term has other than `item_count` values. It is None for a batch that no training loader made."""
        if item_count is None:
            return
        for name, length in self.term_lengths.items():
            _check_term_length(name, length, item_count)

    def __add__(self, other: object) -> NoReturn:
        raise SeqlabError("A Loss does not support `+`. To add a term, write `loss.plus(NAME, VALUES, weight=WEIGHT)`.")


def _check_term_length(name: str, actual_length: int, expected_length: int) -> None:
    if actual_length != expected_length:
        raise SeqlabError(
            f"The loss term {name!r} has {actual_length:,} values, but {expected_length:,} were expected: one for each "
            "target token or other item of this batch, since the sum is divided by the item count. "
            "To add the mean of other values, such as one for each layer, give `values.mean().expand(item_count)`."
        )


@dataclass
class Scores:
    """The result of evaluating a task on one split."""

    metrics: dict[str, float]  # The names have no "val/" or "test/" prefix. "loss" is required.
    count: int  # The number of evaluated items.
    predictions: Any
    # By metric, a string that identifies how it was computed, like sacreBLEU's signature. Scores are comparable only if
    # these are equal.
    signatures: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # Caveats, which are shown wherever the scores are.
    references: Any = None  # The expected predictions, for a user-defined metric.
    # Further entries of result.json: by key, and then by metric, as in {"by_class": {"accuracy": [0.9, 0.7]}}.
    breakdowns: dict[str, dict[str, Any]] = field(default_factory=dict)
    # For the bootstrap in reports: by metric, a row for each test item. For a mean, the row is a sum and a count.
    item_statistics: dict[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def of_means(cls, values: dict[str, Tensor], predictions: Any, weights: Tensor | None = None) -> Self:
        """Build scores from item values: each metric is the mean of its (N,) `values`.

        With (N,) `weights`, it is the sum of the values divided by the sum of the weights.
        """
        if weights is None:
            weights = torch.ones_like(next(iter(values.values())))
        scores = cls({}, len(weights), predictions)
        for name, item_values in values.items():
            scores.metrics[name] = float(item_values.sum() / weights.sum())
            scores.item_statistics[name] = torch.stack([item_values, weights], dim=1).numpy()
        return scores


class Task(LightningModule, ABC):
    """The base LightningModule: it wraps a model with embeddings, a head, a loss and metrics.

    The constructor's parameters are its settings. A subclass sets `metrics`, and implements the four required hooks.
    """

    metrics: ClassVar[Metrics]  # By default, the first one selects the checkpoint.
    metric_ranges: ClassVar[Mapping[str, tuple[float, float]]] = {}  # (minimum, maximum). Reports clip intervals to it.
    models: ClassVar[tuple[type[Model], ...]] = (Architecture,)  # The model classes that it can wrap.
    baselines: ClassVar[tuple[str, ...]] = ()  # The models that every study of this task also evaluates.
    run_methods: ClassVar[tuple[str, ...]] = ()  # The inference methods, which a trained `Run` forwards to the task.
    benefits_from_cpu_bf16: ClassVar[bool] = True

    # `attach` sets these.
    optimization: Optimization
    data: Data  # The DataModule, possibly before `setup`. Its settings determine how inference input is parsed.
    metadata: dict[str, Any]  # What was derived from the training data, such as the tokeniser.
    max_sequence_length: int | None = None  # The model's limit.
    migrate_config: Callable[[Mapping[str, Any]], dict[str, Any]] = dict  # Applies configs/migrations.yaml.
    is_trainable = True

    # These are set before training.
    cuda_graphs: CudaGraphs | None = None
    # False on resuming a checkpoint of format 1 or 2, in which AdamW trained the 3-D weights.
    muon_trains_3d_weights = True

    # These are updated during training and evaluation.
    scores: Scores  # Of the latest validation or test.
    eval_batch_count: int | None = None  # Of the current validation or test.
    loss_sums: Mapping[str, Tensor] = {}  # Of the latest micro-batch.
    gradient_norm: Tensor | None = None  # Of the latest update, before clipping.
    _training_module_names: tuple[str, ...] = ()  # The modules that were in training mode before the latest `eval`.

    # Required hooks

    @abstractmethod
    def loss(self, batch: Any) -> Loss:
        """Compute the loss of `batch`, summed over its items."""

    @abstractmethod
    def start_scoring(self, data: Data, split: Split) -> None:
        """Reset the metrics, before `split` of `data` is evaluated."""

    @abstractmethod
    def score(self, batch: Any) -> None:
        """Update the metrics with `batch`. Ranks get unequal numbers of batches, so this must not communicate."""

    @abstractmethod
    def finish_scoring(self) -> Scores:
        """Compute the metrics over the batches of all ranks."""

    # Optional hooks

    def start_from_data(self, data: Data) -> None:
        """Initialise the weights that depend on the training split of `data`."""

    def fit_closed_form(self, data: Data) -> None:
        """Fit a model that takes no gradient updates, such as a least-squares baseline."""

    def hidden_modules(self) -> list[nn.Module]:
        """Return the hidden modules, those between the embeddings and the head. Muon trains their matrices."""
        return [module for module in self.modules() if isinstance(module, Block)]

    def with_fillers(self, batch: Any) -> Any:
        """Pad `batch` to a bucket shape, for CUDA graphs. The padding must change neither loss nor gradients."""
        return batch

    @classmethod
    def select_class_for_model(cls, model: Model) -> type["Task"]:
        """Return the class that implements this task for `model`."""
        return cls

    @classmethod
    def get_resolved_settings(cls, model: Model, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the values that replace nulls in the task's `settings`, given `model`."""
        return {}

    @classmethod
    def unused_settings(cls, model: Model, settings: dict[str, Any]) -> list[str]:
        """Return the keys under `data` and `task` that have no effect with `model`. Overriding one is an error."""
        return []

    @classmethod
    def check_search(cls, search: BeamSearch, data: Data) -> None:
        """Before a new run, raise if `search` could not generate the references of the loaded `data`."""

    # Methods for subclasses and callers

    def attach(
        self,
        *,
        optimization: Optimization,
        data: Data,
        metadata: dict[str, Any],
        model: Model,
        migrate_config: Callable[[Mapping[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        """Set the attributes that come from the run's config, and are not parameters of the constructor."""
        self.optimization = optimization
        self.data = data
        self.metadata = metadata
        self.max_sequence_length = model.max_sequence_length
        self.is_trainable = model.is_trainable
        self.migrate_config = migrate_config

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """An inference context: eval mode, no gradients and float32. A new or loaded task is in training mode."""
        training_modules = [module for module in self.modules() if module.training]
        try:
            self.eval()
            with torch.no_grad(), hardware.force_float32(self.device):
                yield
        finally:
            for module in training_modules:
                module.training = True

    def check_fast_paths(self) -> None:
        """Raise if a fast path differs from the reference code that it replaces. The task must be on the CPU."""
        checks.check_modules(self)

    def check_sequence_length(self, layout: Layout) -> None:
        """Raise if a sequence of `layout` exceeds `max_sequence_length`."""
        if self.max_sequence_length and layout.padded_length > self.max_sequence_length:
            raise SeqlabError(
                f"An input has {layout.padded_length:,} tokens or steps, but this model has learned positions for "
                f"{self.max_sequence_length:,}. Split it, or train with a larger model.max_positions."
            )

    @property
    def evaluates_all_batches(self) -> bool:
        """False in a sanity check, and under `limit_val_batches` or `limit_test_batches`."""
        limit = self.trainer.limit_test_batches if self.trainer.testing else self.trainer.limit_val_batches
        is_unlimited = isinstance(limit, float) and limit == 1.0  # The integer 1 means one batch.
        return is_unlimited and not self.trainer.sanity_checking

    @classmethod
    def lower_is_better(cls, metric: str) -> bool:
        """Return whether `metric`, a name with its split such as val/loss, is minimised."""
        _, _, name = metric.partition("/")
        return cls.metrics[name] == "lower"

    # Lightning's hooks

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor:
        # Seeding each micro-batch makes dropout differ between ranks, and repeat after a restart.
        torch.default_generator.manual_seed(batch.seed)
        if self.on_gpu:
            torch.cuda.manual_seed(batch.seed)
        # Lightning and DDP divide by `batches_per_update`. Cancel that, and divide by the update's item count.
        loss_scale = batch.batches_per_update / batch.update_item_count
        loss = self._compute_training_loss(batch, loss_scale)
        loss_sums = {"loss": loss.reported, **loss.terms}
        self.loss_sums = {name: total.detach() for name, total in loss_sums.items()}
        return loss.objective * loss_scale

    def _compute_training_loss(self, batch: Any, loss_scale: float) -> Loss:
        """Replay a CUDA graph of `loss` if there is one for `batch`, and otherwise call `loss`."""
        is_padded = False
        if self.cuda_graphs is not None:
            loss_fields = self.cuda_graphs.loss(self, batch, loss_scale)
            if loss_fields is not None:
                return Loss(*loss_fields)
            is_padded = self.cuda_graphs.pads_batches
        loss = self.loss(batch)
        if not is_padded:  # `GraphedLoss` checks a batch before it is padded.
            loss.check_term_lengths(batch.item_count)
        return loss

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        if self.cuda_graphs is not None and self.trainer.training:
            return self.cuda_graphs.prepare(self, batch)
        return batch

    def validation_step(self, batch: Any, batch_idx: int = 0) -> None:
        """Call `score`. The callback `TaskHooks` calls `start_scoring` and `finish_scoring`, and logs the metrics."""
        if self.eval_batch_count is None:
            raise SeqlabError("Your `configure_callbacks` must also return `super().configure_callbacks()`.")
        self.eval_batch_count += 1
        if batch is not None:
            # Evaluation is always in float32, so that scores do not depend on the hardware's mixed precision.
            with hardware.force_float32(self.device):
                self.score(batch)

    test_step = validation_step

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if not self.is_trainable:
            raise SeqlabError("This baseline takes no updates, and is fitted already. Call `trainer.test` alone.")
        parameter_groups = self.optimization.build_scaled_groups(self, self._get_hidden_parameters())
        optimizer = self.optimization.build(parameter_groups)
        if isinstance(optimizer, MuonAdamW):
            has_fast_bf16 = hardware.select_precision(self.device.type) == "bf16-mixed"
            optimizer.orthogonalizes_in_bf16 = has_fast_bf16 and self.trainer.precision == "bf16-mixed"
        schedule = Schedule(optimizer, self.optimization, count_total_updates(self.trainer))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _get_hidden_parameters(self) -> list[nn.Parameter]:
        """Return the parameters of `hidden_modules`, without embedding tables."""
        parameters: list[nn.Parameter] = []
        for hidden_module in self.hidden_modules():
            for module in hidden_module.modules():
                if not isinstance(module, nn.Embedding):
                    parameters += module.parameters(recurse=False)
        if self.muon_trains_3d_weights:
            return parameters
        return [parameter for parameter in parameters if parameter.ndim != 3]

    def configure_gradient_clipping(
        self, optimizer: object, gradient_clip_val: float | None = None, gradient_clip_algorithm: object = None
    ) -> None:
        """Clip as Lightning does, and keep the norm in `gradient_norm` for logging."""
        parameters = []
        gradients = []
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameters.append(parameter)
                gradients.append(parameter.grad)
        self.gradient_norm = nn.utils.get_total_norm(gradients)
        if gradient_clip_val and gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        elif gradient_clip_val:
            nn.utils.clip_grads_with_norm_(parameters, gradient_clip_val, self.gradient_norm)

    def configure_callbacks(self) -> list[Callback]:
        existing_classes = set(map(type, self.trainer.callbacks))  # type: ignore[attr-defined]
        callbacks: list[Callback] = []
        for callback_class in (TaskHooks, TrainingMetrics):
            if callback_class not in existing_classes:
                callbacks.append(callback_class())
        return callbacks

    def train(self, mode: bool = True) -> Self:
        """Set the mode of every module, and record for `restore_training_mode` which of them leave training mode."""
        # `attach` sets `metadata`, so calls of `eval` in the constructor are not recorded or undone.
        is_built = "metadata" in vars(self)
        if is_built and self.training and not mode:
            self._training_module_names = tuple(name for name, module in self.named_modules() if module.training)
        return super().train(mode)

    def restore_training_mode(self) -> None:
        """Undo `eval` on the whole task. A module that was in eval mode before, such as a teacher, stays in it."""
        if self.training:
            return
        for name, module in self.named_modules():
            if name in self._training_module_names:
                module.training = True

    # Checkpoints and copies

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint |= get_checkpoint_settings(self)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_metadata_matches(self.metadata, checkpoint.get("metadata", {}), "checkpoint")
        # Without a Trainer, `load_from_checkpoint` has built the task from the checkpoint's settings.
        if lightning_internals.has_trainer(self):
            check_checkpoint_settings(self.hparams, self.migrate_config(checkpoint.get("hyper_parameters", {})))

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Path | str,
        map_location: Any = "cpu",
        *,
        strict: bool = True,
        code: Path | str | None = None,
        **settings: Any,
    ) -> Self:
        """Rebuild the task. `code` is the directory of the user's modules, and `settings` override the task's."""
        from seqlab.harness.config.components import load_task  # That module imports this one.

        task = load_task(cls, Path(checkpoint_path), strict, code, settings)
        return task.to("cpu" if map_location is None else map_location)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy, such as a weight average, shares the DataModule, and so does not copy the DataModule's Trainer."""
        clone = object.__new__(type(self))
        memo[id(self)] = clone
        for value in vars(self).values():
            if isinstance(value, Data):
                memo[id(value)] = value
        vars(clone).update(copy.deepcopy(self.__getstate__(), memo))
        return clone
