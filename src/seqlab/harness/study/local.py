"""Run a study's jobs as processes on this machine."""

import os
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.process import BaseProcess

import torch

from seqlab.errors import SeqlabError
from seqlab.harness import processes
from seqlab.harness.run.resume import StalePolicy
from seqlab.harness.study.jobs import OUT_OF_GPU_MEMORY_EXIT_CODE, Job, execute_job
from seqlab.harness.study.launch import JobExit
from seqlab.harness.trainer.settings import TrainerSettings
from seqlab.utils.console import console
from seqlab.utils.hardware import count_usable_cores


@dataclass(eq=False)
class Slot:
    """The thread count and the GPUs of one concurrent job."""

    thread_count: int
    gpu_ids: list[str]
    job: Job | None = None
    process: BaseProcess | None = None
    has_shared_gpu: bool = False  # Whether another job has used the same GPU since `job` started.


def allocate_slots(
    max_slot_count: int, core_count: int, gpu_ids: list[str], cores_per_job: int, gpus_per_job: int, share_gpus: bool
) -> list[Slot]:
    """Divide `core_count` threads evenly among the slots. With `share_gpus`, GPUs are assigned round-robin."""
    if gpus_per_job > len(gpu_ids):
        raise SeqlabError(
            f"A run needs {gpus_per_job} GPU(s), and this machine has {len(gpu_ids)}. Lower trainer.devices."
        )
    slot_count = min(max_slot_count, core_count // cores_per_job)
    gpu_groups: list[list[str]] = [[]]
    if gpus_per_job:
        starts = range(0, len(gpu_ids) - gpus_per_job + 1, gpus_per_job)
        gpu_groups = [gpu_ids[start : start + gpus_per_job] for start in starts]
        if not share_gpus:
            slot_count = min(slot_count, len(gpu_groups))
    slot_count = max(1, slot_count)
    thread_count = max(1, core_count // slot_count)
    return [Slot(thread_count, gpu_groups[index % len(gpu_groups)]) for index in range(slot_count)]


def _get_visible_gpu_ids() -> list[str]:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices:
        return visible_devices.split(",")
    return list(map(str, range(torch.cuda.device_count())))


class LocalLauncher:
    poll_seconds = 0.05

    def __init__(
        self,
        max_parallel_jobs: int,
        trainers: Sequence[TrainerSettings],
        stale_policy: StalePolicy,
        needs_exclusive_gpu: bool,
    ) -> None:
        """Allocate slots that suit all `trainers`.

        Jobs do not share a GPU if the study `needs_exclusive_gpu`, or if any run has a time limit or several ranks.
        """
        cores_per_job = 1
        gpus_per_job = 0
        share_gpus = not needs_exclusive_gpu
        for trainer in trainers:
            if trainer.num_nodes > 1 or isinstance(trainer.devices, list):
                raise SeqlabError(
                    f"A study assigns devices to its runs, but one has trainer.devices={trainer.devices} and "
                    f"trainer.num_nodes={trainer.num_nodes}. Set trainer.devices to a count, select GPUs with "
                    "CUDA_VISIBLE_DEVICES, and use --slurm for several nodes."
                )
            threads_per_rank = trainer.threads if trainer.threads else 1
            cores_per_job = max(cores_per_job, trainer.local_world_size * threads_per_rank)
            if trainer.accelerator == "cuda":
                gpus_per_job = max(gpus_per_job, trainer.local_world_size)
            if trainer.max_time or trainer.world_size > 1:
                share_gpus = False
        core_count = min(count_usable_cores(), torch.get_num_threads())
        self._stale_policy = stale_policy
        self._slots = allocate_slots(
            max_parallel_jobs, core_count, _get_visible_gpu_ids(), cores_per_job, gpus_per_job, share_gpus
        )
        if len(self._slots) < max_parallel_jobs:
            console.print(
                f"This machine has capacity for {len(self._slots)} run(s) at a time, not {max_parallel_jobs}."
            )

    def start_jobs(self, pending_jobs: Sequence[Job]) -> list[Job]:
        free_slots = [slot for slot in self._slots if slot.job is None]
        for slot, job in zip(free_slots, pending_jobs, strict=False):
            slot.job = job
            job.paths.exception_path.unlink(missing_ok=True)
            environment = {}
            if slot.gpu_ids:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpu_ids)
            target = partial(execute_job, job, self._stale_policy)
            slot.process = processes.start_process(target, slot.thread_count, environment, signal.SIGTERM)
        for slot in self._slots:
            if slot.job and any(other.job for other in self._get_colocated_slots(slot)):
                slot.has_shared_gpu = True
        return list(pending_jobs[: len(free_slots)])

    def collect_exits(self) -> list[JobExit]:
        exits = []
        for slot in list(self._slots):
            if slot.job is None or slot.process is None:
                continue
            exit_code = slot.process.exitcode
            if exit_code is None:
                continue
            cause = f"killed by {signal.Signals(-exit_code).name}" if exit_code < 0 else ""
            should_retry = exit_code == OUT_OF_GPU_MEMORY_EXIT_CODE and slot.has_shared_gpu
            if should_retry and self._get_colocated_slots(slot):
                self._slots.remove(slot)  # From now on, this GPU runs one job fewer at a time.
            exits.append(JobExit(slot.job, cause, should_retry))
            slot.job = None
            slot.process = None
            slot.has_shared_gpu = False
        return exits

    def stop_jobs(self, force: bool) -> None:
        for slot in self._slots:
            if slot.process and force:
                slot.process.kill()
            elif slot.process:
                slot.process.terminate()

    def _get_colocated_slots(self, slot: Slot) -> list[Slot]:
        """Return the other slots that have the same GPUs as `slot`."""
        if not slot.gpu_ids:
            return []
        return [other for other in self._slots if other is not slot and other.gpu_ids == slot.gpu_ids]
