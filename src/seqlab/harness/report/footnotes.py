"""Merge the notes of a study's runs into footnotes, each with a label that marks the scores that it concerns."""

import itertools
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from seqlab.harness.study.records import Note, RunRecord, StudyRecord, VariantRecord
from seqlab.harness.study.spec import includes_training_time

_NUMBER = re.compile(r"(?<![\w.-])(-?\d+(?:,\d{3})*(?:\.\d+)?)(?![.,]?\d|\w)")
_MAX_DETAILED_GROUPS = 6
_MAX_OPTIMIZER_SHARE_DIFFERENCE = 0.1


@dataclass
class Footnote:
    """The notes that have the same split and the same text, ignoring numbers."""

    label: str
    split: str | None
    text: str
    runs: set[RunRecord]

    def __str__(self) -> str:
        return f"({self.label}) {self.text}"

    def applies_to(self, runs: Iterable[RunRecord], metric: str) -> bool:
        """Return whether this footnote concerns the score of any of `runs` on `metric`."""
        if self.split not in (None, metric.partition("/")[0]):
            return False
        return any(run in self.runs and run.get_value(metric) is not None for run in runs)


def format_labels(footnotes: Iterable[Footnote]) -> str:
    """Return the text that follows a score with these `footnotes`, such as " (a,c)"."""
    labels = [footnote.label for footnote in footnotes]
    if not labels:
        return ""
    return f" ({','.join(labels)})"


def collect_run_notes(study: StudyRecord) -> dict[RunRecord, list[Note]]:
    """Return the notes of each seed's run in `study`: those of the run, its evaluations and its variant."""
    variant_notes = _collect_variant_notes(study)
    run_notes = {}
    for variant in study.variants:
        for run in variant.runs:
            run_notes[run] = list(run.notes)
            if run.status == "finished":
                run_notes[run] += [Note(None, text) for text in variant_notes[variant.name]]
    if includes_training_time(study.metric, study.table):
        _add_thread_count_notes(run_notes)
    return run_notes


def _add_thread_count_notes(run_notes: dict[RunRecord, list[Note]]) -> None:
    """If the runs in `run_notes` trained with different thread counts, as after a change of --jobs, note each count."""
    thread_counts = set()
    for run in run_notes:
        thread_counts |= run.thread_counts
    if len(thread_counts) < 2:
        return
    for run, notes in run_notes.items():
        for count in sorted(run.thread_counts):
            text = f"Timed with {count} thread(s). The runs' thread counts differ, which confounds their times."
            notes.append(Note("train_seconds", text))


def collect_footnotes(study: StudyRecord) -> list[Footnote]:
    """Return a footnote for each distinct note of a finished run. Those on `study.metric` come first."""
    run_notes = collect_run_notes(study)
    groups: dict[str, list[RunRecord]] = {}
    for variant in study.variants:
        groups[variant.name] = _select_finished(variant.runs)
        tuning_runs = _select_finished(study.tuning_runs[variant.name])
        groups[f"tuning of {variant.name}"] = tuning_runs
        for run in tuning_runs:
            run_notes[run] = run.notes

    occurrences: dict[_Template, dict[RunRecord, list[_Numbers]]] = defaultdict(lambda: defaultdict(list))
    for run in itertools.chain.from_iterable(groups.values()):
        for note in run_notes[run]:
            template, numbers = _parse_note(note)
            occurrences[template][run].append(numbers)

    main_splits = (None, study.metric.partition("/")[0])
    templates = sorted(occurrences, key=lambda template: template.split not in main_splits)
    footnotes = []
    for label, template in zip(_generate_labels(), templates, strict=False):
        text = _describe_occurrences(template, occurrences[template], groups)
        footnotes.append(Footnote(label, template.split, text, set(occurrences[template])))
    return footnotes


def _select_finished(runs: list[RunRecord]) -> list[RunRecord]:
    return [run for run in runs if run.status == "finished"]


def merge_notes(notes: Iterable[Note]) -> list[str]:
    """Return one sentence for each distinct one of `notes`, with a range in place of a number that varies."""
    rows_by_template = defaultdict(list)
    for note in notes:
        template, numbers = _parse_note(note)
        rows_by_template[template].append(numbers)
    return [template.fill(_format_ranges(rows)) for template, rows in rows_by_template.items()]


type _Numbers = list[str]


@dataclass(frozen=True)
class _Template:
    split: str | None
    fragments: tuple[str, ...]  # The text before, between and after the numbers.

    def fill(self, numbers: _Numbers) -> str:
        text = self.fragments[0]
        for number, fragment in zip(numbers, self.fragments[1:], strict=True):
            text += number + fragment
        return str(Note(self.split, text))


def _parse_note(note: Note) -> tuple[_Template, _Numbers]:
    """Split `note` into a template and its numbers. Numbers after the first ": " belong to names, and are kept."""
    statement, separator, names = note.text.partition(": ")
    parts = _NUMBER.split(statement)
    parts[-1] += separator + names
    return _Template(note.split, tuple(parts[::2])), parts[1::2]


def _format_ranges(rows: list[_Numbers]) -> _Numbers:
    """Return each column of `rows` as its one number, or as "MINIMUM to MAXIMUM"."""
    ranges = []
    for column in zip(*rows, strict=True):
        ordered = sorted(column, key=lambda number: float(number.replace(",", "")))
        ranges.append(" to ".join(dict.fromkeys([ordered[0], ordered[-1]])))
    return ranges


def _describe_occurrences(
    template: _Template, rows_by_run: dict[RunRecord, list[_Numbers]], groups: dict[str, list[RunRecord]]
) -> str:
    """Return the note with its numbers over all runs, followed by each group's where the `groups` differ."""
    all_rows = list(itertools.chain.from_iterable(rows_by_run.values()))
    overall_ranges = _format_ranges(all_rows)
    varying_indices = [index for index, text in enumerate(overall_ranges) if " to " in text]
    details = []
    groups_differ = False
    for name, runs in groups.items():
        noted_runs = [run for run in runs if run in rows_by_run]
        if not noted_runs:
            continue
        group_rows = []
        for run in noted_runs:
            group_rows += rows_by_run[run]
        ranges = _format_ranges(group_rows)
        parts = [ranges[index] for index in varying_indices]
        if len(noted_runs) < len(runs):
            parts.append(f"in {len(noted_runs)} of {len(runs)} runs")
        groups_differ |= ranges != overall_ranges or len(noted_runs) < len(runs)
        if parts:
            details.append(f"{name}: {', '.join(parts)}")
    text = template.fill(overall_ranges)
    if not groups_differ:
        return text
    if len(details) > _MAX_DETAILED_GROUPS:
        return f"{text} The runs differ; see results.csv."
    return f"{text} ({'; '.join(details)})"


def _generate_labels() -> Iterator[str]:
    """Yield a, b, ..., z, aa, ab and so on."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield "".join(letters)


def _collect_variant_notes(study: StudyRecord) -> dict[str, list[str]]:
    """Return the notes on identical training and on unequal optimizer shares, by variant name."""
    identical_groups = _find_identical_variants(study)
    shares_by_name = {variant.name: _get_optimizer_shares(variant) for variant in study.variants}
    notes_by_name = {}
    for variant in study.variants:
        notes = []
        if variant.name in identical_groups:
            notes.append(
                "These variants trained identically, so the settings in which they differ changed no logged loss: "
                f"{'; '.join(identical_groups[variant.name])}."
            )
        shares = shares_by_name[variant.name]
        baseline_shares = shares_by_name[variant.baseline]
        if shares and baseline_shares and _do_shares_differ(shares, baseline_shares):
            notes.append(
                "The optimizers train other shares of the parameters than in the baseline: "
                f"{_format_shares(shares)} against {_format_shares(baseline_shares)}."
            )
        notes_by_name[variant.name] = notes
    return notes_by_name


def _find_identical_variants(study: StudyRecord) -> dict[str, list[str]]:
    """Map the name of each variant that trained like another in all their shared seeds to the names of its group."""
    runs_by_name = {variant.name: _get_trained_runs(variant) for variant in study.variants}
    groups = {}
    for name, runs in runs_by_name.items():
        group = []
        for other_name, other_runs in runs_by_name.items():
            if other_name == name or _have_identical_losses(runs, other_runs):
                group.append(other_name)
        if len(group) > 1:
            groups[name] = group
    return groups


def _get_trained_runs(variant: VariantRecord) -> dict[int, RunRecord]:
    """Return the finished runs of `variant` that made updates, by seed. A shared run has no val/loss here."""
    return {run.seed: run for run in variant.runs if run.get_value("steps") and run.get_value("val/loss") is not None}


def _have_identical_losses(runs: dict[int, RunRecord], other_runs: dict[int, RunRecord]) -> bool:
    shared_seeds = runs.keys() & other_runs.keys()
    # Reading a history is slow, so the results are compared first.
    if not any(_get_result_key(runs[seed]) == _get_result_key(other_runs[seed]) for seed in shared_seeds):
        return False
    return all(_get_losses(runs[seed]) == _get_losses(other_runs[seed]) for seed in shared_seeds)


def _get_result_key(run: RunRecord) -> tuple[float | None, ...]:
    return run.get_value("steps"), run.get_value("val/loss")


def _get_losses(run: RunRecord) -> list[tuple[float | None, ...]]:
    return [(row["step"], row.get("train/loss"), row.get("val/loss")) for row in run.history]


def _get_optimizer_shares(variant: VariantRecord) -> dict[str, float]:
    for run in variant.runs:
        if run.result.get("optimizer_shares"):
            return run.result["optimizer_shares"]
    return {}


def _do_shares_differ(shares: dict[str, float], baseline_shares: dict[str, float]) -> bool:
    for name in shares | baseline_shares:
        if abs(shares.get(name, 0) - baseline_shares.get(name, 0)) > _MAX_OPTIMIZER_SHARE_DIFFERENCE:
            return True
    return False


def _format_shares(shares: dict[str, float]) -> str:
    return " and ".join(f"{name} {share:.0%}" for name, share in sorted(shares.items()))
