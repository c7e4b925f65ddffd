"""Write a study's conclusion, its method and its caveats as sentences."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from seqlab.harness.report import statistics
from seqlab.harness.report.analysis import Analysis, VariantSummary, Verdict, format_number
from seqlab.harness.report.footnotes import Footnote, format_labels
from seqlab.harness.report.statistics import ALPHA, MAX_SEED_COUNT, TARGET_POWER, Sample
from seqlab.harness.study.records import RunRecord, TuningRecord
from seqlab.harness.study.spec import format_overrides

STALE_MARK = "†"
OVERLAP_MARK = "‡"
_MAX_LISTED_NAMES = 4  # For more variants, a sentence gives only their number.
_MAX_PARAMETER_RATIO = 1.1  # A larger ratio between a variant and its baseline gets a note.
_MAX_TRAINING_TIME_RATIO = 1.5
_MIN_RELATIVE_IMPROVEMENT = 0.01  # Between the last two validations of a run that counts as still improving.
_VERDICT_PHRASES: dict[Verdict, str] = {
    "better": "better than",
    "worse": "worse than",
    "unclear": "not clearly different from",
}


def _join_names(names: list[str]) -> str:
    if len(names) > _MAX_LISTED_NAMES:
        return f"{len(names)} variants"
    if len(names) == 1:
        return names[0]
    separator = "; " if any(", " in name for name in names) else ", "
    return f"{separator.join(names[:-1])} and {names[-1]}"


def _collect_footnotes(summaries: Iterable[VariantSummary], metric: str | None = None) -> list[Footnote]:
    """Return the distinct footnotes of the means of `summaries` on `metric`."""
    footnotes_by_label = {}
    for summary in summaries:
        for footnote in summary.get_footnotes(metric):
            footnotes_by_label[footnote.label] = footnote
    return list(footnotes_by_label.values())


def _sort_by_label(footnotes: list[Footnote]) -> list[Footnote]:
    return sorted(footnotes, key=lambda footnote: (len(footnote.label), footnote.label))


def format_marks(*summaries: VariantSummary, metric: str | None = None) -> str:
    """Return the marks for staleness, overlap and footnotes that follow a number computed from `summaries`."""
    marks = ""
    if any(summary.is_stale for summary in summaries):
        marks += STALE_MARK
    if any(summary.get_overlaps(metric) for summary in summaries):
        marks += OVERLAP_MARK
    return marks + format_labels(_collect_footnotes(summaries, metric))


def explain_marks(summaries: list[VariantSummary]) -> list[str]:
    """Return the explanation of each mark in a table that shows the scores of `summaries`."""
    explanations = []
    if any(summary.is_stale for summary in summaries):
        explanations.append(f"{STALE_MARK} Includes runs made with other code or data.")
    explanations += _describe_overlaps([(summary, summary.metric) for summary in summaries])
    explanations += map(str, _sort_by_label(_collect_footnotes(summaries)))
    return explanations


def describe_conclusion(analysis: Analysis) -> str:
    """Return the paragraph that opens the report: what the tests support, and which marks the scores have."""
    if not analysis.scored_summaries:
        return "No run has finished with a score, so nothing can be said."
    sentences = []
    if len(analysis.summaries) == 1:
        sentences.append(_describe_only_variant(analysis))
    else:
        sentences += _describe_comparisons(analysis)
    if any(summary.get_overlaps() for summary in analysis.summaries):
        sentences.append(f"{OVERLAP_MARK} The scored data may overlap with data seen before; see the notes.")
    footnotes = _sort_by_label(_collect_footnotes(analysis.summaries))
    if footnotes:
        sentences.append(f"These scores have notes{format_labels(footnotes)}.")
    return " ".join(sentences)


def _describe_only_variant(analysis: Analysis) -> str:
    sample = analysis.summaries[0].get_sample()
    seeds = f"over {sample.count} seeds"
    if sample.count == 1:
        seeds = "on one seed, which says nothing of its spread"
    return (
        f"The only variant has {analysis.metric} {sample.mean:.{analysis.decimals}f} {seeds}. "
        "There is nothing to compare it with."
    )


def _describe_comparisons(analysis: Analysis) -> list[str]:
    differences_by_verdict = defaultdict(list)
    untested_names_by_reason = defaultdict(list)
    for summary in analysis.summaries:
        if summary.is_baseline:
            continue
        verdict = analysis.get_verdict(summary)
        if verdict is None:
            untested_names_by_reason[_get_untested_reason(summary, analysis)].append(summary.name)
        else:
            differences_by_verdict[verdict].append(_format_name_and_difference(summary, analysis))

    baseline = "the matching baseline"
    if analysis.common_baseline:
        baseline = f"the baseline ({analysis.common_baseline})"
    sentences = []
    for verdict, claim in _VERDICT_PHRASES.items():
        differences = differences_by_verdict[verdict]
        if differences:
            verb = "is" if len(differences) == 1 else "are"
            sentences.append(f"On {analysis.metric}, {_join_names(differences)} {verb} {claim} {baseline}.")
    if differences_by_verdict["unclear"]:
        sentences.append("An unclear difference does not show that there is none.")
    for reason, names in untested_names_by_reason.items():
        sentences.append(f"Nothing is claimed for {_join_names(names)}: {reason}.")
    if any(summary.status_counts["diverged"] for summary in analysis.scored_summaries):
        sentences.append(
            "Means leave out diverged runs, which biases the means in favour of the variants that had them."
        )
    return sentences


def _format_name_and_difference(summary: VariantSummary, analysis: Analysis) -> str:
    assert summary.seed_test is not None
    difference = format_number(summary.seed_test.value, analysis.decimals, signed=True)
    if analysis.common_baseline or summary.variant.axes:
        return f"{summary.name} ({difference})"
    return f"{summary.name} ({difference} on {summary.variant.baseline})"


def _get_untested_reason(summary: VariantSummary, analysis: Analysis) -> str:
    baseline = analysis.get_baseline(summary)
    if not summary.included_runs:
        if summary.variant.is_external:
            return "it has no outputs for this metric"
        return "no run finished with a score"
    if not baseline.included_runs:
        return "the baseline has no score"
    if summary.is_incomparable:
        return "the data or the metric's signature is not the baseline's"
    if summary.variant.is_external and not summary.item_test:
        return "an external system also needs the paired bootstrap, which this metric or test set does not allow"
    for group in (summary, baseline):
        if group.get_sample().count == 1 and not group.variant.deterministic:
            return "one seed cannot show how much scores vary"
    return "the scores do not vary with the seed, so there is nothing to test against"


def describe_method(analysis: Analysis) -> str:
    """Return the paragraph that explains the numbers in the main table."""
    direction = "Lower" if analysis.study.lower_is_better else "Higher"
    sentences = [
        f"{direction} is better. Mean ± sample standard deviation over seeds, with a {1 - ALPHA:.0%} t interval."
    ]
    if analysis.comparison_count:
        sentences.append(
            f"p is from Welch's test over seeds, Holm-corrected for {analysis.comparison_count} comparison(s); "
            "the intervals are not corrected for multiple comparisons."
        )
    return " ".join(sentences + describe_nonstandard_tests(analysis))


def describe_nonstandard_tests(analysis: Analysis) -> list[str]:
    """Return a sentence for each kind of comparison in `analysis` that is not the usual form of Welch's test."""
    sentences = []
    for summary in analysis.summaries:
        if analysis.get_verdict(summary) is None:
            continue
        samples = [summary.get_sample(), analysis.get_baseline(summary).get_sample()]
        if summary.variant.is_external:
            sentences.append("An external system is tested as one further seed of the baseline.")
        elif statistics.needs_conservative_degrees_of_freedom([sample.count for sample in samples if sample.std]):
            sentences.append("Two or three seeds against more are tested with the smaller side's degrees of freedom.")
    return list(dict.fromkeys(sentences))


def collect_report_notes(analysis: Analysis) -> list[str]:
    """Return the list below the main table: the footnotes, the problems of runs, and the limits of the comparison."""
    notes = []
    if analysis.is_synthetic:
        notes.append("The data is synthetic.")
    notes += map(str, analysis.footnotes)
    for summary in analysis.summaries:
        for run in summary.variant.runs:
            notes += _describe_run_problems(run, summary)
        notes += _describe_stale_runs(summary)
        if summary.variant.tuning:
            for note in _describe_tuning(summary.variant.tuning):
                notes.append(f"{summary.name}: {note}")
    notes += _describe_precisions(analysis)

    scores = []
    for summary in analysis.scored_summaries:
        for metric in (analysis.metric, *summary.included_runs[0].result["metrics"]):
            scores.append((summary, metric))
    notes += _describe_overlaps(scores)
    notes += _describe_confounders(analysis)
    notes += _describe_unclear_differences(analysis)
    return notes


def _describe_run_problems(run: RunRecord, summary: VariantSummary) -> Iterator[str]:
    label = f"{summary.name}, seed {run.seed}"
    if run.status == "diverged":
        yield f"{label} diverged at update {run.result['steps']}."
    elif run.status == "failed" and run.paths:
        cause = run.paths.failure_marker_path.read_text().rstrip(".")
        yield f"{label} failed: {cause}. See logs/{run.paths.log_path.name}."
    for split, paths in run.scoring_paths:
        if paths.read_status() == "failed":
            cause = paths.failure_marker_path.read_text().rstrip(".")
            yield f"{label}: scoring {split} failed: {cause}. See logs/{paths.log_path.name}."
    if run in summary.excluded_runs:
        yield f"{label} was scored on other data or with another signature, and is not in the mean."


def _describe_stale_runs(summary: VariantSummary) -> Iterator[str]:
    seeds_by_reason = defaultdict(list)
    for run in summary.variant.runs:
        if run.staleness_description:
            seeds_by_reason[run.staleness_description].append(str(run.seed))
    for reason, seeds in seeds_by_reason.items():
        yield f"{STALE_MARK} {summary.name}, seed {', '.join(seeds)}: made with {reason}."


def _describe_tuning(tuning: TuningRecord) -> Iterator[str]:
    if tuning.stale_count:
        yield f"{STALE_MARK} {tuning.stale_count} tuning run(s) were made with other code or data."
    if tuning.selected_point is None or tuning.scores is None:
        yield f"its seeds wait for tuning, in which {tuning.failed_count} run(s) failed."
    elif all(score is None for score in tuning.scores):
        yield "every tuning run diverged, so the seeds ran with the first values."
    else:
        best_score = tuning.scores[tuning.points.index(tuning.selected_point)]
        tied_names = []
        for point, score in zip(tuning.points, tuning.scores, strict=True):
            if score == best_score:
                tied_names.append(" ".join(format_overrides(point)))
        if len(tied_names) > 1:
            yield (
                f"the tuning candidates {'; '.join(tied_names)} tie with a validation score of {best_score:.4g}. "
                "The seeds ran with the first, which tuning did not show to be better."
            )
        for key, value in tuning.selected_point.items():
            if is_at_grid_edge(tuning, key, value):
                yield f"the chosen {key}={value} lies at the edge of its grid; a better one may lie beyond."


def is_at_grid_edge(tuning: TuningRecord, key: str, value: str) -> bool:
    """Return whether the setting `key` has several numeric values in `tuning`, with `value` the minimum or maximum."""
    try:
        grid_values = {float(point[key]) for point in tuning.points}
        return len(grid_values) > 1 and float(value) in (min(grid_values), max(grid_values))
    except ValueError:
        return False


def _describe_precisions(analysis: Analysis) -> Iterator[str]:
    precisions = set()
    for summary in analysis.scored_summaries:
        if not summary.variant.deterministic:
            for run in summary.included_runs:
                precisions.add(run.result["precision"])
    if len(precisions) > 1:
        yield f"The runs were trained in different precisions: {', '.join(sorted(precisions))}."


def _describe_overlaps(scores: list[tuple[VariantSummary, str]]) -> Iterator[str]:
    """Yield a footnote for each distinct overlap among `scores`, which are pairs of a summary and a metric."""
    names_by_description = defaultdict(list)
    trained_names = set()
    for summary, metric in scores:
        if summary.included_runs and not summary.variant.is_external:
            trained_names.add(summary.name)
        split = metric.partition("/")[0]
        for overlap in summary.get_overlaps(metric):
            names_by_description[f"{split}: {overlap}"].append(summary.name)
    for description, names in names_by_description.items():
        if set(names) == trained_names:
            yield f"{OVERLAP_MARK} {description}."
        else:
            yield f"{OVERLAP_MARK} {_join_names(list(dict.fromkeys(names)))}, {description}."


def _describe_confounders(analysis: Analysis) -> Iterator[str]:
    """Yield the notes on trained variants that differ from their baselines in size or time, or have not converged."""
    trained_summaries = [summary for summary in analysis.scored_summaries if summary.get_sample("steps").mean]
    for field, description, max_ratio, remedy in [
        (
            "parameters",
            "parameter count",
            _MAX_PARAMETER_RATIO,
            "Set `match` in the study file to equalise parameter counts.",
        ),
        (
            "train_seconds",
            "training time",
            _MAX_TRAINING_TIME_RATIO,
            "Set `trainer.max_time` to equalise training times.",
        ),
    ]:
        unequal_names = []
        for summary in trained_summaries:
            baseline = analysis.get_baseline(summary)
            ratio = _get_mean_or_one(summary, field) / _get_mean_or_one(baseline, field)
            if baseline in trained_summaries and max(ratio, 1 / ratio) > max_ratio:
                unequal_names.append(f"{summary.name} ({ratio:.2f}×)")
        if unequal_names and field != analysis.metric:
            yield f"The {description} of {_join_names(unequal_names)} differs from the baseline's. {remedy}"

    metric = analysis.study.validation_metric
    names = [summary.name for summary in trained_summaries if are_still_improving(summary.included_runs, metric)]
    if names:
        yield f"Runs of {_join_names(names)} were still improving at their end, so longer ones may rank otherwise."


def _get_mean_or_one(summary: VariantSummary, field: str) -> float:
    """Return the mean of `field`, or 1 if it is 0 or missing."""
    mean = summary.get_sample(field).mean
    if not mean:
        return 1
    return mean


def are_still_improving(runs: list[RunRecord], validation_metric: str) -> bool:
    """Return whether, in most `runs`, the last validation is the best and improves on the previous one by over 1%.

    One run of several often ends on its best validation by chance.
    """
    improving_count = 0
    for run in runs:
        scores = [row[validation_metric] for row in run.history if validation_metric in row]
        if len(scores) > 1 and run.result["best_step"] == run.result["steps"]:
            previous_score, last_score = scores[-2:]
            if abs(last_score - previous_score) > _MIN_RELATIVE_IMPROVEMENT * abs(previous_score):
                improving_count += 1
    return improving_count > len(runs) / 2


def _describe_unclear_differences(analysis: Analysis) -> Iterator[str]:
    for summary in analysis.summaries:
        if analysis.get_verdict(summary) != "unclear" or summary.variant.is_external:
            continue
        sample = summary.get_sample()
        baseline = analysis.get_baseline(summary).get_sample()
        if sample.values != baseline.values:  # No number of seeds separates variants that trained identically.
            yield f"{summary.name}: {describe_power(sample, baseline, analysis.comparison_count, analysis.decimals)}"


def describe_power(sample: Sample, baseline: Sample, comparison_count: int, decimals: int) -> str:
    """State the difference from `baseline` that the seeds can detect, and the seeds that the observed one needs.

    The level is ALPHA / `comparison_count`, which Holm's correction sets while no other comparison is significant.
    """
    assert sample.mean is not None and baseline.mean is not None
    alpha = ALPHA / comparison_count
    stds = []
    seed_counts = []
    for group in (sample, baseline):
        if group.std:
            stds.append(group.std)
            seed_counts.append(group.count)
    effect = statistics.compute_minimum_detectable_effect(stds, seed_counts, alpha)
    low, high = statistics.get_common_range(sample, baseline)
    if effect > max(high - baseline.mean, baseline.mean - low):
        power = f"less than {TARGET_POWER:.0%} power for any difference within the metric's range"
    else:
        power = f"{TARGET_POWER:.0%} power for a difference of {format_number(effect, decimals)}"

    level = f"Holm's level of {alpha:.3g}" if comparison_count > 1 else f"the level of {alpha}"
    observed = abs(sample.mean - baseline.mean)
    required_count = statistics.compute_required_seed_count(observed, stds, alpha)
    required_seeds = f"over {MAX_SEED_COUNT}" if required_count is None else str(required_count)
    return (
        f"at the observed deviations and {level}, these seeds have {power}. "
        f"The observed {format_number(observed, decimals)} would need {required_seeds} seeds for each side."
    )
