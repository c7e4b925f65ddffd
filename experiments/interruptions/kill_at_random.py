"""Kill a Multi30k run at 20 random times, and check that it ends with the weights of an uninterrupted run.

.venv/bin/python experiments/interruptions/kill_at_random.py
"""

import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from seqlab.harness.run.directory import read_metrics_rows
from seqlab.harness.trainer import checkpoints
from seqlab.utils.files import read_json

KILL_COUNT = 20
OVERRIDES = [
    "data=multi30k",
    "data.batch_tokens=500",
    "model.width=64",
    "model.ff_width=128",
    "model.layers=2",
    "trainer.max_steps=300",
    "trainer.val_check_interval=100",
    "trainer.log_every_n_steps=5",
    "trainer.accumulate_grad_batches=2",
    "trainer.average_decay=0.99",
    "trainer.accelerator=cpu",
    "trainer.save_minutes=0.005",  # Frequent, so that some kills interrupt the writing of a checkpoint.
]


def wait_for_start_up(process: subprocess.Popen) -> None:
    """Read the standard error of `process` up to the line that precedes training."""
    line = b""
    for line in process.stderr:
        if line.startswith(b"run "):
            return
    sys.exit(f"The process exited before it could be killed. Its last output: {line.decode()}")


def run_training(run_directory: Path, kill_after_seconds: float | None = None) -> int:
    """Start or resume the run, and return its exit status. `kill_after_seconds` counts from the end of start-up."""
    command = [sys.executable, "-m", "seqlab", "train", *OVERRIDES, f"out={run_directory}"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        if kill_after_seconds is not None:
            wait_for_start_up(process)
            time.sleep(kill_after_seconds)
            process.kill()
        process.communicate()
    return process.returncode


def read_history(run_directory: Path) -> list[dict[str, float]]:
    """Return the rows of metrics.jsonl, without the columns that depend on wall time."""
    rows = []
    for row in read_metrics_rows(run_directory / "metrics.jsonl"):
        rows.append({name: value for name, value in row.items() if "second" not in name})
    return rows


def check_runs_match(actual_directory: Path, expected_directory: Path) -> None:
    for checkpoint in ("checkpoints/last.ckpt", "checkpoints/best.ckpt"):
        actual_weights = checkpoints.load_checkpoint(actual_directory / checkpoint)["state_dict"]
        expected_weights = checkpoints.load_checkpoint(expected_directory / checkpoint)["state_dict"]
        torch.testing.assert_close(actual_weights, expected_weights, atol=0, rtol=0)
    if read_history(actual_directory) != read_history(expected_directory):
        sys.exit("metrics.jsonl differs between the interrupted and the uninterrupted run.")
    actual_metrics = read_json(actual_directory / "result.json")["metrics"]
    expected_metrics = read_json(expected_directory / "result.json")["metrics"]
    if actual_metrics != expected_metrics:
        sys.exit(f"The interrupted run scores {actual_metrics}, but the uninterrupted one scores {expected_metrics}.")


def main() -> None:
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as work_directory:
        uninterrupted_directory = Path(work_directory, "uninterrupted")
        interrupted_directory = Path(work_directory, "interrupted")
        run_training(uninterrupted_directory)
        max_seconds = 2 * read_json(uninterrupted_directory / "result.json")["train_seconds"] / KILL_COUNT
        kill_count = 0
        for _ in range(KILL_COUNT):
            status = run_training(interrupted_directory, kill_after_seconds=rng.uniform(0.2, 1) * max_seconds)
            if status == -signal.SIGKILL:
                kill_count += 1
        run_training(interrupted_directory)

        restarts = read_json(interrupted_directory / "provenance.json")["restarts"]
        resumed_steps = [restart["step"] for restart in restarts]
        print(f"Killed {kill_count} times; resumed from updates {resumed_steps}")
        check_runs_match(interrupted_directory, uninterrupted_directory)
        print("The weights, the history and the scores are identical.")


if __name__ == "__main__":
    main()
