"""Measure a study's overhead: the seconds for each additional run, and for a report over 200 runs.

.venv/bin/python experiments/speed/studies.py
"""

import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from seqlab.harness.study.records import JobFilePaths, RunRecord, StudyRecord

# One update of a tiny model, with W&B enabled.
STUDY = "base: [model.width=8, model.layers=1, model.ff_width=8, trainer.max_steps=1, search.max_length=2]"
VARIANT_COUNT = 40
SEED_COUNT = 5


def measure_command_seconds(*arguments: object) -> float:
    """Return the wall time of `seqlab ARGUMENTS`."""
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "seqlab", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def replicate_run(study_directory: Path) -> None:
    """Turn a study of one run into VARIANT_COUNT variants with SEED_COUNT seeds each, by copying that run."""
    study = StudyRecord.read(study_directory)
    (original_variant,) = study.variants
    (original_run,) = original_variant.runs
    variants = []
    for index in range(VARIANT_COUNT):
        runs = []
        for seed in range(SEED_COUNT):
            run = RunRecord(seed, JobFilePaths(study.directory, f"copy{index}-{seed}"), None)
            shutil.copytree(original_run.directory.path, run.directory.path, symlinks=True)
            runs.append(run)
        variants.append(replace(original_variant, name=f"variant {index}", baseline="variant 0", runs=runs))
    replace(study, variants=variants).write()


def main(work_directory: Path) -> None:
    study_path = work_directory / "study.yaml"
    study_path.write_text(STUDY)
    # The report's study has a test set as large as Multi30k's.
    report_directory = work_directory / "model"
    measure_command_seconds("study", study_path, "seeds=[0]", "data.scored_pairs=1000", "--out", report_directory)

    arguments = ["study", study_path, "data.scored_pairs=10", "--out"]
    one_run_seconds = measure_command_seconds(*arguments, work_directory / "one", "seeds=[0]")
    seven_run_seconds = measure_command_seconds(*arguments, work_directory / "seven", "seeds=[0,1,2,3,4,5,6]")
    seconds_per_run = (seven_run_seconds - one_run_seconds) / 6
    print(f"A study of one empty run takes {one_run_seconds:.1f} s, and each further run {seconds_per_run:.1f} s.")

    replicate_run(report_directory)
    report_seconds = measure_command_seconds("report", report_directory)
    print(f"A report over {VARIANT_COUNT} variants by {SEED_COUNT} seeds takes {report_seconds:.1f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
