"""A user's task, into which tests inject failures through environment variables."""

import json
import math
import multiprocessing
import os
import resource
import signal
import time
from pathlib import Path

import torch

from seqlab.tasks.base import Loss
from seqlab.tasks.translation import Translation


def get_injection(variable, step):
    """Return ARGUMENT if the environment `variable` has the value "`step` ARGUMENT", and else None."""
    injection_step, _, argument = os.environ.get(variable, "").partition(" ")
    return argument if injection_step == str(step) else None


class Probe(Translation):
    def training_step(self, batch, batch_idx):
        update = self.global_step + 1
        self.inject_failures(update)
        output = super().training_step(batch, batch_idx)
        trace_directory = os.environ.get("PROBE_TRACE")
        if trace_directory:
            record = {"update": update, "targets": batch.target.tolist(), "random": torch.rand(()).item()}
            with Path(trace_directory, f"rank{self.global_rank}.jsonl").open("a") as file:
                print(json.dumps(record), file=file)
        self.log("train/probe", float(update), batch_size=1)
        return output

    def inject_failures(self, update):
        signal_injection = get_injection("PROBE_SIGNAL", update)
        if signal_injection and self.global_rank == self.trainer.world_size - 1:
            signal_name, _, target = signal_injection.partition(" ")
            pid = multiprocessing.parent_process().pid if target == "launcher" else os.getpid()
            os.kill(pid, signal.Signals[signal_name])
        barrier_file = get_injection("PROBE_WAIT", update)
        if barrier_file:
            Path(f"{barrier_file}.{os.getpid()}").touch()
            while not Path(barrier_file).exists():
                time.sleep(0.02)
        if get_injection("PROBE_DISK_FULL", update):
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        if get_injection("PROBE_MEMORY", update):
            torch.empty(2**55, device=self.device)
        crash_file = Path(f".crash-{self.optimization.lr}")  # Hidden, so that it is not recorded as an input.
        if crash_file.exists() and crash_file.read_text() == str(self.hparams.seed):
            raise ZeroDivisionError("planted")

    def loss(self, batch):
        loss = super().loss(batch)
        if self.training and get_injection("PROBE_NAN", self.global_step + 1):
            return Loss(loss.objective * math.nan, loss.reported * math.nan)
        return loss

    def score(self, batch):
        super().score(batch)
        if os.environ.get("PROBE_TRACE"):
            self.log("pieces", batch.source_layout.lengths.float().mean(), batch_size=len(batch.pairs))
            self.log("sentences", float(len(batch.pairs)), reduce_fx="sum")

    def finish_scoring(self):
        scores = super().finish_scoring()
        losses_by_step = os.environ.get("PROBE_LOSSES")
        if losses_by_step and not self.trainer.testing:
            scores.metrics["loss"] = json.loads(losses_by_step)[str(self.global_step)]
        signal_injection = get_injection("PROBE_SIGNAL_SCORING", self.global_step)
        if signal_injection and self.trainer.testing == ("test" in signal_injection):
            os.kill(os.getpid(), signal.Signals[signal_injection.split()[0]])
        return scores

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        gradient_path = os.environ.get("PROBE_GRADIENT")
        if gradient_path and self.global_step == 0 and self.global_rank == 0:
            torch.save({name: parameter.grad for name, parameter in self.named_parameters()}, gradient_path)
