"""Show the progress of training: as a bar on a terminal, and otherwise as plain lines."""

import time
from datetime import timedelta
from typing import Any

from lightning import Callback, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from seqlab.training.lightning_internals import is_update_boundary
from seqlab.utils.console import console, escape_control_characters

_MAX_SAMPLE_LENGTH = 200


class ProgressDisplay(Callback):
    """Shows progress in updates. Lightning's bars count the batches of an epoch, and redraw on standard output."""

    def __init__(self, unit: str) -> None:
        self.unit = unit
        self.metrics_text = ""
        self.bar = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            disable=not console.is_terminal,
            refresh_per_second=2,
        )

    def on_train_start(self, trainer: Trainer, task: Any) -> None:
        self.start_time = time.monotonic()
        self.first_step = trainer.global_step
        self.bar_task_id = self.bar.add_task("", total=trainer.max_steps, completed=trainer.global_step)
        self.bar.start()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if not is_update_boundary(trainer):
            return
        step = trainer.global_step
        is_logged = step % trainer.log_every_n_steps == 0
        if is_logged:
            loss = trainer.callback_metrics.get("train/loss", 0)
            throughput = trainer.callback_metrics.get("train/items_per_second", 0)
            self.metrics_text = f"loss {loss:.4g}  {throughput:,.0f} {self.unit}/s  "
        seconds_per_step = (time.monotonic() - self.start_time) / (step - self.first_step)
        remaining_time = timedelta(seconds=round(seconds_per_step * (trainer.max_steps - step)))
        description = f"{self.metrics_text}{remaining_time} left"
        self.bar.update(self.bar_task_id, completed=step, description=description)
        if is_logged and self.bar.disable:
            console.print(f"update {step}/{trainer.max_steps}  {description}")

    def on_validation_end(self, trainer: Any, task: Any) -> None:
        scores = "  ".join(f"val/{name} {value:.4g}" for name, value in task.scores.metrics.items())
        console.print(f"update {trainer.global_step}  {scores}", style="bold")
        for sample in trainer.datamodule.samples("val", task.scores.predictions):
            for name, text in sample.items():
                style = None if name == "output" else "dim"
                console.print(f"  {name:<10}{escape_control_characters(text[:_MAX_SAMPLE_LENGTH])}", style=style)

    def on_train_end(self, *_: Any) -> None:
        if not self.bar.disable:
            self.bar.stop()

    on_exception = on_train_end  # type: ignore[assignment]
