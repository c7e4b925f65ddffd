"""What the tests of CUDA graphs share, and a simulation of graphs on a CPU.

A simulated replay repeats the recorded operations on the same memory, and runs none of the Python.
"""

from functools import partial
from unittest import mock

import torch
from lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import seqlab
from seqlab.fast import dropout, feed_forward, graphs
from seqlab.harness.trainer.checkpoints import ResumeCheckpoint
from seqlab.training.cuda_graphs import CudaGraphs

from helpers import (
    ARCHITECTURES,
    build_user_trainer,
    generate_waves,
    get_csv_overrides,
    get_image_overrides,
    get_labelled_overrides,
    get_text_overrides,
    get_toy_overrides,
    remove_trainer_overrides,
    write_images,
    write_labelled,
    write_series,
    write_text,
)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        outputs = function(*args, **kwargs or {})
        if not (torch.Tag.inplace_view in function.tags or "empty" in function.__name__):
            aliases = tree_map_only(torch.Tensor, alias_tensor, (args, kwargs or {}, outputs))
            self.operations.append((function, *aliases))
        return outputs


def alias_tensor(x):
    with torch._C._DisableTorchDispatch():
        return x.data


class Simulated:
    captures = replays = 0

    def __init__(self, device, purpose):
        pass

    def capture(self, function):
        function()
        with OperatorRecorder() as recorder:
            outputs = function()
        Simulated.captures += 1

        def replay():
            Simulated.replays += 1
            with torch.autocast("cpu", enabled=False):
                for operator, args, kwargs, recorded in recorder.operations:
                    for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                            old.copy_(new)

        return replay, outputs


def install(set_attribute):
    Simulated.captures = Simulated.replays = 0
    set_attribute(graphs, "GraphPool", Simulated)
    set_attribute(graphs, "can_capture", lambda device: True)
    for module in (dropout, feed_forward):  # These masks come from NumPy, and only on a CPU.
        set_attribute(module, "can_use_byte_mask", lambda x: False)


class SaveWeights(Callback):
    def on_train_end(self, trainer, task):
        torch.save((task.state_dict(), Simulated.replays), f"rank{trainer.global_rank}.pt")


def fit_on_two_ranks(overrides, steps):
    install(setattr)
    task, data = seqlab.build(overrides)
    callbacks = [CudaGraphs(), SaveWeights()]
    build_user_trainer(
        max_steps=steps,
        devices=2,
        strategy="ddp_fork",
        accumulate_grad_batches=2,
        num_sanity_val_steps=1,
        callbacks=callbacks,
    ).fit(task, datamodule=data)


class PaddingOnly(CudaGraphs):
    """Pads the batches and runs them eagerly. A replay must equal that, dropout included."""

    def loss(self, task, batch, weight):
        return None


def fit_weights(overrides, *callbacks, steps=5, **arguments):
    task, data = seqlab.build(remove_trainer_overrides(overrides))
    build_user_trainer(max_steps=steps, limit_val_batches=0, callbacks=list(callbacks), **arguments).fit(
        task, datamodule=data
    )
    return task.state_dict()


WORKLOADS = {name: partial(get_toy_overrides, model=name) for name in ARCHITECTURES} | {
    "gpt": get_text_overrides,
    "bert": partial(get_text_overrides, model="bert"),
    "labelled": get_labelled_overrides,
    "images": get_image_overrides,
    "series": get_csv_overrides,
    "series by bahdanau": partial(get_csv_overrides, model="bahdanau"),
    "patchtst": partial(get_csv_overrides, "model.patch=4", "model.stride=2", model="patchtst"),
    "hard": partial(get_toy_overrides, "model.attention=hard", model="bahdanau"),
    "window": partial(get_toy_overrides, "model.attention=window", "model.window=2", "model.positions=t5"),
    "block": partial(get_toy_overrides, "model.attention=block", "model.window=2", "model.positions=rotary"),
    "linear": partial(get_toy_overrides, "model.attention=linear", "task.token_dropout=0.1"),
}


def write_inputs(workload):
    if workload == "labelled":
        write_labelled()
    elif workload == "images":
        write_images()
    else:
        write_text()
        write_series(**generate_waves())


def train_until_validation(overrides):
    with mock.patch.object(ResumeCheckpoint, "on_validation_end", lambda self, *_: setattr(self, "_signal_number", 15)):
        seqlab.train(overrides)


def train_with_graphs(overrides):
    """Run `seqlab.train` in a rank's process with simulated graphs, and return the number of replays."""
    install(setattr)
    seqlab.train(overrides)
    return Simulated.replays
