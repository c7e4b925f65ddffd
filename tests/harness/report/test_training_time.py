"""train_seconds as a study's metric, as a column of its table, and in the cost table."""

import pytest

from seqlab.harness.report.report import Report
from seqlab.harness.run.directory import RunDirectory
from seqlab.utils.files import read_json, write_json

from study_records import get_column, get_table, make_variant, store_study

TABLE = {"test/bleu": False, "train_seconds": True}


def make_timed_variant(name, seconds_by_seed):
    fields_by_seed = {seed: {"train_seconds": seconds} for seed, seconds in enumerate(seconds_by_seed)}
    return make_variant(name, range(len(seconds_by_seed)), fields_by_seed=fields_by_seed)


@pytest.fixture(params=["train_seconds", "test/bleu"])
def stale_report(request):
    """A report in which `b` is twice as fast as the baseline, and has a stale run."""
    baseline = make_timed_variant("a", [199_000, 200_000, 201_000])
    variant = make_timed_variant("b", [99_000, 100_000, 101_000])
    variant.runs[0].staleness_description = "other code (model.py)"
    return Report(store_study([baseline, variant], request.param, table=TABLE))


def test_the_paper_table_shows_seconds_like_a_metric(stale_report):
    assert get_column(stale_report.paper_table, "Seconds ↓") == ["200000 ± 1000", "100000 ± 1000*†"]
    assert (1, 2) in stale_report.paper_table.bold_cells


def test_the_cost_table_marks_a_stale_time(stale_report):
    assert get_column(get_table(stale_report, "Parameters and cost"), "training seconds") == ["200,000", "100,000†"]


@pytest.fixture
def build_threaded_report(monkeypatch):
    """Return a function that builds a report of two variants from the thread count of each start of their runs."""
    monkeypatch.setattr(RunDirectory, "read_provenance", lambda directory: read_json(directory.provenance_path))

    def build(baseline_counts, variant_counts, **study_fields):
        variants = [make_timed_variant("a", [10, 11]), make_timed_variant("b", [12, 13])]
        for variant, counts in zip(variants, (baseline_counts, variant_counts), strict=True):
            first_start, *restarts = [{"trainer": {"threads": count}} for count in counts]
            for run in variant.runs:
                write_json(run.directory.provenance_path, first_start | {"restarts": restarts})
        return Report(store_study(variants, **study_fields))

    return build


def test_different_thread_counts_mark_the_metric(build_threaded_report):
    report = build_threaded_report([8], [2], metric="train_seconds")
    assert get_column(report.main_table, "train_seconds") == ["10.50 ± 0.71 (a)", "12.50 ± 0.71 (a)"]
    assert report.notes[0].startswith("(a) train_seconds: Timed with 2 to 8 thread(s).")
    assert report.notes[0].endswith("(a: 8; b: 2)")


def test_different_thread_counts_mark_only_the_time_column(build_threaded_report):
    report = build_threaded_report([8], [2], table=TABLE)
    assert report.paper_table.rows[0] == ["a", "0.5 ± 0.7", "10.50 ± 0.71 (a)"]
    assert "Timed with 2 to 8 thread(s)." in report.latex_source


def test_a_restart_with_another_thread_count_is_noted(build_threaded_report):
    assert build_threaded_report([8], [8, 2], table=TABLE).notes[0].endswith("(a: 8; b: 2 to 8)")


def test_equal_thread_counts_are_not_noted(build_threaded_report):
    assert build_threaded_report([8], [8], table=TABLE).analysis.footnotes == []


def test_thread_counts_are_not_noted_if_the_study_does_not_report_time(build_threaded_report):
    assert build_threaded_report([8], [2]).analysis.footnotes == []
