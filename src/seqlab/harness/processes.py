"""Start the processes of a study's runs, and of a run's ranks.

They fork from one server that has already imported torch and Lightning, which saves each of them seconds. This module
imports neither, so the server can start while its caller is still importing them too.
"""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType

from seqlab.errors import SeqlabError

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_PRELOADED_MODULES = ("seqlab.harness.run.train", "seqlab.harness.study.evaluations", "seqlab.inspection.page")


def start_fork_server() -> None:
    """Start the fork server if it is not running. Raise `SeqlabError` on a platform that has none."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        raise SeqlabError(
            f"Studies and trainer.devices > 1 need multiprocessing's forkserver, which {sys.platform} does not have. "
            "Use `seqlab train` with trainer.devices=1, or use Linux, macOS or WSL."
        )
    from multiprocessing import forkserver

    task_modules = [f"seqlab.tasks.{path.parent.name}.task" for path in _PACKAGE_DIRECTORY.glob("tasks/*/task.py")]
    forkserver.set_forkserver_preload([*_PRELOADED_MODULES, *task_modules, "torch._dynamo", "wandb"])
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # It must be set before wandb is imported.
    python_path = str(_PACKAGE_DIRECTORY.parent)  # The server must import this copy of the package.
    if os.environ.get("PYTHONPATH"):
        python_path += os.pathsep + os.environ["PYTHONPATH"]
    with set_environment_variable("PYTHONPATH", python_path):
        forkserver.ensure_running()


@contextmanager
def set_environment_variable(name: str, value: str) -> Iterator[None]:
    """Set the variable inside the context, and restore or delete it on exit."""
    old_value = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if old_value is None:
            del os.environ[name]
        else:
            os.environ[name] = old_value


def start_process(
    function: Callable[[], object], thread_count: int, extra_environment: Mapping[str, str], orphan_signal: int
) -> BaseProcess:
    """Call `function` in a child process that has this one's output streams and environment.

    The child receives `orphan_signal` if this process dies.
    """
    start_fork_server()
    environment = {**os.environ, **extra_environment, "OMP_NUM_THREADS": str(thread_count)}
    environment.pop("WANDB_SERVICE", None)  # A shared service would keep a killed run's id in use.
    # Hiding the main module keeps multiprocessing from running the user's script again in the child.
    main_module = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        with Connection(os.dup(1)) as stdout, Connection(os.dup(2)) as stderr:
            context = multiprocessing.get_context("forkserver")
            process = context.Process(target=_run_child, args=(function, environment, stdout, stderr, orphan_signal))
            process.start()
    finally:
        sys.modules["__main__"] = main_module
    return process


def _run_child(
    function: Callable[[], object],
    environment: dict[str, str],
    stdout: Connection,
    stderr: Connection,
    orphan_signal: int,
) -> None:
    # Python 3.12 has no lazy imports, and the parent must not import these two with this module.
    import torch
    import wandb

    threading.Thread(target=_signal_on_parent_exit, args=[orphan_signal], daemon=True).start()
    os.dup2(stdout.fileno(), 1)
    os.dup2(stderr.fileno(), 2)
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(int(environment["OMP_NUM_THREADS"]))
    try:
        function()
    finally:
        wandb.teardown()  # A forked process runs no exit handlers, and would leave W&B's service running.


def _signal_on_parent_exit(signal_number: int) -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os.kill(os.getpid(), signal_number)
