"""Scoring a study's finished runs again, and scoring external systems."""

import json
import math
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import seqlab
from seqlab.harness.study.evaluations import ScoringPlan
from seqlab.harness.study.plan import StudyPlan
from seqlab.harness.study.spec import read_spec

from helpers import (
    generate_labelled_rows,
    generate_toy_pairs,
    generate_waves,
    get_csv_overrides,
    get_labelled_overrides,
    get_text_overrides,
    get_toy_overrides,
    list_run_directories,
    read_file_tree,
    read_run_json,
    read_wandb_records,
    run_sacrebleu,
    write_labelled,
    write_series,
    write_study,
    write_text,
    write_user_code,
)

pytestmark = pytest.mark.slow

WORD_RATIO = """
from seqlab.tasks.metrics import OutputMetric

@dataclass
class WordRatio(OutputMetric):
    scale: float = 1.0
    value_range = (0, 500)

    def __call__(self, outputs, references):
        return self.scale * len(" ".join(outputs).split()) / sum(len(first.split()) for first, *_ in references)
"""
FAILING_SEARCH = """
import os

class FailingSearch(BeamSearch):
    def adjust(self, log_probs, prefixes):
        assert not os.path.exists("fail"), "injected"
        return log_probs
"""


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))


def write_news():
    """Write a test set with two references, and external.de, which lacks the last word of most lines."""
    sources, references = zip(*generate_toy_pairs(30, seed=5), strict=True)
    write_lines("news.en", sources)
    write_lines("a.de", references)
    write_lines("b.de", [" ".join(reversed(line.split())) for line in references])
    write_lines(
        "external.de", [line.rpartition(" ")[0] if index % 3 else line for index, line in enumerate(references)]
    )


def list_scoring_jobs(*overrides):
    return ScoringPlan(StudyPlan(read_spec("s.yaml", overrides), Path("runs/s"))).list_jobs()


def run_study(command, *arguments):
    status, _, error = command("study", *arguments)
    assert status == 0, error


@pytest.fixture(scope="module")
def paper_study(enter_project):
    """A finished study, to which an evaluation, two external systems, a metric and a table were added later."""
    with enter_project() as run_seqlab:
        training = ["trainer.max_steps=80", "optim.lr=3e-2", "model.width=32"]
        base = get_toy_overrides(write_user_code(WORD_RATIO), *training)
        run_seqlab("study", write_study(base, seeds=[0, 1]), "--jobs", 2)
        study = SimpleNamespace(project=Path.cwd(), trained_files=read_file_tree("runs/s/runs"))
        write_news()
        write_study(
            base,
            seeds=[0, 1],
            evaluations={"news": ["data=parallel", "data.test=[news.en,a.de,b.de]"]},
            outputs={
                "Smith & co": {"news": "external.de"},
                "Copy": {"test": str(list_run_directories()[0] / "predictions/test.txt")},
            },
            metrics={"ratio": {"_target_": "mine.WordRatio", "scale": 100}},
            table=["test/bleu", "news/bleu", "news/ter", "news/chrf++", "parameters"],
            names={"base": "Proposed", "news/bleu": "BLEU on news"},
        )
        study.output = run_seqlab("study", "s.yaml", "wandb.mode=offline", "--jobs", 2).stdout
        study.results = seqlab.results("runs/s")
        return study


@pytest.fixture
def paper(paper_study):
    """Copy the project of `paper_study` to the working directory."""
    shutil.copytree(paper_study.project, ".", dirs_exist_ok=True, symlinks=True)
    return paper_study


def test_added_columns_and_rows_train_nothing(paper):
    assert read_file_tree("runs/s/runs") == paper.trained_files


def test_each_external_system_is_one_row(paper):
    assert list(paper.results.variant) == ["base", "base", "Smith & co", "Copy"]


def test_a_copy_of_the_outputs_of_a_run_gets_its_score(paper):
    assert paper.results["test/bleu"][3] == paper.results["test/bleu"][0]


def test_an_external_system_has_no_score_without_outputs(paper):
    assert np.isnan(paper.results["test/bleu"][2])


def check_news_scores(row, outputs_path):
    expected = run_sacrebleu(["a.de", "b.de"], outputs_path, "-m", "bleu", "chrf", "ter", "--chrf-word-order", "2")
    assert list(row[["news/bleu", "news/chrf++", "news/ter"]]) == pytest.approx(expected, abs=1e-5)
    word_ratio = len(Path(outputs_path).read_text().split()) / len(Path("a.de").read_text().split())
    assert row["news/ratio"] == pytest.approx(100 * word_ratio)


def test_the_scores_of_a_run_match_an_independent_computation(paper):
    run = seqlab.load(list_run_directories()[0], "code")
    write_lines("translations.de", run.translate(Path("news.en").read_text().splitlines()))
    check_news_scores(paper.results.iloc[0], "translations.de")


def test_the_scores_of_an_external_system_match_an_independent_computation(paper):
    check_news_scores(paper.results.iloc[2], "external.de")


def test_the_report_has_the_requested_table(paper):
    markdown = Path("runs/s/report.md").read_text()
    assert "| Model | BLEU | BLEU on news | News TER ↓ | News chrF++ | Params |" in markdown
    assert rf"| Smith \& co | – | **{paper.results['news/bleu'][2]:.1f}\*** |" in markdown
    assert "BLEU on news" in Path("runs/s/report.html").read_text()


def test_the_report_has_the_paired_test_of_an_external_system(paper):
    assert r"| Smith \& co | news/ter | -" in Path("runs/s/report.md").read_text()


def test_the_latex_table_has_the_scores_names_and_signatures(paper):
    table = Path("runs/s/table.tex").read_text()
    assert rf"\textbf{{{paper.results['news/ter'][2]:.1f}}}$^*$" in table
    for expected in ("Proposed &", "2 seeds (0, 1)", "nrefs:2", "nrefs:1"):
        assert expected in table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_the_latex_table_fits_one_column(paper):
    preamble = r"\documentclass[twocolumn]{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{runs/s/table}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "-interaction=batchmode", "paper"], check=True)
    assert "Overfull" not in Path("paper.log").read_text()


def test_the_table_is_logged_to_wandb(paper):
    assert "table.table.json" in json.dumps(read_wandb_records("runs/s"))


def test_the_report_command_prints_what_the_study_printed(paper, command):
    _, output, _ = command("report", "runs/s")
    assert output == paper.output


def test_a_changed_output_file_is_scored_again_and_nothing_else(paper, command):
    old_files = read_file_tree("runs/s/evaluations")
    shutil.copy("a.de", "external.de")
    run_study(command, "s.yaml", "--jobs", 2)
    new_files = read_file_tree("runs/s/evaluations")
    assert old_files.items() < new_files.items()
    assert sum(path.name == "result.json" for path in new_files.keys() - old_files.keys()) == 5
    assert seqlab.results("runs/s")["news/bleu"][2] == pytest.approx(100)


@pytest.fixture(scope="module")
def search_study(enter_project):
    """A study with an axis over a search setting, which is run again with the axis reversed."""
    with enter_project() as run_seqlab:
        write_study(get_toy_overrides("trainer.max_steps=25", "optim.lr=3e-2"), axes={"search.max_length": [8, 3]})
        run_seqlab("study", "s.yaml")
        study = SimpleNamespace(directory=Path("runs/s").absolute(), scores=list(seqlab.results("runs/s")["test/chrf"]))
        study.runs = list(study.directory.glob("runs/*"))
        run_seqlab("study", "s.yaml", "axes.search.max_length=[3,8]")
        return study


def test_an_axis_over_the_search_scores_one_run_with_each_value(search_study):
    (run_directory,) = search_study.runs
    long_score = read_run_json(run_directory)["metrics"]["test/chrf"]
    short_score = seqlab.load(run_directory).evaluate(["search.max_length=3"])["metrics"]["test/chrf"]
    assert long_score != short_score
    assert search_study.scores == [long_score, short_score]


def test_reversing_an_axis_over_the_search_keeps_the_run(search_study):
    assert list(search_study.directory.glob("runs/*")) == search_study.runs
    assert list(seqlab.results(search_study.directory)["test/chrf"]) == search_study.scores[::-1]


@pytest.fixture(scope="module")
def retried_study(enter_project):
    """A study whose evaluation with a user-defined search fails in the first attempt and succeeds in the second."""
    with enter_project() as run_seqlab:
        base = get_toy_overrides(write_user_code(FAILING_SEARCH))
        write_study(base, evaluations={"custom": ["+search._target_=mine.FailingSearch"]})
        Path("fail").touch()
        first_output = run_seqlab("study", "s.yaml", expected_status=1).stdout
        Path("fail").unlink()
        run_seqlab("study", "s.yaml")
        return SimpleNamespace(project=Path.cwd(), first_output=first_output)


def test_a_failed_evaluation_is_reported(retried_study):
    assert "scoring custom failed" in retried_study.first_output


def test_a_failed_evaluation_is_retried(retried_study):
    results = seqlab.results(retried_study.project / "runs/s")
    assert results["custom/chrf"][0] == results["test/chrf"][0]


@pytest.mark.parametrize(
    ("source", "is_reused"),
    [(FAILING_SEARCH + "# A comment.", True), (FAILING_SEARCH.replace("injected", "edited"), False)],
    ids=["comment", "code"],
)
def test_an_evaluation_is_reused_unless_the_code_of_its_search_changed(retried_study, source, is_reused):
    shutil.copytree(retried_study.project, ".", dirs_exist_ok=True)
    (job,) = list_scoring_jobs(write_user_code(source, "edited"))
    assert job.has_result == is_reused


def write_classification_study(external_label):
    """Write a study with an external system that always outputs `external_label`, and return the true labels."""
    write_labelled()
    rows = generate_labelled_rows()[:40]
    write_lines("other.csv", ["text,label", *(f"{text} Again.,{label}" for text, label in rows)])
    write_lines("external.txt", [external_label] * len(rows))
    write_study(
        get_labelled_overrides(),
        evaluations={"other": ["data.test=other.csv"]},
        outputs={"external": {"other": "external.txt"}},
        table=["other/accuracy", "other/f1"],
    )
    return [label for _, label in rows]


def test_classes_from_an_external_system_are_scored_like_those_of_a_run(command):
    labels = write_classification_study("The")
    run_study(command, "s.yaml", "--jobs", 2)
    results = seqlab.results("runs/s")
    run_metrics = seqlab.load(f"runs/s/{results.run[0]}").evaluate(["data.test=other.csv"])["metrics"]
    assert results["other/accuracy"][0] == run_metrics["test/accuracy"]
    precision = labels.count("The") / len(labels)
    assert results.iloc[-1]["other/accuracy"] == pytest.approx(precision)
    assert results.iloc[-1]["other/f1"] == pytest.approx(2 * precision / (1 + precision) / 3)
    assert "n/c" not in Path("runs/s/report.md").read_text()


def test_an_unknown_class_from_an_external_system_is_rejected(command):
    write_classification_study("Thee")
    _, _, error = command("study", "s.yaml")
    assert "'Thee', which is none of" in error


def check_evaluation_of_each_run(command, base, override, metric):
    run_study(command, write_study(base, evaluations={"other": [override]}), "--jobs", 2)
    for _, row in seqlab.results("runs/s").iterrows():
        expected = seqlab.load(f"runs/s/{row.run}").evaluate([override])["metrics"][f"test/{metric}"]
        assert row[f"other/{metric}"] == pytest.approx(expected)
        assert row[f"other/{metric}"] != pytest.approx(row[f"test/{metric}"])


def test_forecasters_are_evaluated_on_another_series(command):
    write_series(**generate_waves())
    write_series("b.csv", **generate_waves(400))
    base = [override for override in get_csv_overrides(model="linear") if not override.startswith("model.")]
    check_evaluation_of_each_run(command, base, "data.path=b.csv", "mse")


def test_language_models_are_evaluated_on_another_text(command):
    write_text()
    write_text("b.txt", 30)
    check_evaluation_of_each_run(command, get_text_overrides(), "data.test=b.txt", "loss")


def test_a_study_collects_the_value_ranges_of_its_task_and_its_metrics():
    write_study(get_toy_overrides(write_user_code(WORD_RATIO)), metrics={"ratio": {"_target_": "mine.WordRatio"}})
    ranges = StudyPlan(read_spec("s.yaml", []), Path("out")).metrics.value_ranges
    assert ranges["ratio"] == (0, 500)
    assert ranges["bleu"] == (0, 100)
    assert ranges["perplexity"] == (1, math.inf)


def test_a_metric_is_computed_again_when_its_input_file_changes():
    code = write_user_code(WORD_RATIO.replace("scale: float = 1.0", "glossary: str"))
    write_lines("external.de", ["Ein Hund."] * 12)
    metrics = {"ratio": {"_target_": "mine.WordRatio", "glossary": "terms.txt"}}
    write_study(get_toy_overrides(code), metrics=metrics, outputs={"external": {"test": "external.de"}})
    write_lines("terms.txt", ["Hund"])
    old_names = {job.paths.name for job in list_scoring_jobs()}
    write_lines("terms.txt", ["Katze"])
    assert [job.label for job in list_scoring_jobs() if job.paths.name not in old_names] == ["external, test, ratio"]
