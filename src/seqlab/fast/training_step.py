"""A task's loss and its gradients, replayed as one CUDA graph for each batch shape."""

import copy
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import is_dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seqlab.errors import SeqlabError
from seqlab.fast import graphs
from seqlab.fast.batches import collect_tensors, map_tensors
from seqlab.fast.graphs import NotCapturable
from seqlab.fast.replica import AttributeSnapshot, ModuleReplica

MAX_SHAPES = 96  # Batches of any further shape run eagerly.
_CHECK_INTERVAL = 500  # In replays. Each power of two is checked too.
_PADDING_TOLERANCE = 1e-3
_CPU_REPLAY_TOLERANCE = 1e-4
_GPU_REPLAY_TOLERANCE = 3e-3
_RANDOM_FUNCTIONS = (
    *("rand", "rand_like", "randn", "randn_like"),
    *("uniform_", "normal_", "exponential_", "bernoulli", "bernoulli_"),
)
_LOADER_FIELDS = ("examples", "seed", "item_count", "update_item_count", "batches_per_update")  # Of `Batch`.


class StepOutput(NamedTuple):
    sums: Tensor  # The objective, the reported loss, and then each term.
    term_names: list[str]
    gradients: list[Tensor | None]  # None for a parameter that the loss does not use.

    def is_close(self, expected: "StepOutput", tolerance: float) -> bool:
        """Compare the sums and the gradients. An fp16 overflow in both counts as equal: the scaler skips that update."""
        if self.term_names != expected.term_names:
            return False
        for gradient, expected_gradient in zip(self.gradients, expected.gradients, strict=True):
            if (gradient is None) != (expected_gradient is None):
                return False
        actual_flat = self.flatten_gradients()
        expected_flat = expected.flatten_gradients()
        if (actual_flat - expected_flat).norm() > 10 * tolerance * expected_flat.norm():
            return False
        if actual_flat.isfinite().all() != expected_flat.isfinite().all():
            return False
        return torch.allclose(self.sums, expected.sums, tolerance, tolerance, equal_nan=True)

    def flatten_gradients(self) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in self.gradients if gradient is not None])


class CapturedStep(NamedTuple):
    inputs: list[Tensor]  # The graph reads the batch from these.
    replay: Callable[[], None]
    output: StepOutput  # The graph writes to its tensors.


class GraphedLoss:
    """Replays `task.loss` and its backward pass.

    The constructor runs the loss on `batch`, which is still on the host, and raises `NotCapturable` if a replay could
    give another result. `precision` is the Trainer's autocast context.
    """

    def __init__(self, task: Any, batch: Any, precision: AbstractContextManager[Any]) -> None:
        self.replica = ModuleReplica(task)
        self.device = task.device
        self.loss_scale = torch.ones((), device=self.device)  # In fp16, backward must start from the scaled loss.
        self._check_capturable(batch, precision)
        self.snapshot = AttributeSnapshot(task, self.replica.accessed_names)
        self.graph_pool = graphs.GraphPool(self.device, "training")
        self.steps_by_shape: dict[Hashable, CapturedStep] = {}
        self.replay_count = 0
        self.last_checked_replay = 0
        # All graphs write their gradients here.
        self.static_gradients = [torch.zeros_like(parameter) for parameter in self.replica.parameters]

    def __call__(self, batch: Any, is_last_update: bool) -> tuple[Tensor, Tensor, dict[str, Tensor]] | None:
        """Return the objective, the reported loss and the terms of `batch`, or None if it must run eagerly."""
        self.snapshot.check_unchanged()
        shape = _get_shape_key(batch)
        if shape not in self.steps_by_shape:
            if len(self.steps_by_shape) == MAX_SHAPES:
                return None
            self.steps_by_shape[shape] = self._capture_step(batch)
        step = self.steps_by_shape[shape]
        torch._foreach_copy_(step.inputs, collect_tensors(batch))
        if self.is_check_due(is_last_update):
            self._check_replay(batch, step)
        self.replay_count += 1
        step.replay()

        parameters, gradients = [], []
        for parameter, gradient in zip(self.replica.original_parameters, step.output.gradients, strict=True):
            if gradient is not None:
                parameters.append(parameter)
                gradients.append(gradient)
        sums = step.output.sums.clone()
        objective = _ReplayedLoss.apply(sums[0], gradients, self.loss_scale, *parameters)  # type: ignore[no-untyped-call, unused-ignore]
        return objective, sums[1], dict(zip(step.output.term_names, sums[2:], strict=True))

    # Running and capturing a step

    def _run_eager(self, replica: ModuleReplica, batch: Any, check_references: bool = False) -> StepOutput:
        """Compute the loss and gradients of `replica`. With `check_references`, raise if it uses the original's weights."""
        torch.clear_autocast_cache()  # A cached cast would be captured with the weights that it was made from.
        loss = replica.module.loss(batch)
        if check_references:
            leaked_gradients = torch.autograd.grad(
                loss.objective, replica.original_parameters, retain_graph=True, allow_unused=True
            )
            if any(gradient is not None for gradient in leaked_gradients):
                raise NotCapturable("a closure, such as a lambda, references a weight")
        with torch.autocast(self.device.type, enabled=False):
            gradients = torch.autograd.grad(loss.objective * self.loss_scale, replica.parameters, allow_unused=True)
        torch.clear_autocast_cache()
        sums = [total.detach().float() for total in (loss.objective, loss.reported, *loss.terms.values())]
        return StepOutput(torch.stack(sums), list(loss.terms), list(gradients))

    def _run_with_static_gradients(self, batch: Any) -> StepOutput:
        output = self._run_eager(self.replica, batch)
        destinations, sources = [], []
        for index, gradient in enumerate(output.gradients):
            if gradient is not None:
                destinations.append(self.static_gradients[index])
                sources.append(gradient)
                output.gradients[index] = self.static_gradients[index]
        torch._foreach_copy_(destinations, sources)
        return output

    def _capture_step(self, batch: Any) -> CapturedStep:
        static_batch = map_tensors(Tensor.clone, _remove_host_fields(batch))
        with self.replica.preserve_buffers_and_rng():
            replay, output = self.graph_pool.capture(partial(self._run_with_static_gradients, static_batch))
        return CapturedStep(collect_tensors(static_batch), replay, output)

    # Checks against a replay that is silently wrong

    def _check_capturable(self, batch: Any, precision: AbstractContextManager[Any]) -> None:
        replica = self.replica
        with replica.preserve_buffers_and_rng():  # A first call may build what later ones reuse, such as a teacher.
            replica.module.loss(batch.to(self.device)).check_term_lengths(batch.item_count)
        snapshot = AttributeSnapshot(replica.module, replica.accessed_names)
        with replica.preserve_buffers_and_rng(), precision:
            padded_batch = _remove_host_fields(replica.original.with_fillers(batch).to(self.device))
            graphs.check_no_host_sync(partial(self._run_eager, replica, padded_batch))
        snapshot.check_unchanged()
        if not self._ignores_padding(replica, batch):
            raise NotCapturable("padding sequences would change the loss")

    def _ignores_padding(self, replica: ModuleReplica, batch: Any) -> bool:
        """Return whether the loss and gradients of `batch` are the same with and without padding sequences."""
        outputs = []
        for is_padded in (False, True):
            with replica.preserve_buffers_and_rng(), _DisableRandomness():
                host_batch = replica.original.with_fillers(batch) if is_padded else batch
                device_batch = host_batch.to(self.device)
                torch.default_generator.manual_seed(batch.seed)
                outputs.append(self._run_eager(replica, device_batch, check_references=True))
        unpadded, padded = outputs
        return padded.is_close(unpadded, _PADDING_TOLERANCE)

    def is_check_due(self, is_last_update: bool) -> bool:
        """Return whether the next replay is compared with the eager step."""
        replay_number = self.replay_count + 1
        return replay_number.bit_count() == 1 or replay_number % _CHECK_INTERVAL == 0 or is_last_update

    def check_padding(self, batch: Any) -> None:
        """Repeat the padding check on the unpadded `batch`, because a term that began at zero may now include padding."""
        self.snapshot.check_unchanged()
        try:
            if not self._ignores_padding(ModuleReplica(self.replica.original), batch):
                raise NotCapturable("padding sequences would change the loss")
        except NotCapturable as reason:
            raise self._make_check_error(str(reason)) from reason

    def _check_replay(self, batch: Any, step: CapturedStep) -> None:
        """Compare a replay with the eager step of a new replica, which has any state that the snapshot cannot see."""
        with self.replica.preserve_buffers_and_rng():
            expected = self._run_eager(ModuleReplica(self.replica.original), batch)
        with self.replica.preserve_buffers_and_rng():
            step.replay()
        tolerance = _CPU_REPLAY_TOLERANCE if self.device.type == "cpu" else _GPU_REPLAY_TOLERANCE
        if step.output.is_close(expected, tolerance):
            self.last_checked_replay = self.replay_count + 1
        elif self.replay_count == 0:
            raise NotCapturable("its replay differs from the eager step")
        else:
            raise self._make_check_error("the replay differs from the eager step, so the loss depends on Python state")

    def _make_check_error(self, reason: str) -> SeqlabError:
        return SeqlabError(
            f"CUDA graph check failed at replay {self.replay_count + 1}: {reason}. The steps after replay "
            f"{self.last_checked_replay} may be incorrect. Retrain with trainer.cuda_graphs=false and a new out=DIR."
        )


class _ReplayedLoss(torch.autograd.Function):
    """An ordinary loss to Lightning, DDP and the fp16 scaler, whose backward returns the gradients of the replay."""

    @staticmethod
    def forward(
        ctx: Any, objective: Tensor, gradients: list[Tensor], loss_scale: Tensor, *parameters: Tensor
    ) -> Tensor:
        ctx.gradients = gradients
        ctx.loss_scale = loss_scale
        return objective.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *torch._foreach_mul(ctx.gradients, grad_output / ctx.loss_scale)


def _get_shape_key(value: Any) -> Hashable:
    """Return a key that is equal for two batches if one graph can run both. It is None for an arbitrary object."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, int | float | str):
        return value
    if not is_dataclass(value):
        return None
    key: list[Hashable] = [type(value).__name__]
    for name, field_value in vars(value).items():
        if name not in _LOADER_FIELDS:
            key.append(_get_shape_key(field_value))
    return tuple(key)


def _remove_host_fields(batch: Any) -> Any:
    """Return a copy of `batch` with None in each field that a replay would not update, so that a loss using one fails."""
    clone = copy.copy(batch)
    for name, value in vars(batch).items():
        if name in _LOADER_FIELDS or _get_shape_key(value) is None:
            vars(clone)[name] = None
    return clone


class _DisableRandomness(TorchFunctionMode):
    """Disables dropout and noise, which depend on a tensor's shape, so that batches of two shapes can be compared."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = kwargs or {}
        if "dropout" in name:
            return args[0]
        if function is F.scaled_dot_product_attention:
            if len(args) > 4:  # The fifth argument is dropout_p.
                args = (*args[:4], 0.0, *args[5:])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        output = function(*args, **kwargs)
        if name in _RANDOM_FUNCTIONS:
            output.fill_(0.5)
        return output
