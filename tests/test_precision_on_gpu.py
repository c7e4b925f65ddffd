"""Scoring on a real GPU is in float32, whatever flags the user has set for training."""

import copy

import pytest
import torch
from torch import nn

import seqlab
from seqlab.utils import hardware

from helpers import build_user_trainer, get_toy_overrides, remove_trainer_overrides, write_user_code
from precision_flags import SETTERS, restore_default_flags

pytestmark = pytest.mark.gpu

MAX_FLOAT32_ERROR = 3e-5  # TF32 has 10 mantissa bits, which gives a relative error of about 3e-4.


@torch.no_grad()
def compute_relative_error(module):
    """Compare the output of `module` in float32 on the GPU with that in float64 on the CPU."""
    inputs = torch.randn(16, 256, 256, generator=torch.Generator().manual_seed(0))
    expected = copy.deepcopy(module).double()(inputs.double())
    actual = copy.deepcopy(module).cuda()(inputs.cuda())
    if isinstance(module, nn.LSTM):
        expected, actual = expected[0], actual[0]
    return float((actual.cpu() - expected).norm() / expected.norm())


@pytest.mark.parametrize("setter_name", ["high", "medium", "matmul.allow_tf32", "matmul tf32", "global tf32"])
def test_scoring_has_the_rounding_error_of_float32(setter_name):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    torch.manual_seed(0)
    linear = nn.Linear(256, 256)
    with restore_default_flags():
        SETTERS[setter_name]()
        assert compute_relative_error(linear) > MAX_FLOAT32_ERROR
        with hardware.force_float32(torch.device("cuda")):
            with torch.backends.cudnn.flags(enabled=False):
                assert compute_relative_error(linear) < MAX_FLOAT32_ERROR
            for module in (linear, nn.Conv1d(256, 256, 3), nn.LSTM(256, 256)):
                assert compute_relative_error(module) < MAX_FLOAT32_ERROR, module
        assert compute_relative_error(linear) > MAX_FLOAT32_ERROR


def test_a_task_that_disables_cudnn_scores_the_same_under_tf32():
    code = write_user_code("""
        class WithoutCudnn(Translation):
            def score(self, batch):
                with torch.backends.cudnn.flags(enabled=False):
                    super().score(batch)
    """)
    task, data = seqlab.build(
        remove_trainer_overrides(get_toy_overrides(code, "task._target_=mine.WithoutCudnn", "model.width=256"))
    )
    losses = []
    with restore_default_flags():
        for precision in ("highest", "high"):
            torch.set_float32_matmul_precision(precision)
            build_user_trainer(accelerator="cuda", devices=1).validate(task, datamodule=data, verbose=False)
            losses.append(task.scores.metrics["loss"])
    assert losses[0] == losses[1]


def test_a_working_gpu_passes_the_device_check():
    hardware.check_cuda_device()
    assert torch.cuda.is_initialized()
