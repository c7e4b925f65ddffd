"""Read, set and restore torch's flags for TF32 and bf16."""

from contextlib import contextmanager
from functools import partial

import torch
from torch import backends

OPERATIONS = [
    backends.cuda.matmul,
    backends.cudnn.conv,
    backends.cudnn.rnn,
    backends.mkldnn.matmul,
    backends.mkldnn.conv,
    backends.mkldnn.rnn,
]
BACKENDS = [backends, backends.cudnn, *OPERATIONS]
SETTERS = {
    "high": partial(torch.set_float32_matmul_precision, "high"),
    "medium": partial(torch.set_float32_matmul_precision, "medium"),
    "matmul.allow_tf32": partial(setattr, backends.cuda.matmul, "allow_tf32", True),
    "cudnn.allow_tf32": partial(setattr, backends.cudnn, "allow_tf32", True),
    "not cudnn.allow_tf32": partial(setattr, backends.cudnn, "allow_tf32", False),
    "global tf32": partial(setattr, backends, "fp32_precision", "tf32"),
    "cuda tf32": partial(setattr, backends.cudnn, "fp32_precision", "tf32"),
    "matmul tf32": partial(setattr, backends.cuda.matmul, "fp32_precision", "tf32"),
    "conv ieee": partial(setattr, backends.cudnn.conv, "fp32_precision", "ieee"),
    "mkldnn bf16": partial(setattr, backends.mkldnn.matmul, "fp32_precision", "bf16"),
}


def read_flags():
    """Return the value of every flag. A legacy flag that disagrees with the others reads as "error"."""
    values = [backend.fp32_precision for backend in BACKENDS]
    legacy_getters = [
        torch.get_float32_matmul_precision,
        lambda: backends.cuda.matmul.allow_tf32,
        lambda: backends.cudnn.allow_tf32,
    ]
    for getter in legacy_getters:
        try:
            values.append(getter())
        except RuntimeError:
            values.append("error")
    return values


@contextmanager
def restore_default_flags():
    """Set the flags to torch's defaults on exit."""
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        for backend in BACKENDS:
            backend.fp32_precision = "none"
        backends.cudnn.allow_tf32 = True
