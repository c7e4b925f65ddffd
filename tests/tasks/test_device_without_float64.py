"""Every task trains and scores on a device that, like Apple's MPS, has no float64. The device is simulated."""

import pytest
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import seqlab
from seqlab.tasks.metrics import Mean, Rows

from graph_simulator import WORKLOADS, write_inputs
from helpers import build_user_trainer, remove_trainer_overrides, skip_if_deleted

MPS = torch.device("mps", 0)
CROSS_DEVICE_FUNCTIONS = ("copy_", "_has_compatible_shallow_copy_type")


def is_on_device(tensor):
    return vars(tensor).get("is_on_device", False)


class SimulatedMps(TorchFunctionMode):
    """Compute on the CPU, tag the tensors that would be on MPS, and raise where MPS would."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {} if kwargs is None else dict(kwargs)
        name = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__ + name
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        is_output_on_device = any(map(is_on_device, inputs))
        if name in ("to", "cpu"):
            return self.transfer_tensor(name, *args, **kwargs)
        if name == "data__set__":
            args[0].is_on_device = is_on_device(args[1])
            return function(*args)
        if is_output_on_device:
            if name == "device__get__":
                return MPS
            if name == "is_cpu__get__":
                return False
            assert name not in ("numpy", "__array__"), "numpy() needs a CPU tensor"
            if name in ("__getitem__", "__setitem__"):  # Indices may be on the CPU.
                assert is_on_device(args[0]), "a CPU tensor is indexed by one on the device"
            elif name not in CROSS_DEVICE_FUNCTIONS:
                assert all(is_on_device(x) or x.ndim == 0 for x in inputs), f"{name} got tensors on two devices"
        if kwargs.get("device") is not None:
            is_output_on_device = torch.device(kwargs["device"]).type == "mps"
            kwargs["device"] = "cpu"
        output = function(*args, **kwargs)
        if is_output_on_device and name != "copy_":
            self.tag_outputs(output, name)
        return output

    def transfer_tensor(self, name, tensor, *args, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = (MPS if is_on_device(args[0]) else "cpu", args[0].dtype)
        device = torch.device("cpu")
        dtype = None
        if name == "to":
            kwargs.pop("copy", None)
            device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        is_output_on_device = is_on_device(tensor) if device is None else device.type == "mps"
        if dtype is None:
            dtype = tensor.dtype
        output = tensor.to(dtype, copy=is_output_on_device != is_on_device(tensor))
        if is_output_on_device:
            self.tag_outputs(output, name)
        return output

    def tag_outputs(self, output, name):
        for leaf in tree_leaves(output):
            if isinstance(leaf, Tensor):
                assert leaf.dtype != torch.float64, f"{name} created float64 on the device"
                leaf.is_on_device = True


class MpsAccelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def test_the_simulated_device_rejects_float64_and_mixed_devices():
    with SimulatedMps():
        tensor = torch.ones(2).to(MPS)
        with pytest.raises(AssertionError, match="float64"):
            (tensor + 1).double()
        with pytest.raises(AssertionError, match="two devices"):
            tensor + torch.ones(2)


def test_metrics_accumulate_in_float64_on_the_cpu():
    with SimulatedMps():
        mean = Mean().to(MPS)
        rows = Rows(1, MPS)
        for index, value in enumerate([2.0**24, 1.0]):  # In float32, their sum is 2 ** 24.
            mean.update(torch.tensor(value, device=MPS), torch.tensor(1, device=MPS))
            rows.update(torch.tensor([index], device=MPS), torch.tensor([[value]], device=MPS))
        assert float(mean.compute()) == (2**24 + 1) / 2
        assert float(rows.compute()["rows"].sum()) == 2**24 + 1


def fail_on_cuda_call(*_, **__):
    raise AssertionError("torch.cuda was called")


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["transformer", "bahdanau", "gpt", "labelled", "series", "ibm1"])
def test_a_task_scores_as_on_the_cpu(workload, monkeypatch):
    write_inputs(workload)
    if workload == "ibm1":
        overrides = [f"model={skip_if_deleted('ibm1')}", "data.train_pairs=50", "data.scored_pairs=4"]
    else:
        overrides = remove_trainer_overrides(WORKLOADS[workload]())
    task, data = seqlab.build(overrides)
    for name in ("get_device_properties", "manual_seed", "current_stream", "synchronize"):
        monkeypatch.setattr(torch.cuda, name, fail_on_cuda_call)
    strategy = SingleDeviceStrategy(MPS, MpsAccelerator())
    trainer = build_user_trainer(accelerator="auto", strategy=strategy, max_steps=2, log_every_n_steps=1)
    with SimulatedMps():
        if task.is_trainable:
            trainer.fit(task, datamodule=data)
        trainer.test(task, datamodule=data, verbose=False)
    actual = task.scores.metrics
    build_user_trainer().test(task, datamodule=data, verbose=False)
    assert actual == pytest.approx(task.scores.metrics, rel=1e-4)
