"""A report's finding, tables and files, for fabricated results."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import seqlab
from seqlab.harness.report.report import Report
from seqlab.harness.run.provenance import Staleness
from seqlab.harness.study.records import RunRecord

from study_records import (
    build_report,
    get_column,
    make_variant,
    make_variant_record,
    store_study,
    write_result,
)

SPECIAL_NAMES = ["=1+1", "<b>x</b>", "50%_a&b", "../x", r"[a] | $\frac$ ^~#{ é α 中"]


@pytest.mark.parametrize(
    ("scores", "metric", "expected"),
    [
        ({"a": [1, 1.1, 1.2], "b": [5, 5.1, 5.2]}, "test/bleu", "b (+4.0) is better than the baseline (a)"),
        ({"a": [1, 1.1, 1.2], "b": [5, 5.1, 5.2]}, "test/loss", "b (+4.000) is worse than"),
        ({"a": [1e-8, 1.1e-8], "b": [5e-8, 5.1e-8]}, "test/mse_units", "b (+0.00000004000) is worse"),
        ({"a": [1, 5, 9], "b": [2, 6, 9]}, "test/bleu", "is not clearly different"),
        ({"a": [1], "b": [90]}, "test/bleu", "Nothing is claimed for b: one seed"),
        ({"a": ["failed"], "b": ["diverged"]}, "test/bleu", "No run has finished"),
        ({"a": ["diverged"], "b": [1, 2]}, "test/bleu", "the baseline has no score"),
        ({"a": [1, 2]}, "test/bleu", "nothing to compare"),
    ],
)
def test_the_finding_claims_only_what_the_scores_support(scores, metric, expected):
    assert expected in build_report(scores, metric).finding


def test_each_variant_may_have_a_different_baseline():
    variants = [make_variant("a", [1, 2]), make_variant("b", [11, 12]), make_variant("c", [14, 15], baseline="b")]
    table = Report(store_study(variants)).main_table
    assert get_column(table, "baseline") == ["", "a", "b"]
    assert get_column(table, "difference") == ["baseline", "+10.0", "+3.0"]


@pytest.mark.parametrize("other_fields", [{"data_digests": {"test": "other"}}, {"signatures": {"test/bleu": "other"}}])
class TestScoresOnOtherDataOrWithAnotherSignature:
    def test_are_excluded_from_the_mean(self, other_fields):
        report = Report(store_study([make_variant("a", [1, 2, 90], fields_by_seed={2: other_fields})]))
        assert report.analysis.summaries[0].get_sample().values == [1, 2]
        assert get_column(report.main_table, "runs") == ["2 of 3 (1 on other data)"]

    def test_are_not_compared(self, other_fields):
        fields = {"metric": "test/bleu", "item_statistics": {"bleu": np.ones((20, 10))}}
        variants = [make_variant("a", [1, 2], **fields), make_variant("b", [50, 51], **fields, **other_fields)]
        report = Report(store_study(variants))
        summary = report.analysis.summaries_by_name["b"]
        assert summary.seed_test is None
        assert summary.item_test is None
        assert get_column(report.main_table, "difference") == ["baseline", "not comparable"]


def test_an_interval_stays_within_the_metrics_range():
    report = build_report({"a": [0.97, 1.0, 1.0], "b": [0.1, 0.9]}, "test/accuracy")
    assert get_column(report.main_table, "95% interval") == ["[0.9470, 1.0000]", "[0.0000, 1.0000]"]
    assert report.summary_frame["high"].max() == 1


def test_an_interval_is_clipped_to_the_range_that_the_study_stores():
    report = build_report({"a": [1, 9]}, metric_ranges={"bleu": (-2, np.inf)})
    assert report.analysis.summaries[0].get_sample().interval == pytest.approx((-2, 5 + 4 * 12.7062))


def test_an_unbounded_range_is_stored_as_valid_json():
    store_study([make_variant("a", [1])], metric_ranges={"bleu": (-2, np.inf)})
    assert "Infinity" not in Path("study/study.json").read_text()


def test_close_scores_get_enough_decimals_to_differ():
    report = build_report({"a": [30.0, 30.002], "b": [30.03, 30.032], "c": [29.9999, 30.0019], "d": [30.0, 30.002]})
    assert get_column(report.main_table, "difference") == ["baseline", "+0.030", "-0.0001", "0.000"]
    assert "b (+0.030)" in report.finding


@pytest.mark.parametrize(
    ("score", "has_item_statistics", "expected"), [(31, True, "unclear"), (40, True, "better"), (40, False, None)]
)
def test_an_external_system_must_differ_from_single_seeds_and_in_the_bootstrap(score, has_item_statistics, expected):
    def make_fields(value):
        fields = {"metrics": {"test/words": value}}
        if has_item_statistics:
            fields["item_statistics"] = {"words": np.tile([value, 1.0], (20, 1))}
        return fields

    baseline_scores = [29, 31] * 5
    baseline = make_variant("a", baseline_scores, fields_by_seed=dict(enumerate(map(make_fields, baseline_scores))))
    evaluation = write_result("external", subdirectory="evaluations", **make_fields(score))
    external = make_variant_record("external", [RunRecord(0, None, None, [("test", evaluation)])], deterministic=True)
    external.is_external = True
    report = Report(store_study([baseline, external], table={"test/words": False}))
    analysis = report.analyses_by_column["test/words"]
    assert analysis.get_verdict(analysis.summaries_by_name["external"]) == expected


def test_every_mean_that_is_printed_like_the_best_is_bold():
    table = build_report({"a": [30.04], "b": [29.96], "c": [29.94]}, table={"test/bleu": False}).paper_table
    assert get_column(table, "BLEU") == ["30.0", "30.0", "29.9"]
    assert table.bold_cells == {(0, 1), (1, 1)}
    assert "does not imply significance" in table.caption


def test_the_paper_table_says_which_runs_a_mean_omits():
    report = build_report({"a": [1, 2, "diverged"]}, table={"test/bleu": False})
    assert "Runs of a: 2 of 3 (1 diverged)." in report.latex_source


def test_a_report_without_a_finished_run_is_still_written():
    build_report({"a": ["failed"]}).write()
    assert "No run has finished" in Path("study/report.html").read_text()


@pytest.fixture(scope="module")
def incomplete_study(tmp_path_factory):
    """The directory of a study with failed and diverged runs, and its written report."""
    directory = tmp_path_factory.mktemp("incomplete")
    with contextlib.chdir(directory):
        build_report({"a": [20, 22, 24, "failed"], "b": [30, "diverged", 31, 32], "c": ["diverged"]}).write()
    return directory / "study"


def test_the_main_table_counts_failed_and_diverged_runs(incomplete_study):
    text = (incomplete_study / "report.md").read_text()
    assert re.search(r"\| a \| 22\.0 ± 2\.0 \|.*\| 3 of 4 \(1 failed\) \|", text)
    assert "3 of 4 (1 diverged)" in text
    assert "0 of 1 (1 diverged)" in text


def test_the_report_gives_the_cause_of_a_failure(incomplete_study):
    assert "a, seed 3 failed: ZeroDivisionError" in (incomplete_study / "report.md").read_text()


def test_the_finding_warns_that_means_omit_diverged_runs(incomplete_study):
    assert "Means leave out diverged runs" in (incomplete_study / "report.md").read_text()


def test_the_summary_has_the_statistics_of_the_finished_runs(incomplete_study):
    summary = pd.read_csv(incomplete_study / "summary.csv").set_index("variant")
    assert summary.loc["a", ["n", "mean", "std", "failed"]].to_dict() == {"n": 3, "mean": 22, "std": 2, "failed": 1}
    assert summary.loc["b", "difference"] == 9
    assert summary.loc["b", "verdict"] == "better"


def test_the_results_have_a_row_for_every_run(incomplete_study):
    assert len(pd.read_csv(incomplete_study / "results.csv")) == 9
    assert len(seqlab.results(incomplete_study)) == 9


def test_the_html_page_needs_no_other_file(incomplete_study):
    page = (incomplete_study / "report.html").read_text()
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


@pytest.fixture(scope="module")
def special_names_study(tmp_path_factory):
    """The directory of a study whose names and question contain markup, and its written report."""
    directory = tmp_path_factory.mktemp("special_names")
    with contextlib.chdir(directory):
        build_report(dict.fromkeys(SPECIAL_NAMES, (1, 2)), question="<i>Q</i>?").write()
    return directory / "study"


def test_a_name_is_not_a_formula_in_a_csv_file(special_names_study):
    assert list(pd.read_csv(special_names_study / "summary.csv")["variant"]) == ["'=1+1", *SPECIAL_NAMES[1:]]


def test_a_name_is_unchanged_in_the_results_frame(special_names_study):
    assert list(seqlab.results(special_names_study)["variant"].unique()) == SPECIAL_NAMES


def test_a_name_and_the_question_are_escaped_in_html(special_names_study):
    page = (special_names_study / "report.html").read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page
    assert "<b>" not in page
    assert "<i>" not in page


def test_a_name_is_escaped_in_markdown(special_names_study):
    assert r"| \<b>x\</b> |" in (special_names_study / "report.md").read_text()


def test_a_name_is_escaped_in_latex(special_names_study):
    assert r"50\%\_a\&b &" in (special_names_study / "table.tex").read_text()


@pytest.fixture
def written_report():
    """A written report, with the one figure "seeds"."""
    report = build_report({"a": [1, 2]})
    report.write()
    return report


def test_an_export_raises_rather_than_overwrite_a_users_file(written_report):
    Path("paper").mkdir()
    Path("paper/table.tex").write_text("user's")
    with pytest.raises(seqlab.SeqlabError, match=r"table\.tex exists, and is not from an earlier export"):
        written_report.export(Path("paper"))
    assert Path("paper/table.tex").read_text() == "user's"


def test_an_export_into_a_studys_directory_raises(written_report):
    with pytest.raises(seqlab.SeqlabError, match=r"study\.json exists, and is not from an earlier export"):
        written_report.export(Path("study"))


def test_an_export_deletes_the_figures_of_an_earlier_one_and_no_others(written_report):
    Path("paper/figures").mkdir(parents=True)
    Path("paper/figures/user.png").write_text("user's")
    written_report.export(Path("paper"))
    assert Path("paper/figures/seeds.pdf").exists()

    page_path = Path("study/report.md")
    page_path.write_text(re.sub(r"<img .*>", "", page_path.read_text()))
    written_report.export(Path("paper"))
    assert not Path("paper/figures/seeds.pdf").exists()
    assert Path("paper/figures/user.png").read_text() == "user's"


@pytest.mark.parametrize(
    ("description", "expected_values"),
    [
        (str(Staleness(settings=[], data=["test"], code=[])), [1, 2]),
        ("other data (test); other code (model.py)", [1, 2]),  # As existing study.json files have it.
        (str(Staleness(settings=["lr: 1 -> 2"], data=[], code=["data.py"])), [1, 2, 90]),
    ],
)
def test_with_data_for_each_seed_only_a_run_with_stale_data_is_excluded(description, expected_values):
    fields_by_seed = {seed: {"data_digests": {"test": str(seed)}} for seed in range(3)}
    variant = make_variant("a", [1, 2, 90], fields_by_seed=fields_by_seed)
    variant.data_follows_seed = True
    variant.runs[2].staleness_description = description
    assert Report(store_study([variant])).analysis.summaries[0].get_sample().values == expected_values
