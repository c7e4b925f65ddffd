"""Translation in the harness: the commands `translate` and `score`, a part of reports, and alignment plots for W&B.

Every command executes this file, so nothing at module level may use a name from `__lazy_modules__`.
"""

__lazy_modules__ = [
    "lightning",
    "lightning.pytorch.callbacks",
    "numpy",
    "torch",
    "seqlab.data.table",
    "seqlab.data.text",
    "seqlab.harness.report.analysis",
    "seqlab.harness.report.findings",
    "seqlab.harness.report.statistics",
    "seqlab.harness.report.tables",
    "seqlab.harness.run.wandb_logger",
    "seqlab.inspection.example",
    "seqlab.inspection.page",
    "seqlab.tasks.base",
    "seqlab.tasks.translation.metrics",
    "seqlab.tasks.translation.pairs",
    "seqlab.tasks.translation.task",
]

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import batched, chain, tee
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import torch
import typer
from lightning import Callback
from lightning.pytorch.callbacks import LambdaCallback

from seqlab.data.table import TableSettings
from seqlab.data.text import read_lines
from seqlab.harness.commands import CodeDirectoryOption, load_run_for_inference, read_input_lines, write_lines
from seqlab.harness.report.analysis import Analysis, VariantSummary
from seqlab.harness.report.findings import format_marks
from seqlab.harness.report.plugins import Curve, LineFigure, OutputExample, ReportPlugin
from seqlab.harness.report.statistics import Array, CorpusMetric, Sample, run_welch_test
from seqlab.harness.report.tables import (
    DIFFERENCE_INTERVAL_HEADER,
    INTERVAL_HEADER,
    ReportTable,
    format_difference,
    format_interval,
    format_mean_and_std,
)
from seqlab.harness.run.wandb_logger import RunLogger
from seqlab.inspection.example import MAX_TOKEN_COUNT
from seqlab.inspection.page import Inspection
from seqlab.tasks.base import Task
from seqlab.tasks.translation.metrics import SacreBleuScorer
from seqlab.tasks.translation.pairs import PairReader
from seqlab.tasks.translation.task import Translation
from seqlab.utils.files import check_output_is_not_input

# Commands

RunPaths = Annotated[list[Path], typer.Argument(metavar="RUN...", help="A run directory. Several form an ensemble.")]
OutputPath = Annotated[Path | None, typer.Option(help="Default: standard output.")]


def translate(
    runs: RunPaths,
    input: Annotated[Path | None, typer.Option(help="One sentence per line. Default: standard input.")] = None,
    output: OutputPath = None,
    beam: Annotated[int | None, typer.Option(min=1, help="The beam size. Default: the run's search.beam.")] = None,
    nbest: Annotated[
        int, typer.Option(min=1, help="Output lines per input line: the best distinct texts, or samples.")
    ] = 1,
    scores: Annotated[bool, typer.Option("--scores", help="Begin each line with its score and a TAB.")] = False,
    temperature: Annotated[float | None, typer.Option(help="Sample, at this temperature.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Sample from the most probable tokens that reach this total probability.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The seed for sampling. Default: 0.")] = None,
    code: CodeDirectoryOption = None,
) -> None:
    """Translate text: one output line for each input line."""
    lines = read_input_lines(input, output)
    is_interactive = input is None and sys.stdin.isatty()
    run, *ensemble = [load_run_for_inference(path, code) for path in runs]
    has_sampling_option = temperature is not None or top_p is not None or seed is not None
    if not (ensemble or scores or nbest > 1 or has_sampling_option):
        write_lines(run.translate_stream(lines, beam, one_by_one=is_interactive), output)
        return

    def generate_output_lines() -> Iterator[str]:
        chunks: Iterable[Iterable[str]] = batched(lines, 1) if is_interactive else [lines]
        for chunk in chunks:
            n_best_lists = run.n_best(
                chunk, nbest, beam=beam, temperature=temperature, top_p=top_p, seed=seed, ensemble=ensemble
            )
            for candidate in chain.from_iterable(n_best_lists):
                yield f"{candidate.score:.4f}\t{candidate.text}" if scores else candidate.text

    write_lines(generate_output_lines(), output)


def score(
    runs: RunPaths,
    input: Annotated[list[Path], typer.Option(help="A table of pairs. Give it twice for two aligned files.")],
    output: OutputPath = None,
    code: CodeDirectoryOption = None,
) -> None:
    """Print the log-probability of each translation given its source: one output line for each input row."""
    for path in input:
        check_output_is_not_input(path, output)
    run, *ensemble = [load_run_for_inference(path, code) for path in runs]
    languages = [run.config["data"].get("src_lang"), run.config["data"].get("tgt_lang")]
    pairs, pairs_to_score = tee(PairReader(TableSettings(), languages).read(input, keep_blank_rows=True))
    write_lines(_format_scores(pairs, run.score_pairs(pairs_to_score, ensemble)), output)


def _format_scores(pairs: Iterable[Sequence[str]], log_probs: Iterable[float]) -> Iterator[str]:
    """Yield a line for each of `pairs`: its log-probability, or a blank line if all of its fields are blank."""
    for pair, log_prob in zip(pairs, log_probs, strict=True):
        yield f"{log_prob:.4f}" if any(pair) else ""


COMMANDS = [translate, score]

# Reports

_LENGTH_GROUP_COUNT = 5
_EXAMPLE_COUNT = 4


class Plugin(ReportPlugin):
    """Adds the scores by source length, and some outputs."""

    metric_labels: ClassVar[Mapping[str, str]] = {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++", "ter": "TER"}

    def get_corpus_metrics(self) -> dict[str, "CorpusMetric"]:
        return {name: CorpusMetric(SacreBleuScorer(name).compute_score, decimals=1) for name in self.metric_labels}

    def build_tables(self, analysis: "Analysis") -> list["ReportTable"]:
        groups_by_variant = {summary.name: group_by_source_length(summary) for summary in analysis.scored_summaries}
        decimals = analysis.decimals
        rows = []
        for summary in analysis.scored_summaries:
            baseline_groups = None
            if summary.seed_test:
                baseline_groups = groups_by_variant.get(summary.variant.baseline)
            for index, group in enumerate(groups_by_variant[summary.name]):
                difference = None
                if baseline_groups:
                    difference = run_welch_test(group.sample, baseline_groups[index].sample)
                difference_cell, difference_interval_cell = format_difference(difference, decimals)[:2]
                row = [
                    summary.name,
                    f"{group.lengths.min()}–{group.lengths.max()} {group.unit}",
                    f"{len(group.lengths):,}",
                    format_mean_and_std(group.sample, decimals) + format_marks(summary),
                    format_interval(group.sample.interval, decimals),
                    difference_cell,
                    difference_interval_cell,
                ]
                rows.append(row)
        header = ["variant", "source", "sentences", analysis.metric, INTERVAL_HEADER]
        header += ["difference", DIFFERENCE_INTERVAL_HEADER]
        caption = (
            "Over seeds, and against the baseline on the same sentences. "
            "The intervals are not corrected for multiple comparisons."
        )
        return [ReportTable("By source length", header, rows, 2, caption).drop_empty_columns()]

    def build_line_figures(self, analysis: "Analysis") -> list[LineFigure]:
        curves = []
        units = []
        for summary in analysis.scored_summaries:
            groups = group_by_source_length(summary)
            if groups:
                mean_lengths = np.array([group.lengths.mean() for group in groups])
                scores = np.array([group.sample.values for group in groups]).T  # (seeds, groups)
                curves.append(Curve(summary.label, mean_lengths, scores))
                units.append(groups[0].unit)
        if not curves:
            return []
        caption = "The test set in groups by source length."
        return [LineFigure("by_length", curves, f"source length in {units[0]}", analysis.metric, caption)]

    def select_examples(self, analysis: "Analysis") -> list[OutputExample]:
        """Select the sentences at evenly spaced quantiles of source length, so that none is cherry-picked."""
        summaries = analysis.select_with_predictions("test.txt")
        if not summaries:
            return []
        sources = _read_test_lines(summaries[0], "source")
        references = _read_test_lines(summaries[0], "reference")
        outputs_by_variant = {}
        for summary in summaries:
            directory = summary.included_runs[0].test_directory
            path = directory.verify_checksum(directory.predictions / "test.txt")
            outputs_by_variant[summary.name] = path.read_bytes().decode().split("\n")

        indices_by_length = np.argsort(list(map(len, sources)), kind="stable")
        ranks = (2 * np.arange(_EXAMPLE_COUNT) + 1) * len(sources) // (2 * _EXAMPLE_COUNT)
        examples = []
        for index in indices_by_length[np.unique(ranks)]:
            outputs = {name: lines[index] for name, lines in outputs_by_variant.items()}
            examples.append(OutputExample({"source": sources[index], "reference": references[index]}, outputs))
        return examples


class LengthGroup(NamedTuple):
    lengths: "Array"  # Of the group's sources.
    unit: str
    sample: "Sample"  # Each seed's score on the group.


def group_by_source_length(summary: "VariantSummary") -> list[LengthGroup]:
    """Split the test set by source length into groups of about equal size. Return none if it has no sources."""
    if summary.variant.is_external or not summary.metric.startswith("test/") or not summary.item_statistics:
        return []
    if not (summary.included_runs[0].directory.data / "test.source.txt").exists():
        return []
    sources = _read_test_lines(summary, "source")
    unit = "words"
    lengths = np.array([len(source.split()) for source in sources])
    if np.median(lengths) <= 1:  # The script has no spaces.
        unit = "characters"
        lengths = np.array(list(map(len, sources)))

    boundaries = np.quantile(lengths, np.arange(1, _LENGTH_GROUP_COUNT) / _LENGTH_GROUP_COUNT)
    group_indices = np.searchsorted(boundaries, lengths)
    value_range = summary.study.get_value_range(summary.metric)
    groups = []
    for group_index in np.unique(group_indices):
        is_member = group_indices == group_index
        scores = [summary.compute_score(statistics[is_member].sum(axis=0)) for statistics in summary.item_statistics]
        groups.append(LengthGroup(lengths[is_member], unit, Sample(scores, summary.variant.deterministic, value_range)))
    return groups


def _read_test_lines(summary: "VariantSummary", field_name: str) -> list[str]:
    """Read the test set's sources or references, as the first run of `summary` exported them."""
    directory = summary.included_runs[0].directory
    return list(read_lines(directory.verify_checksum(directory.data / f"test.{field_name}.txt")))


# Weights & Biases

_MIN_PLOT_INTERVAL_SECONDS = 60  # A plot takes longer than a small run's validation.


def create_wandb_callbacks(task: "Task", logger: "RunLogger") -> list["Callback"]:
    """Return the callbacks that the harness adds to a run of `task` that logs to W&B."""
    if not isinstance(task, Translation):
        return []
    # Unlike the hooks at the end of validation, this one always sees the moving average of the weights.
    return [LambdaCallback(on_validation_batch_end=_AlignmentPlotter(logger).plot_if_due)]


class _AlignmentPlotter:
    """Plots the alignment of one validation sentence during training, to RUN/figures and to W&B."""

    def __init__(self, logger: "RunLogger") -> None:
        self.logger = logger
        self.last_plot_time = time.monotonic()

    def plot_if_due(self, trainer: Any, task: Any, outputs: Any, batch: Any, batch_index: int, *_: Any) -> None:
        if batch_index != 0 or self.logger.run is None or trainer.state.fn != "fit":
            return
        is_last_update = trainer.global_step == trainer.max_steps
        if not is_last_update and time.monotonic() - self.last_plot_time <= _MIN_PLOT_INTERVAL_SECONDS:
            return
        source = _find_short_source(trainer.datamodule.examples["val"])
        if source is None or not all(parameter.isfinite().all() for parameter in task.parameters()):
            return

        self.last_plot_time = time.monotonic()
        path = self.logger.run_directory / "figures" / f"alignment{trainer.global_step}.png"
        with self.logger.suppress_errors(), torch.autocast(task.device.type, enabled=False):
            Inspection.of(task, trainer.datamodule, source, 0, attribute=False).save_alignment(path)
            if path.exists():
                self.logger.add_image("val/alignment", path)


def _find_short_source(examples: Iterable[Sequence[str]]) -> str | None:
    """Return the first non-empty source that is short enough to inspect with any tokeniser."""
    for source, *_ in examples:
        if 0 < len(source.encode()) < MAX_TOKEN_COUNT - 1:
            return source
    return None
