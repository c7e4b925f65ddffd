"""The callback that replays a task's training step as CUDA graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Callback, Trainer

from seqlab.errors import SeqlabError
from seqlab.fast import graphs
from seqlab.fast.graphs import NotCapturable
from seqlab.fast.training_step import MAX_SHAPES, GraphedLoss
from seqlab.training.lightning_internals import is_detecting_anomalies
from seqlab.utils.console import report_note
from seqlab.utils.hardware import is_out_of_gpu_memory


class CudaGraphs(Callback):
    """Replays the loss and its backward pass. A step that cannot be captured runs eagerly, with a note that says why."""

    graphed_loss: GraphedLoss | None = None
    has_tried_capture = False
    pads_batches = False
    has_warned = False

    def setup(self, trainer: Trainer, task: Any, stage: str) -> None:
        task.cuda_graphs = self

    def on_train_end(self, *_: Any) -> None:
        self.graphed_loss = None  # This frees the memory of the graphs.
        self.has_tried_capture = False
        self.pads_batches = False

    on_exception = on_train_end  # type: ignore[assignment]

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of the task has no graphs."""

    def prepare(self, task: Any, batch: Any) -> Any:
        """Check the task on the host `batch` when a check is due, and return the batch padded to a bucket shape."""
        if not self.has_tried_capture and graphs.can_capture(task.device):
            self.has_tried_capture = True
            with self._fall_back_to_eager(task):
                _check_standard_step(task)
                self.graphed_loss = GraphedLoss(task, batch, task.trainer.precision_plugin.forward_context())
                self.pads_batches = True
        elif self.graphed_loss and self.graphed_loss.is_check_due(_is_last_update(task)):
            with self._fall_back_to_eager(task):
                self.graphed_loss.check_padding(batch)
        # Padding continues after a later fallback, so that a resumed run draws the same dropout masks.
        return task.with_fillers(batch) if self.pads_batches else batch

    def loss(self, task: Any, batch: Any, weight: float) -> tuple[Any, ...] | None:
        """Return the fields of the batch's `Loss`, or None if it must run eagerly. The caller multiplies it by `weight`."""
        if self.graphed_loss is None:
            return None
        scaler = getattr(task.trainer.precision_plugin, "scaler", None)
        if scaler:
            loss_scale = self.graphed_loss.loss_scale.fill_(weight / task.trainer.accumulate_grad_batches)
            loss_scale.copy_(scaler.scale(loss_scale))
        with self._fall_back_to_eager(task):
            loss_fields = self.graphed_loss(batch, _is_last_update(task))
            if loss_fields is None:
                note = f"The batches have over {MAX_SHAPES} shapes, and the further ones run without CUDA graphs."
                self._warn_once(task, note)
            return loss_fields
        return None

    @contextmanager
    def _fall_back_to_eager(self, task: Any) -> Iterator[None]:
        """Disable the graphs if the body raises. The eager step then raises a bug in the model again, with its traceback."""
        try:
            yield
        except Exception as error:
            if isinstance(error, SeqlabError) or is_out_of_gpu_memory(error):
                raise
            reason = str(error).partition("\n")[0].rstrip(".")
            if not isinstance(error, NotCapturable):
                reason = f"capturing it raised {type(error).__name__}: {reason}"
            self.graphed_loss = None
            self.has_warned = False
            self._warn_once(task, f"The training step runs without CUDA graphs, because {reason}.")

    def _warn_once(self, task: Any, note: str) -> None:
        if task.global_rank == 0 and not self.has_warned:
            report_note(note)
        self.has_warned = True


def _is_last_update(task: Any) -> bool:
    return bool(task.global_step + 1 == task.trainer.max_steps)


def _check_standard_step(task: Any) -> None:
    """Raise `NotCapturable` unless the task's training step is its `loss` and nothing more."""
    if task.training_step.__module__ != "seqlab.tasks.base" or "loss" in vars(task):
        raise NotCapturable("the task overrides `training_step`")
    for module in task.modules():
        if module is not task and "forward" in vars(module):
            raise NotCapturable("its layers are compiled, checkpointed or otherwise wrapped")
    if torch.is_anomaly_enabled() or is_detecting_anomalies(task.trainer):
        raise NotCapturable("anomaly detection is on")
