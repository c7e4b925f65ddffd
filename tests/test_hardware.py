"""Devices that torch cannot use, and the precision of scoring."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import seqlab
from seqlab import SeqlabError
from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment
from seqlab.utils import hardware

from helpers import build_user_trainer, get_toy_overrides, remove_trainer_overrides, write_user_code
from precision_flags import BACKENDS, OPERATIONS, SETTERS, read_flags, restore_default_flags

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update your GPU driver"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nFor debugging consider passing"


def patch_gpu(monkeypatch, error=None, capability=(9, 0), device_count=1):
    """Simulate GPUs on which the first kernel raises `error`. Return the list of the devices that were used."""
    used_devices = []
    original_ones = torch.ones

    def create_ones(*shape, device=None, **options):
        if str(device).startswith("cuda"):
            used_devices.append(device)
            if error:
                raise error
            device = "cpu"
        return original_ones(*shape, device=device, **options)

    monkeypatch.setattr(torch, "ones", create_ones)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: device_count)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90", "compute_90"])
    return used_devices


def build_settings(*overrides):
    return Experiment(compose(get_toy_overrides("trainer.accelerator=auto", *overrides))).trainer_settings


@pytest.mark.parametrize(
    ("message", "capability", "expected"),
    [
        (OLD_DRIVER, (9, 0), r"driver is too old for this build's CUDA 13\.0.*build for CUDA 12 "),
        ("CUDA driver version is insufficient for CUDA runtime version", (9, 0), "too old.*an older CUDA version"),
        (NO_KERNEL, (6, 1), "capability sm_61.*kernels for sm_75, sm_90.*an older CUDA version than 13"),
        (NO_KERNEL, (12, 0), "capability sm_120.*a newer CUDA version than 13"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable\nMore", (9, 0), r"busy or unavailable\."),
    ],
)
def test_an_unusable_gpu_is_an_error_with_cause_and_remedy(monkeypatch, message, capability, expected):
    patch_gpu(monkeypatch, RuntimeError(message), capability)
    with pytest.raises(SeqlabError, match=rf"cannot use GPU 0.*{expected}.*trainer\.accelerator=cpu"):
        build_settings().check_device()


def test_an_unusable_gpu_is_reported_before_a_run_directory_exists(monkeypatch):
    patch_gpu(monkeypatch, RuntimeError(OLD_DRIVER))
    with pytest.raises(SeqlabError, match="driver is too old"):
        seqlab.train(get_toy_overrides("trainer.accelerator=auto", "trainer.precision=auto"))
    assert not Path("run").exists()


def test_prediction_reports_an_unusable_gpu(monkeypatch, trained):
    patch_gpu(monkeypatch, RuntimeError(OLD_DRIVER))
    with pytest.raises(SeqlabError, match="driver is too old"):
        seqlab.load(trained.path).translate(["A dog."])


@pytest.mark.parametrize(("devices", "expected"), [("3", "cuda:1"), ("[2,3]", "cuda:3"), ("1", "cuda:0")])
def test_a_rank_checks_only_its_gpu_and_accepts_one_that_runs_by_ptx(monkeypatch, devices, expected):
    used_devices = patch_gpu(monkeypatch, capability=(12, 0), device_count=4)
    monkeypatch.setenv("LOCAL_RANK", "1")
    settings = build_settings(f"trainer.devices={devices}")
    assert used_devices == []  # Planning a study must not initialise CUDA.
    settings.check_device()
    assert used_devices == [expected]


def test_a_full_gpu_is_not_reported_as_incompatible(monkeypatch):
    patch_gpu(monkeypatch, RuntimeError("CUDA error: out of memory"))
    with pytest.raises(RuntimeError, match="out of memory"):
        hardware.check_cuda_device()


@given(st.lists(st.sampled_from(sorted(SETTERS)), max_size=4))
def test_scoring_disables_reduced_precision_and_restores_the_flags(setter_names):
    with restore_default_flags():
        for name in setter_names:
            SETTERS[name]()
        expected = read_flags()
        with hardware.force_float32(torch.device("cpu")):
            for _ in range(2):  # Before and after `cudnn.flags`, which reads and rewrites the legacy flags.
                assert {backend.fp32_precision for backend in OPERATIONS} == {"ieee"}
                assert torch.get_float32_matmul_precision() == "highest"
                assert not torch.backends.cuda.matmul.allow_tf32
                assert not torch.backends.cudnn.allow_tf32
                with torch.backends.cudnn.flags(enabled=False):
                    pass
        assert read_flags() == expected


def test_a_flag_that_inherited_its_precision_still_does_after_scoring():
    with restore_default_flags():
        BACKENDS[0].fp32_precision = "tf32"
        with hardware.force_float32(torch.device("cpu")):
            pass
        BACKENDS[0].fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_a_task_that_disables_cudnn_is_validated_in_float32():
    code = write_user_code("""
        class WithoutCudnn(Translation):
            def score(self, batch):
                with torch.backends.cudnn.flags(enabled=False):
                    self.matmul_precision = torch.backends.cuda.matmul.fp32_precision
                    super().score(batch)
    """)
    task, data = seqlab.build(remove_trainer_overrides(get_toy_overrides(code, "task._target_=mine.WithoutCudnn")))
    with restore_default_flags():
        torch.set_float32_matmul_precision("high")
        build_user_trainer().validate(task, datamodule=data, verbose=False)
        assert torch.get_float32_matmul_precision() == "high"
    assert task.matmul_precision == "ieee"


@pytest.mark.slow
def test_one_process_trains_and_predicts_without_unix_functions():
    script = Path(__file__).with_name("without_unix.py")
    completed = subprocess.run([sys.executable, script, *get_toy_overrides()], capture_output=True, text=True)
    assert completed.returncode == 0, completed.stderr
