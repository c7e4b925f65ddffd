"""Every note of a run or an evaluation appears with its score, and the report notes what makes a comparison unfair."""

import contextlib
import io

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import seqlab
from seqlab.data.overlap import describe_overlap
from seqlab.harness.report.footnotes import merge_notes
from seqlab.harness.report.report import Report
from seqlab.harness.study.records import Note, RunRecord, TuningRecord

from study_records import (
    build_report,
    get_column,
    get_table,
    make_variant,
    make_variant_record,
    store_study,
    write_result,
)

TRUNCATED = "20 of 20 outputs were ended by the length limit."
TEST_NOTE = f"test: {TRUNCATED}"
EVAL_MODE = "A module trained in eval mode."


def add_evaluation(variant, split, **fields):
    for run in variant.runs:
        files = write_result(f"{run.paths.name}-{split}", {"test/bleu": 5.0 + run.seed}, "evaluations", **fields)
        run.scoring_paths.append((split, files))


def make_search_variant(name, source_variant, **evaluation_fields):
    """Return a variant that shares the first run of `source_variant`, and scores it with another search."""
    variant = make_variant_record(name, [RunRecord(0, source_variant.runs[0].paths, None, [], True)])
    add_evaluation(variant, "test", **evaluation_fields)
    return variant


def build_noted_report(table):
    """Return a report in which only the variant `b` has a note. `table` has the columns of the paper table."""
    return Report(store_study([make_variant("a", [1, 2]), make_variant("b", [3, 4], notes=[TEST_NOTE])], table=table))


@pytest.fixture(scope="module", params=[{}, {"test/bleu": False}], ids=["main table", "paper table"])
def noted_study(request, tmp_path_factory):
    """The directory of the written `build_noted_report`. What it printed is in stdout.txt."""
    directory = tmp_path_factory.mktemp("noted")
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()) as stdout:
        report = build_noted_report(request.param)
        report.write()
        report.show()
    (directory / "study/stdout.txt").write_text(stdout.getvalue())
    return directory / "study"


@pytest.mark.parametrize("file_name", ["stdout.txt", "report.html", "report.md"])
def test_a_note_marks_its_score_and_is_explained_once(noted_study, file_name):
    text = (noted_study / file_name).read_text()
    assert "3.5 ± 0.7 (a)" in text
    assert "1.5 ± 0.7 (a)" not in text
    assert text.count(f"(a) {TEST_NOTE}") == 1


def test_a_note_is_a_footnote_in_latex(noted_study):
    source = (noted_study / "table.tex").read_text()
    rows_by_name = {line.partition(" &")[0]: line for line in source.splitlines()}
    assert r"\textsuperscript{a}" not in rows_by_name["a"]
    assert r"\textsuperscript{a}" in rows_by_name["b"]
    assert rf"\textsuperscript{{a}} {TEST_NOTE}" in source


def test_a_note_is_in_its_runs_rows_of_the_results(noted_study):
    for frame in (pd.read_csv(noted_study / "results.csv"), seqlab.results(noted_study)):
        assert list(frame["notes"].fillna("")) == ["", "", TEST_NOTE, TEST_NOTE]


def test_a_note_is_in_its_variants_row_of_the_summary(noted_study):
    assert list(pd.read_csv(noted_study / "summary.csv")["notes"].fillna("")) == ["", TEST_NOTE]


def test_a_note_is_in_the_rows_for_wandb():
    report = build_noted_report({"test/bleu": False})
    assert [row["notes"] for row in report.get_summary_rows()] == [None, TEST_NOTE]
    assert [row["Notes"] for row in report.get_paper_rows()] == ["", f"(a) {TEST_NOTE}"]


def test_a_study_without_a_paper_table_has_no_paper_rows():
    assert build_noted_report({}).get_paper_rows() == []


def test_the_finding_refers_to_the_notes():
    assert build_noted_report({}).finding.endswith("These scores have notes (a).")


def test_a_note_marks_the_scores_of_its_split_or_all_if_it_has_none():
    variant = make_variant("a", [1, 2], notes=["val: Greedy.", EVAL_MODE, TEST_NOTE])
    add_evaluation(variant, "news", notes=["test: Unseen series.", "The code changed.", EVAL_MODE])
    report = Report(store_study([variant], table=dict.fromkeys(["test/bleu", "val/bleu", "news/bleu"], False)))
    assert report.notes == [
        f"(a) {EVAL_MODE}",
        f"(b) {TEST_NOTE}",
        "(c) val: Greedy.",
        "(d) news: Unseen series.",
        "(e) news: The code changed.",
    ]
    assert report.paper_table.rows == [["a", "1.5 ± 0.7 (a,b)", "1.5 ± 0.7 (a,c)", "5.5 ± 0.7 (a,d,e)"]]
    assert get_column(get_table(report, "Other metrics"), "news/bleu") == ["5.5 ± 0.7 (a,d,e)"]


def test_a_variant_with_another_search_does_not_inherit_the_shared_runs_scores_or_their_notes():
    source_variant = make_variant("a", [1], notes=["test: Of the first search.", "val: Greedy.", EVAL_MODE])
    store_study([source_variant, make_search_variant("b", source_variant, notes=["test: Of the second search."])])
    results = seqlab.results("study")
    assert results["notes"][1] == f"{EVAL_MODE} test: Of the second search."
    assert list(results["val/bleu"].isna()) == [False, True]


def test_notes_that_differ_in_their_numbers_are_merged_with_each_variants_range():
    def make_notes(*counts):
        return {seed: {"notes": [f"test: {count:,} of 2,000 outputs were cut."]} for seed, count in enumerate(counts)}

    first = make_variant("a", [10, 11, 12], fields_by_seed=make_notes(900, 1200, 30))
    second = make_variant("b", [50, 51, 52], fields_by_seed=make_notes(2))
    report = Report(store_study([first, second]))
    assert report.notes == ["(a) test: 2 to 1,200 of 2,000 outputs were cut. (a: 30 to 1,200; b: 2, in 1 of 3 runs)"]
    assert report.summary_frame["notes"][0] == "test: 30 to 1,200 of 2,000 outputs were cut."


@pytest.mark.parametrize(
    "texts",
    [("No example of 1 class: 3.", "No example of 1 class: 7."), ("layer2 froze.", "layer3 froze."), ("1e-3", "1e-5")],
)
def test_numbers_that_are_names_are_not_merged(texts):
    assert merge_notes(Note(None, text) for text in texts) == list(texts)


@given(st.text("0123456789,.-: ae"))
def test_a_repeated_note_keeps_its_text(text):
    assert merge_notes([Note(None, text)] * 2) == [text]


@pytest.mark.parametrize("counts", [{"train": 3}, {"train_times": 3}, {"init": None}])
def test_overlap_is_marked_and_explained_once_for_every_split(counts):
    sentence = f"test: {describe_overlap(counts, 20)}."
    variant = make_variant("a", [1, 2], overlap={"test": counts}, notes=[sentence])
    add_evaluation(variant, "news", overlap={"test": {"val": 5}})
    report = Report(store_study([variant]))
    assert report.notes == [f"‡ {sentence}", f"‡ news: {describe_overlap({'val': 5}, 20)}."]
    assert get_table(report, "Other metrics").rows == [["a", "5.5 ± 0.7‡", "1.5 ± 0.7"]]


def test_a_tuning_score_has_the_marks_of_its_run():
    variant = make_variant("a", [1, 2])
    write_result("low", {"val/bleu": 1.0})
    write_result("high", {"val/bleu": 2.0}, overlap={"val": {"train": 1}}, notes=[f"val: {TRUNCATED}"])
    variant.tuning = TuningRecord([{"lr": "1"}, {"lr": "2"}], [1.0, 2.0], {"lr": "2"}, 0, 0, runs=["low", "high"])
    report = Report(store_study([variant]))
    assert get_column(get_table(report, "Tuning"), "val/bleu") == ["1: 1; 2: 2‡ (a)"]
    assert f"(a) val: {TRUNCATED} (tuning of a: in 1 of 2 runs)" in report.notes


def make_trained_variant(name, training_losses):
    """Return a variant with one seed for each of `training_losses`. All have the same validation loss."""
    fields_by_seed = {}
    for seed, loss in enumerate(training_losses):
        history = [{"step": 5, "train/loss": loss, "train/seconds": len(name)}, {"step": 10, "val/loss": 1.0}]
        fields_by_seed[seed] = {"history": history, "metrics": {"test/bleu": seed, "val/loss": 1.0}}
    return make_variant(name, range(len(training_losses)), fields_by_seed=fields_by_seed)


def test_variants_that_trained_identically_are_named():
    losses = {"a": [1.0, 2.0], "heads=2": [1.0, 2.5], "heads=4": [1.0, 2.5], "other": [1.0 + 1e-7, 2.0]}
    report = Report(store_study([make_trained_variant(name, values) for name, values in losses.items()]))
    (note,) = report.notes
    assert note.startswith("(a) These variants trained identically")
    assert note.endswith(": heads=2; heads=4.")
    assert [cell.endswith("(a)") for cell in get_column(report.main_table, "test/bleu")] == [False, True, True, False]
    assert "trained identically" in report.latex_source


def test_variants_that_share_a_run_are_not_reported_as_identical():
    source_variant = make_trained_variant("a", [1.0])
    assert Report(store_study([source_variant, make_search_variant("b", source_variant)])).notes == []


def test_a_large_difference_in_optimizer_shares_is_noted():
    variants = [
        make_variant("a", [1], optimizer_shares={"Muon": 0.8, "AdamW": 0.2}),
        make_variant("near", [2], optimizer_shares={"Muon": 0.75, "AdamW": 0.25}),
        make_variant("experts", [3], optimizer_shares={"Muon": 0.3, "AdamW": 0.7}),
        make_variant("unrecorded", [4]),
    ]
    report = Report(store_study(variants))
    (note,) = report.notes
    assert note.endswith("AdamW 70% and Muon 30% against AdamW 20% and Muon 80%.")
    assert get_column(report.main_table, "test/bleu") == ["1.0", "2.0", "3.0 (a)", "4.0"]


@pytest.mark.parametrize(
    ("changed_fields", "expected"),
    [
        ({"parameters": 200}, "The parameter count of b (2.00×)"),
        ({"train_seconds": 30}, "The training time of b (3.00×)"),
        ({"best_step": 10}, "Runs of b were still improving"),
    ],
)
def test_an_unfair_comparison_is_noted(changed_fields, expected):
    fields = {"train_seconds": 10, "history": [{"step": 5, "val/bleu": 10.0}, {"step": 10, "val/bleu": 11.0}]}
    variants = [make_variant("a", [1], **fields), make_variant("b", [2], **(fields | changed_fields))]
    (note,) = Report(store_study(variants)).notes
    assert note.startswith(expected)


def test_only_an_unclear_difference_gets_a_note_on_the_required_seeds():
    (note,) = build_report({"a": [20, 21, 22], "b": [21, 22, 23], "c": [40, 41, 42]}).notes
    assert note.startswith("b: at the observed deviations")
    # By the noncentral t distribution, a difference of one standard deviation takes 21 seeds at this level.
    assert "The observed 1.0 would need 21 seeds" in note


def build_tuned_report(scores, selected_index, stale_count=0):
    """Return the report of one variant that was tuned over lr=1, lr=2 and so on, with these validation `scores`."""
    variant = make_variant("a", [1, 2])
    points = [{"lr": str(index + 1)} for index in range(len(scores))]
    variant.tuning = TuningRecord(points, scores, points[selected_index], 0, stale_count)
    return Report(store_study([variant]))


def test_the_tuning_table_marks_a_selection_from_stale_runs():
    report = build_tuned_report([1.0, 3.0, 2.0], selected_index=1, stale_count=1)
    assert get_column(get_table(report, "Tuning"), "chosen") == ["lr=2†"]


def test_a_tie_for_the_best_tuning_score_is_noted():
    (note,) = build_tuned_report([None, 0.0, 0.0], selected_index=1).notes
    assert note.startswith("a: the tuning candidates lr=2; lr=3 tie with a validation score of 0.")


def test_a_tie_below_the_best_tuning_score_is_not_noted():
    assert build_tuned_report([0.0, 1.0, 0.0], selected_index=1).notes == []
