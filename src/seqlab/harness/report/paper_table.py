"""The table for a paper: the columns of the study's `table`, with the best means bold and significant ones marked."""

from collections import defaultdict
from collections.abc import Mapping

from seqlab.harness.report.analysis import Analysis, VariantSummary, get_signature
from seqlab.harness.report.findings import describe_nonstandard_tests, format_marks
from seqlab.harness.report.statistics import ALPHA
from seqlab.harness.report.tables import MISSING, ReportTable, format_mean_and_std, format_run_counts
from seqlab.harness.study.records import StudyRecord

_SIGNIFICANCE_MARK = "*"
_LOWER_IS_BETTER_MARK = " ↓"
# The columns that show a rounded mean and no test. train_seconds is a measurement, and is shown like a metric.
COUNT_FIELD_HEADINGS = {
    "parameters": "Params",
    "steps": "Updates",
    "best_step": "Best update",
    "train_items": "Items",
}


def build_paper_table(
    main_analysis: Analysis, analyses_by_column: dict[str, Analysis], metric_labels: Mapping[str, str]
) -> ReportTable:
    """Return the table. `analyses_by_column` has each of its columns that is not in COUNT_FIELD_HEADINGS."""
    study = main_analysis.study
    headings = {column: _format_heading(column, study, metric_labels) for column in study.table}
    rows = [[study.names.get(variant.name, variant.name)] for variant in study.variants]
    bold_cells = set()
    for column_index, column in enumerate(study.table, start=1):
        if column in COUNT_FIELD_HEADINGS:
            for row, summary in zip(rows, main_analysis.summaries, strict=True):
                row.append(_format_count_field(summary, column))
        else:
            analysis = analyses_by_column[column]
            for row, summary in zip(rows, analysis.summaries, strict=True):
                row.append(_format_score(summary, analysis))
            for row_index in _find_best_rows(analysis):
                bold_cells.add((row_index, column_index))

    external_indices = [index for index, variant in enumerate(study.variants) if variant.is_external]
    return ReportTable(
        "Table",
        ["Model", *headings.values()],
        rows,
        caption=_format_caption(main_analysis, analyses_by_column, headings),
        bold_cells=frozenset(bold_cells),
        second_group_start=min(external_indices, default=None),
    )


def _format_heading(column: str, study: StudyRecord, metric_labels: Mapping[str, str]) -> str:
    if column in COUNT_FIELD_HEADINGS:
        return study.names.get(column, COUNT_FIELD_HEADINGS[column])
    split, _, name = column.partition("/")
    heading = metric_labels.get(name, name)
    if column == "train_seconds":
        heading = "Seconds"
    elif split != "test":
        heading = f"{split.capitalize()} {heading}"
    heading = study.names.get(column, heading)
    lower_is_better = study.table[column]
    if lower_is_better:
        heading += _LOWER_IS_BETTER_MARK
    return heading


def _format_count_field(summary: VariantSummary, field: str) -> str:
    value = summary.get_sample(field).mean
    if field == "parameters":
        value = summary.variant.parameter_count
    if summary.variant.is_external or value is None:
        return MISSING
    if value >= 1e5:
        return f"{value / 1e6:,.2f}M"
    return f"{value:,.0f}"


def _get_decimals(analysis: Analysis) -> int:
    """Return the decimals of a column. A corpus metric such as BLEU gets no extra ones for close rows."""
    if analysis.corpus_metric:
        return analysis.corpus_metric.decimals
    return analysis.decimals


def _format_score(summary: VariantSummary, analysis: Analysis) -> str:
    if summary.is_incomparable:
        return "n/c"
    text = format_mean_and_std(summary.get_sample(), _get_decimals(analysis), exact_decimals=True)
    if analysis.get_verdict(summary) in ("better", "worse"):
        text += _SIGNIFICANCE_MARK
    return text + format_marks(summary)


def _find_best_rows(analysis: Analysis) -> list[int]:
    """Return the indices of the rows with the best rounded mean, in each group of several comparable rows."""
    groups: dict[object, dict[int, float]] = defaultdict(dict)
    for row_index, summary in enumerate(analysis.summaries):
        mean = summary.get_sample().mean
        if mean is None or summary.is_incomparable:
            continue
        group_key = None
        if not summary.variant.data_follows_seed:
            group_key = summary.included_runs[0].get_comparison_key(analysis.metric)
        groups[group_key][row_index] = round(mean, _get_decimals(analysis))

    best_indices = []
    for means in groups.values():
        if len(means) > 1:
            best_mean = min(means.values()) if analysis.lower_is_better else max(means.values())
            best_indices += [row_index for row_index, mean in means.items() if mean == best_mean]
    return best_indices


def _format_caption(main_analysis: Analysis, analyses_by_column: dict[str, Analysis], headings: dict[str, str]) -> str:
    study = main_analysis.study
    summaries = []
    for analysis in analyses_by_column.values():
        summaries += analysis.scored_summaries

    sentences = [study.question, _describe_seeds(summaries)]
    for summary in summaries:
        if len(summary.included_runs) < len(summary.variant.runs):
            sentences.append(f"Runs of {study.names.get(summary.name, summary.name)}: {format_run_counts(summary)}.")
    sentences.append("Bold marks the best mean of each column, and does not imply significance.")
    sentences.append(_explain_significance_mark(main_analysis))
    for analysis in analyses_by_column.values():
        sentences += describe_nonstandard_tests(analysis)
    if any(summary.is_incomparable for summary in summaries):
        sentences.append("n/c: measured on other data or with another signature than the baseline, and not comparable.")
    sentences += _describe_signatures(analyses_by_column, headings)
    return " ".join(sentence for sentence in dict.fromkeys(sentences) if sentence)


def _describe_seeds(summaries: list[VariantSummary]) -> str:
    """Return the sentence that lists the seeds of `summaries`. It is empty if all of them are deterministic."""
    seed_counts = set()
    seeds = set()
    for summary in summaries:
        if not summary.variant.deterministic:
            seed_counts.add(len(summary.included_runs))
        for run in summary.included_runs:
            if run.paths:
                seeds.add(run.seed)
    if not seed_counts:
        return ""
    noun = "seed" if seed_counts == {1} else "seeds"
    count_text = " or ".join(map(str, sorted(seed_counts)))
    return f"Mean ± standard deviation over {count_text} {noun} ({', '.join(map(str, sorted(seeds)))})."


def _explain_significance_mark(analysis: Analysis) -> str:
    baseline = "its baseline"
    if analysis.common_baseline:
        baseline = analysis.study.names.get(analysis.common_baseline, analysis.common_baseline)
    tests = "Welch's test over seeds"
    if any(variant.is_external for variant in analysis.study.variants):
        tests += ", and for external systems also a paired bootstrap"
    return f"{_SIGNIFICANCE_MARK} Differs from {baseline} (p < {ALPHA}, Holm-corrected in each column; {tests})."


def _describe_signatures(analyses_by_column: dict[str, Analysis], headings: dict[str, str]) -> list[str]:
    """Return a sentence for each distinct signature, with the headings of the columns that have it."""
    headings_by_signature = defaultdict(list)
    for column, analysis in analyses_by_column.items():
        signatures = []
        for summary in analysis.scored_summaries:
            if not summary.is_incomparable:
                signatures.append(get_signature(summary.included_runs[0], column))
        for signature in dict.fromkeys(signatures):
            if signature:
                headings_by_signature[signature].append(headings[column].removesuffix(_LOWER_IS_BETTER_MARK))
    return [f"{', '.join(names)}: {signature}." for signature, names in headings_by_signature.items()]
