"""Measure the time and peak memory from the command to the first update, for data sets of increasing size.

    .venv/bin/python experiments/speed/large_data.py [text] [series]

The text is Multi30k repeated, with every line made distinct. The series is a CSV file of 20 columns.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measure import read_status_kibibytes

from seqlab.harness.config.compose import compose
from seqlab.harness.run.experiment import Experiment

OVERRIDES = ["model.width=64", "model.ff_width=128", "model.layers=1", "trainer.log_every_n_steps=1"]


def wait_for_first_update(process: subprocess.Popen) -> None:
    """Read the standard error of `process` until it logs update 1. Exit with its output if it ends before that."""
    output = b""
    for line in process.stderr:
        if b"update 1/" in line:
            return
        output += line
    sys.exit(output.decode())


def measure_start_up(work_directory: Path, *overrides: str) -> str:
    """Start a run with its cache in `work_directory`, and describe its time and peak memory up to the first update."""
    run_directory = tempfile.mkdtemp(dir=work_directory)
    command = [sys.executable, "-m", "seqlab", "train", *OVERRIDES, f"out={run_directory}", *overrides]
    environment = os.environ | {"SEQLAB_CACHE": str(work_directory)}
    start = time.perf_counter()
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE) as process:
        wait_for_first_update(process)
        seconds = time.perf_counter() - start
        peak_kibibytes = read_status_kibibytes(process.pid, "VmHWM")
        process.terminate()
        process.communicate()
    return f"{seconds:.1f} s, {peak_kibibytes / 2**20:.2f} GB"


def write_repeated_lines(path: Path, lines: tuple[str, ...], line_count: int) -> None:
    """Write `line_count` lines by cycling through `lines`, each with its index appended."""
    with path.open("w", encoding="utf-8") as file:
        for index in range(line_count):
            file.write(f"{lines[index % len(lines)]} {index}\n")


def measure_text(work_directory: Path) -> None:
    sources, targets = zip(*Experiment(compose(["data=multi30k"])).data.read("train"), strict=True)
    source_path = work_directory / "source"
    target_path = work_directory / "target"
    overrides = ["data=parallel", f"data.train=[{source_path},{target_path}]"]
    for copy_count in (1, 10, 150):
        pair_count = copy_count * len(sources)
        write_repeated_lines(source_path, sources, pair_count)
        write_repeated_lines(target_path, targets, pair_count)
        cold_start = measure_start_up(work_directory, *overrides)
        cached_start = measure_start_up(work_directory, *overrides)
        print(f"{pair_count:,} pairs: first run {cold_start}; second {cached_start}")


def measure_series(work_directory: Path) -> None:
    csv_path = work_directory / "series.csv"
    for row_count in (100_000, 1_000_000):
        values = np.random.default_rng(0).normal(size=(row_count, 20)).cumsum(axis=0).round(3)
        times = pd.date_range("2020-01-01", periods=row_count, freq="min", name="time")
        pd.DataFrame(values, times).add_prefix("sensor ").to_csv(csv_path)
        print(f"{row_count:,} rows: {measure_start_up(work_directory, 'data=csv', f'data.path={csv_path}')}")


BENCHMARKS = {"text": measure_text, "series": measure_series}


def main(names: list[str]) -> None:
    if not names:
        names = list(BENCHMARKS)
    for name in names:
        with tempfile.TemporaryDirectory() as work_directory:
            BENCHMARKS[name](Path(work_directory))


if __name__ == "__main__":
    main(sys.argv[1:])
