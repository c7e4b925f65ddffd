"""Launch the ranks of a run, or detect those that torchrun or Slurm launched, and join them in one process group.

Lightning's launcher would run the whole command line again, which breaks studies and Python callers.
"""

import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment, SLURMEnvironment

from seqlab.errors import SeqlabError
from seqlab.harness import processes
from seqlab.harness.trainer.settings import TrainerSettings
from seqlab.harness.trainer.signals import STOP_SIGNALS, RankSignalInterrupt, SignalInterrupt, handle_stop_signals
from seqlab.training import collectives
from seqlab.utils.console import console

_PROCESS_GROUP_TIMEOUT = timedelta(hours=3)  # The other ranks wait while rank 0 tokenises a large corpus.
_GRACE_PERIOD_SECONDS = 10  # After one rank has failed, until the others are killed.
_MAX_ERROR_LENGTH = 1_000

# The errors that `run_on_rank_zero` has raised on every rank of the current group.
_broadcast_errors: list[SeqlabError] = []


class RankError(RuntimeError):
    """A rank crashed, or raised an exception other than `SeqlabError` and printed its traceback."""


@dataclass
class _Failure:
    error: Exception
    timestamp: float  # From `time.monotonic`, which is the same clock in all processes of a node.


@dataclass
class _Rendezvous:
    """What the ranks of one node have in common."""

    address: str
    port: int
    world_size: int
    node_rank: int

    def make_environment(self, local_rank: int, rank: int) -> dict[str, str]:
        """Return the variables that torchrun would set for that rank."""
        return {
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
            "WORLD_SIZE": str(self.world_size),
            "GROUP_RANK": str(self.node_rank),
            "LOCAL_RANK": str(local_rank),
            "RANK": str(rank),
        }


def is_global_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def is_externally_launched() -> bool:
    """Return whether a launcher started this process as a rank. Under srun, this also sets torchrun's variables."""
    if "LOCAL_RANK" not in os.environ and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        os.environ.update(_convert_slurm_environment())
    return "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ


def _convert_slurm_environment() -> dict[str, str]:
    first_node = SLURMEnvironment.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
    # Jobs and steps that share a node need different ports.
    port_offset = (16 * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])) % 16_000
    rendezvous = _Rendezvous(
        address=os.environ.get("MASTER_ADDR", first_node),
        port=int(os.environ.get("MASTER_PORT", 15_000 + port_offset)),
        world_size=int(os.environ["SLURM_STEP_NUM_TASKS"]),
        node_rank=int(os.environ["SLURM_NODEID"]),
    )
    return rendezvous.make_environment(int(os.environ["SLURM_LOCALID"]), int(os.environ["SLURM_PROCID"]))


@contextmanager
def init_process_group(settings: TrainerSettings) -> Iterator[None]:
    """Join the process group that `settings` describe, and destroy it only if all ranks leave together.

    If one rank raises, the others may be in a collective, and destroying an NCCL group would then deadlock. That rank
    exits with the group intact, and the launcher terminates the others.
    """
    is_launched = is_externally_launched()
    world_size = int(os.environ["WORLD_SIZE"]) if is_launched else 1
    if world_size != settings.world_size:
        raise SeqlabError(
            f"{world_size} processes were launched, but trainer.devices={settings.devices} and "
            f"trainer.num_nodes={settings.num_nodes} describe {settings.world_size}. Make them agree."
        )
    if not is_launched or (world_size == 1 and settings.strategy != "ddp"):
        yield
        return
    settings.check_device()
    store, rank, _ = next(dist.rendezvous("env://", timeout=_PROCESS_GROUP_TIMEOUT))
    store.set_timeout(_PROCESS_GROUP_TIMEOUT)
    run_number = store.add(f"joined/{rank}", 1)  # torchrun's store may serve several runs in turn.
    store = dist.PrefixStore(f"run{run_number}", store)
    dist.init_process_group(
        "nccl" if settings.accelerator == "cuda" else "gloo",
        store=dist.PrefixStore("group", store),
        rank=rank,
        world_size=world_size,
        timeout=_PROCESS_GROUP_TIMEOUT,
    )
    console.quiet = not is_global_zero()
    try:
        with collectives.open_channel(store, rank, world_size):
            yield
    except BaseException as error:
        is_agreed_stop = isinstance(error, SignalInterrupt) and not isinstance(error, RankSignalInterrupt)
        if world_size == 1 or is_agreed_stop or error in _broadcast_errors:
            dist.destroy_process_group()
        raise
    else:
        dist.destroy_process_group()
    finally:
        _broadcast_errors.clear()


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0 and broadcast its return value. If it raises `SeqlabError`, raise that on every rank."""
    result: Any = None
    if is_global_zero():
        try:
            result = function()
        except SeqlabError as error:
            result = error
    result = collectives.all_gather(result, may_exit=True)[0]
    if isinstance(result, SeqlabError):
        if dist.is_initialized():
            _broadcast_errors.append(result)
        raise result
    return result


def launch_ranks[T](function: Callable[[], T], settings: TrainerSettings) -> T:
    """Call `function` in one process for each of this node's devices, and return its value on local rank 0."""
    if settings.num_nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
        raise SeqlabError(
            f"With trainer.num_nodes={settings.num_nodes}, set MASTER_ADDR, MASTER_PORT and NODE_RANK, "
            "or use torchrun or srun."
        )
    processes.start_fork_server()
    cluster = LightningEnvironment()
    node_rank = cluster.node_rank() if settings.num_nodes > 1 else 0
    rendezvous = _Rendezvous(cluster.main_address, cluster.main_port, settings.world_size, node_rank)
    first_rank = node_rank * settings.local_world_size
    thread_count = max(1, torch.get_num_threads() // settings.local_world_size)
    # The senders stay open here, so that the receiver of a killed rank is empty and not at the end of its file.
    pipes = [Pipe(duplex=False) for _ in range(settings.local_world_size)]
    rank_processes: list[BaseProcess] = []
    try:
        with handle_stop_signals(partial(_forward_signal, rank_processes)):
            for local_rank, (_, sender) in enumerate(pipes):
                environment = rendezvous.make_environment(local_rank, first_rank + local_rank)
                run_rank = partial(_run_rank, function, sender)
                rank_processes.append(processes.start_process(run_rank, thread_count, environment, signal.SIGKILL))
            _wait_for_ranks(rank_processes)
        exit_codes = [process.exitcode for process in rank_processes]  # None for a rank that is still blocked.
    finally:
        for process in rank_processes:
            process.kill()
            process.join()
    results = [receiver.recv() for receiver, _ in pipes if receiver.poll()]
    failures = [result for result in results if isinstance(result, _Failure)]
    if failures or len(results) < settings.local_world_size:
        raise _find_root_cause(failures, exit_codes, first_rank)
    return results[0]


def _find_root_cause(failures: list[_Failure], exit_codes: list[int | None], first_rank: int) -> Exception:
    """Return the error to report. The others are its consequences, such as a closed connection."""
    for rank, exit_code in enumerate(exit_codes, start=first_rank):
        if exit_code is None or exit_code >= 0:
            continue
        if -exit_code in STOP_SIGNALS:  # The signal arrived before training installed its handler.
            return SignalInterrupt(-exit_code)
        return RankError(f"rank {rank} was killed by {signal.Signals(-exit_code).name}")
    if failures:
        return min(failures, key=lambda failure: failure.timestamp).error
    return RankError(f"The ranks exited without a result, with the statuses {exit_codes}.")


def _forward_signal(rank_processes: list[BaseProcess], signal_number: int) -> None:
    for process in rank_processes:
        if process.pid and process.is_alive():
            os.kill(process.pid, signal_number)


def _wait_for_ranks(rank_processes: list[BaseProcess]) -> None:
    """Wait until all have exited, or for the grace period after one has failed: the rest might block for hours."""
    while True:
        sentinels = [process.sentinel for process in rank_processes if process.is_alive()]
        if not sentinels:
            return
        has_failure = any(process.exitcode for process in rank_processes)
        if not wait(sentinels, timeout=_GRACE_PERIOD_SECONDS if has_failure else None):
            return


def _run_rank(function: Callable[[], object], sender: Connection) -> None:
    """Call `function` in a rank's process, and send its return value or a `_Failure` through `sender`."""
    error_to_send: Exception
    try:
        sender.send(function())
        return
    except (SeqlabError, SignalInterrupt) as error:
        error_to_send = error
    except KeyboardInterrupt:
        error_to_send = SignalInterrupt(signal.SIGINT)
    except Exception as error:
        traceback.print_exc()
        error_to_send = RankError(describe_error(error))
    sender.send(_Failure(error_to_send, time.monotonic()))
    raise SystemExit(1)


def describe_error(error: BaseException) -> str:
    """Return `error` as one line of limited length, with this process's rank if the run has several."""
    description = " ".join(str(error).split())[:_MAX_ERROR_LENGTH]
    if isinstance(error, SeqlabError):
        description = f"Error: {description}"
    elif not isinstance(error, RankError):
        description = f"{type(error).__name__}: {description}"
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ:
        description = f"rank {os.environ['RANK']}: {description}"
    return description
