"""Choose the accelerator, precision, threads and allocator settings that suit this machine."""

import ctypes
import os
import platform
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn

from seqlab.errors import SeqlabError

_M_TRIM_THRESHOLD = -1  # This and the next are parameters of mallopt, from glibc's malloc.h.
_M_MMAP_THRESHOLD = -3
_BACKENDS: Any = torch.backends
_MIN_ONEDNN_MULTIPLICATIONS = 20_000_000  # For a smaller matrix product, compiling a kernel costs more than it saves.
_MAX_WORKERS = 8  # More threads would only wait for the GIL.
_OUT_OF_MEMORY_MESSAGES = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED")


def select_accelerator() -> str:
    return "cuda" if torch.cuda.device_count() else "cpu"


def check_cuda_device(index: int = 0) -> None:
    """Run one kernel on CUDA device `index`, and raise `SeqlabError` with the cause if that fails.

    `device_count()` also counts devices that this torch build cannot use. Comparing version numbers would reject
    devices that work through PTX or minor-version compatibility. This initialises CUDA, so call it only in the process
    that is about to use the device.
    """
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        if is_out_of_gpu_memory(error):
            raise
        raise SeqlabError(
            f"torch {torch.__version__} cannot use GPU {index}. {_describe_cuda_error(str(error), index)} "
            "To run without the GPU, set trainer.accelerator=cpu."
        ) from error


def _describe_cuda_error(message: str, index: int) -> str:
    """Return the cause and the remedy for the CUDA error `message` of device `index`."""
    install_url = "https://pytorch.org/get-started/locally/"
    if "no kernel image" in message:
        major, minor = torch.cuda.get_device_capability(index)
        architectures = torch.cuda.get_arch_list()
        lowest_capability = min(int(digits) for digits in re.findall(r"\d+", " ".join(architectures)))
        direction = "a newer"
        if 10 * major + minor < lowest_capability:
            direction = "an older"
        return (
            f"The GPU has compute capability sm_{major}{minor}, and this build has kernels for "
            f"{', '.join(architectures)}. Install a torch build for {direction} CUDA version than "
            f"{torch.version.cuda}, one that includes sm_{major}{minor} ({install_url})."
        )
    if re.search("driver.*(too old|insufficient)|unsupported toolchain", message):
        required_build = f"an older CUDA version than {torch.version.cuda}"
        driver_version = re.search(r"found version (\d+)", message)  # 12040 is CUDA 12.4.
        if driver_version:
            required_build = f"CUDA {int(driver_version[1]) // 1000}"
        return (
            f"The NVIDIA driver is too old for this build's CUDA {torch.version.cuda}. "
            f"Update the driver, or install a torch build for {required_build} ({install_url})."
        )
    first_line = message.strip().partition("\n")[0]
    return f"{first_line.rstrip('.')}."


def select_precision(accelerator: str) -> str:
    """Return Lightning's precision for `accelerator`. Emulated bf16 would be many times slower than float32."""
    if accelerator == "cuda":
        if torch.cuda.is_bf16_supported(including_emulation=False):
            return "bf16-mixed"
        return "16-mixed"
    if torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return "bf16-mixed"
    return "32-true"


def get_float64_device(device: torch.device) -> torch.device:
    """Return `device` if it is a CUDA device, and the CPU otherwise. Backends such as MPS have no float64."""
    if device.type == "cuda":
        return device
    return torch.device("cpu")


def to_float64(tensor: Tensor) -> Tensor:
    """Return `tensor` as float64 on `get_float64_device(tensor.device)`."""
    return tensor.to(get_float64_device(tensor.device)).double()


class Float64Module(nn.Module):
    """A module with float64 state. `to(device)` leaves it where it is if `device` has no float64."""

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Self:
        target_device = fn(torch.empty(0, device="cpu")).device
        if get_float64_device(target_device) == target_device:
            super()._apply(fn, *args, **kwargs)  # type: ignore[no-untyped-call]
        return self


@contextmanager
def _allow_bf16_in_onednn_matmul() -> Iterator[None]:
    backend = _BACKENDS.mkldnn.matmul
    saved_precision = backend.fp32_precision
    try:
        backend.fp32_precision = "bf16"
        yield
    finally:
        backend.fp32_precision = saved_precision


def enable_onednn_matmul(accelerator: str, row_count: float, width: int) -> AbstractContextManager[None]:
    """Compute float32 matrix products with oneDNN, on the processors where it is twice as fast as torch's default, MKL.

    torch calls oneDNN only with permission to round to bf16, which oneDNN uses only on Intel's processors with AMX.
    It compiles a kernel for each new shape, so it is enabled only if a typical (`row_count`, `width`) input is large.
    """
    is_large = row_count * width**2 >= _MIN_ONEDNN_MULTIPLICATIONS
    if accelerator == "cpu" and is_large and _is_onednn_faster_and_exact():
        return _allow_bf16_in_onednn_matmul()
    return nullcontext()


@cache
def _is_onednn_faster_and_exact() -> bool:
    """Return whether the CPU is an AMD with AVX-512, and a test product shows that this oneDNN does not round."""
    capabilities = torch.cpu.get_capabilities()
    if not (str(capabilities.get("cpu_name")).startswith("AMD") and capabilities.get("avx512_f")):
        return False
    matrix = torch.full((256, 256), 2 - 2**-23, dtype=torch.float32, device="cpu")  # Every bit of the mantissa is set.
    identity = torch.eye(256, dtype=torch.float32, device="cpu")
    with _allow_bf16_in_onednn_matmul(), torch.autocast("cpu", enabled=False):
        return torch.equal(matrix @ identity, matrix)


@contextmanager
def force_float32(device: torch.device) -> Iterator[None]:
    """Disable autocast on `device`, and TF32 and bf16 in all float32 matrix products, convolutions and recurrences."""
    with _disable_reduced_precision(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def _disable_reduced_precision() -> Iterator[None]:
    """Set torch's `fp32_precision` flags and its legacy flags to full float32, and restore both on exit.

    The two must agree: otherwise reading a legacy flag raises, and `cudnn.flags` and cuBLAS read them.
    """
    cudnn = _BACKENDS.cudnn
    mkldnn = _BACKENDS.mkldnn
    # A flag that is "none" reads as its parent's value. Parents come first, and are cleared once they are read.
    backends = [_BACKENDS, cudnn, _BACKENDS.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    saved_precisions = []
    for backend in backends:
        saved_precisions.append(backend.fp32_precision)
        backend.fp32_precision = "none"
    saved_matmul_precision = torch.get_float32_matmul_precision()
    try:
        saved_allow_tf32 = cudnn.allow_tf32
    except RuntimeError:  # It disagrees with the cleared flags, so it is True.
        saved_allow_tf32 = True
    try:
        torch.set_float32_matmul_precision("highest")
        cudnn.allow_tf32 = False
        for backend in backends:
            backend.fp32_precision = "ieee"
        yield
    finally:
        torch.set_float32_matmul_precision(saved_matmul_precision)  # The legacy setters also write the other flags.
        cudnn.allow_tf32 = saved_allow_tf32
        for backend, precision in zip(backends, saved_precisions, strict=True):
            backend.fp32_precision = precision


def is_out_of_gpu_memory(error: BaseException | None) -> bool:
    """Also recognise the errors of CUDA and its libraries, which fail before torch if other processes fill the GPU."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return any(message in str(error) for message in _OUT_OF_MEMORY_MESSAGES)


def count_usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    core_count = os.cpu_count()
    if core_count is None:
        return 1
    return core_count


def map_in_threads[Job, Result](function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """Apply `function` to `jobs` in parallel, and divide torch's threads among the workers.

    That is faster than one job at a time with all threads, because small operations scale poorly over threads.
    """
    thread_count = torch.get_num_threads()
    worker_count = min(thread_count, len(jobs), _MAX_WORKERS)
    if worker_count <= 1:
        return list(map(function, jobs))
    threads_per_worker = thread_count // worker_count
    try:
        with ThreadPoolExecutor(
            worker_count, initializer=torch.set_num_threads, initargs=(threads_per_worker,)
        ) as pool:
            return list(pool.map(function, jobs))
    finally:
        torch.set_num_threads(thread_count)


def disable_malloc_trim() -> None:
    """Stop glibc from returning large blocks to the system, or every step would fault the same pages in again."""
    library_name, _ = platform.libc_ver()
    if library_name == "glibc":
        for option in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(option, 2**30)


def describe_hardware(accelerator: str) -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "gpu": torch.cuda.get_device_name() if accelerator == "cuda" else None,
    }
