"""A script that trains and predicts with the overrides in `sys.argv`, after removing what Windows does not have."""

import multiprocessing.context
import os
import signal
import sys

import filelock  # noqa: F401  # The libraries choose their implementation by `sys.platform`, so they are imported first.
import pytest
import sacrebleu  # noqa: F401
import torch._dynamo  # noqa: F401
from lightning.pytorch.trainer.connectors import signal_connector

signal_connector._IS_WINDOWS = True
signal.valid_signals = lambda: {signal.SIGINT, signal.SIGTERM}
multiprocessing.set_start_method("spawn")
for start_method in ("fork", "forkserver"):
    del multiprocessing.context._concrete_contexts[start_method]
multiprocessing.get_all_start_methods = lambda: ["spawn"]
for module_name in ("fcntl", "resource", "pwd", "grp", "termios", "multiprocessing.forkserver"):
    sys.modules[module_name] = None
for name in ("SIGKILL", "SIGUSR1", "SIGUSR2", "SIGHUP", "SIGPIPE", "SIGALRM", "SIGCONT", "SIGCHLD"):
    delattr(signal, name)
for name in ("fork", "sched_getaffinity", "getuid", "killpg", "setsid", "O_DIRECTORY", "O_NOFOLLOW"):
    vars(os).pop(name, None)

import seqlab.harness.cli  # noqa: E402

run = seqlab.train(sys.argv[1:])
assert run.result["status"] == "finished"
assert len(run.translate(["A dog.", "A cat."])) == 2
with pytest.raises(seqlab.SeqlabError, match=r"forkserver.*trainer\.devices=1"):
    seqlab.train([*sys.argv[1:], "trainer.devices=2", "out=ranks"])
