"""Reports of real runs: what training stores is what the report reads."""

import contextlib
import io
import re
import shutil
import sys
from pathlib import Path

import pytest
import sacrebleu
import torch

from seqlab.data.stream import TrainingBatches
from seqlab.data.text import read_lines
from seqlab.harness.cli import main
from seqlab.harness.report.figures import collect_gradient_curves
from seqlab.harness.report.report import Report
from seqlab.harness.study.records import JobFilePaths, RunRecord, StudyRecord

from helpers import get_toy_overrides, load_experiment, write_study
from study_records import STUDY_DIRECTORY, get_table, make_variant_record, store_study

pytestmark = pytest.mark.slow


def get_base_overrides():
    return get_toy_overrides(
        "model.layers=3", "model.dropout=0.0", "trainer.log_layer_norms=true", "search.max_length=2"
    )


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """Run a study in which `a` and `b` train identically. Its standard output is in stdout.txt."""
    directory = tmp_path_factory.mktemp("trained_study")
    variants = {"a": ["trainer.patience=50"], "b": ["trainer.patience=60"], "adamw": ["optim=adamw"]}
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as stdout:
        patch.chdir(directory)
        patch.setattr(sys, "argv", ["seqlab", "study", write_study(get_base_overrides(), variants=variants)])
        with pytest.raises(SystemExit) as exit_info:
            main()
    assert exit_info.value.code == 0
    (directory / "runs/s/stdout.txt").write_text(stdout.getvalue())
    return directory / "runs/s"


@pytest.mark.parametrize("note", ["changed no logged loss: a; b.", "AdamW 100% against", "ended by the length limit"])
def test_a_study_prints_the_notes_of_its_runs_and_variants(study_directory, note):
    assert note in (study_directory / "stdout.txt").read_text()


@pytest.mark.parametrize(
    "name", ["seeds", "curve_updates", "curve_seconds", "by_length", "gradients_encoder", "gradients_decoder"]
)
def test_a_figure_is_written_as_pdf_and_png(study_directory, name):
    assert Path(study_directory, "figures", f"{name}.pdf").read_bytes().startswith(b"%PDF")
    assert Path(study_directory, "figures", f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_the_plotted_gradient_norms_equal_autograds(study_directory):
    experiment = load_experiment(get_base_overrides())
    data = experiment.data
    task = experiment.build_task()
    examples = TrainingBatches(data, 0).get_example_indices(0)
    loss = task.loss(data.collate(examples)).objective / data.count_items(examples)
    loss.backward()

    analysis = Report(StudyRecord.read(study_directory)).analysis
    for stack, layers in [("encoder", task.encoder.stack.layers), ("decoder", task.decoder.layers)]:
        expected = []
        for layer in layers:
            gradients = [parameter.grad.flatten() for parameter in layer.parameters()]
            expected.append(float(torch.cat(gradients).norm()))
        curve = collect_gradient_curves(analysis, stack)[0]
        assert curve.y[0].tolist() == pytest.approx(expected, rel=1e-4)


def test_the_scores_by_source_length_equal_sacrebleus_on_those_sentences(trained):
    files = JobFilePaths(STUDY_DIRECTORY, "a-0")
    shutil.copytree(trained.path, files.directory.path, ignore=shutil.ignore_patterns("checkpoints"))
    report = Report(store_study([make_variant_record("a", [RunRecord(0, files, None)])]))
    sources = list(read_lines(files.directory.data / "test.source.txt"))
    references = list(read_lines(files.directory.data / "test.reference.txt"))
    outputs = list(read_lines(files.directory.predictions / "test.txt"))

    sentence_count = 0
    for _, length_range, count, score in get_table(report, "By source length").rows:
        min_length, max_length = map(int, re.findall(r"\d+", length_range))
        indices = [index for index, source in enumerate(sources) if min_length <= len(source.split()) <= max_length]
        expected = sacrebleu.corpus_bleu([outputs[i] for i in indices], [[references[i] for i in indices]])
        assert score.split()[0] == f"{expected.score:.1f}"  # A footnote's label may follow the score.
        sentence_count += int(count)
    assert sentence_count == len(sources)
