"""Write a study's directory from fabricated results, with no training."""

import json
from pathlib import Path

from seqlab.harness.report.report import Report
from seqlab.harness.study.records import JobFilePaths, RunRecord, StudyRecord, VariantRecord
from seqlab.utils.files import write_json

from helpers import skip_if_deleted

STUDY_DIRECTORY = Path("study")


def write_result(name, metrics, subdirectory="runs", history=(), item_statistics=None, **fields):
    """Write a finished result.json with these `metrics` and `fields`, and return its `JobFilePaths`."""
    files = JobFilePaths(STUDY_DIRECTORY, name, subdirectory)
    files.directory.path.mkdir(parents=True)
    result = {
        "status": "finished",
        "steps": 10,
        "best_step": 5,
        "parameters": 100,
        "precision": "32-true",
        "counts": {"val": 20, "test": 20},
        "data_digests": {"val": "v", "test": "t"},
        "signatures": {},
        "metrics": metrics,
        "audit": {},
        "overlap": {},
        "notes": [],
    }
    write_json(files.directory.result_path, result | fields)
    if item_statistics:
        files.directory.write_item_statistics(item_statistics)
    if history:
        files.directory.metrics_path.write_text("".join(json.dumps(row) + "\n" for row in history))
    return files


def write_failure(name):
    """Record that the run `name` failed with a ZeroDivisionError, and return its `JobFilePaths`."""
    files = JobFilePaths(STUDY_DIRECTORY, name)
    files.failure_marker_path.parent.mkdir(parents=True, exist_ok=True)
    files.failure_marker_path.write_text("ZeroDivisionError")
    return files


def make_variant_record(name, runs, baseline="a", deterministic=False):
    return VariantRecord(name, {}, {}, baseline, 100, deterministic, None, runs)


def make_variant(name, scores, baseline="a", metric="test/bleu", fields_by_seed=None, **fields):
    """Return a variant with one run for each of `scores`, which is a value of `metric`, "diverged" or "failed".

    `fields` go into every run's result, and `fields_by_seed` maps a seed to further fields.
    """
    runs = []
    for seed, score in enumerate(scores):
        run_name = f"{name.encode().hex()[:40]}-{seed}"
        if score == "failed":
            files = write_failure(run_name)
        else:
            run_fields = {"metrics": {metric: score, "val/bleu": score}} | fields
            if score == "diverged":
                run_fields |= {"status": "diverged", "metrics": {}}
            if fields_by_seed:
                run_fields |= fields_by_seed.get(seed, {})
            files = write_result(run_name, **run_fields)
        runs.append(RunRecord(seed, files, None))
    return make_variant_record(name, runs, baseline)


def store_study(variants, metric="test/bleu", question="Question?", **fields):
    """Write study.json for `variants`, and return the record as it is read back."""
    skip_if_deleted("translation")  # That task defines BLEU's label and decimals.
    study = StudyRecord(
        STUDY_DIRECTORY,
        id="id",
        name="s",
        question=question,
        metric=metric,
        lower_is_better=metric not in ("test/bleu", "test/accuracy"),
        validation_metric="val/bleu",
        command="seqlab study s",
        commit=None,
        uncommitted_changes=False,
        variants=variants,
        **fields,
    )
    study.write()
    return StudyRecord.read(STUDY_DIRECTORY)


def build_report(scores_by_name, metric="test/bleu", **study_fields):
    """Return the report of a study with the scores of `scores_by_name`. The first variant is the baseline."""
    baseline = next(iter(scores_by_name))
    variants = [make_variant(name, scores, baseline, metric) for name, scores in scores_by_name.items()]
    return Report(store_study(variants, metric, **study_fields))


def get_column(table, name):
    return [row[table.header.index(name)] for row in table.rows]


def get_table(report, title):
    return next(table for table in report.tables if table.title == title)
