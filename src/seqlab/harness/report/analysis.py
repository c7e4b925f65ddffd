"""Summarise a study's runs by variant, and compare each variant with its baseline."""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import numpy as np

from seqlab.harness.report import statistics
from seqlab.harness.report.footnotes import Footnote, collect_footnotes
from seqlab.harness.report.statistics import Array, Comparison, CorpusMetric, Sample
from seqlab.harness.study.records import RunRecord, StudyRecord, VariantRecord

Verdict = Literal["better", "worse", "unclear"]

_MAX_EXTRA_DECIMALS = 5  # A value that needs more is floating-point noise.
_STALE_DATA_TEXT = "other data"  # As `Staleness.__str__` writes it. study.json stores that text, so it must not change.


def choose_nonzero_decimals(value: float, min_decimals: int) -> int:
    """Return the fewest decimals, at least `min_decimals`, with which `value` does not round to zero."""
    for decimals in range(min_decimals, min_decimals + _MAX_EXTRA_DECIMALS + 1):
        if round(value, decimals) != 0:
            return decimals
    return min_decimals


def format_number(value: float, min_decimals: int, signed: bool = False) -> str:
    """Format `value` with `min_decimals`, or with more if it would round to zero. Zero gets no sign."""
    decimals = choose_nonzero_decimals(value, min_decimals)
    if signed and round(value, decimals) != 0:
        return f"{value:+.{decimals}f}"
    return f"{value:z.{decimals}f}"


def get_signature(run: RunRecord, metric: str) -> str | None:
    _, signature = run.get_comparison_key(metric)
    return signature


def _strip_data_hash(signature: str | None) -> str:
    """Remove from a metric's `signature` the hash of the vocabulary or scaler, which depends on the data."""
    if signature is None:
        return ""
    return re.sub(r":[0-9a-f]{12}\b", "", signature)


class VariantSummary:
    """One variant's scores on `metric`. `Analysis` adds the differences from its baseline."""

    def __init__(
        self,
        variant: VariantRecord,
        metric: str,
        study: StudyRecord,
        study_footnotes: list[Footnote],
        corpus_metric: CorpusMetric | None,
    ) -> None:
        self.variant = variant
        self.metric = metric
        self.study = study
        self._study_footnotes = study_footnotes
        self._corpus_metric = corpus_metric
        self.included_runs: list[RunRecord] = []  # The finished runs that were scored in the same way.
        self.excluded_runs: list[RunRecord] = []  # Those that were scored on other data or with another signature.
        self.seed_test: Comparison | None = None  # From the test over seeds.
        self.item_test: Comparison | None = None  # From the test over test items.
        self.is_incomparable = False  # Its data or its metric's signature differs from its baseline's.

        scored_runs = [run for run in variant.runs if run.get_value(metric) is not None]
        for run in scored_runs:
            reference_run = min(scored_runs, key=lambda candidate: bool(candidate.staleness_description))
            if self._has_same_data_and_signature(run, reference_run):
                self.included_runs.append(run)
            else:
                self.excluded_runs.append(run)

    def _has_same_data_and_signature(self, run: RunRecord, reference_run: RunRecord) -> bool:
        has_stale_data = run.staleness_description is not None and _STALE_DATA_TEXT in run.staleness_description
        if self.variant.data_follows_seed and not has_stale_data:
            reference_signature = _strip_data_hash(get_signature(reference_run, self.metric))
            return _strip_data_hash(get_signature(run, self.metric)) == reference_signature
        return run.get_comparison_key(self.metric) == reference_run.get_comparison_key(self.metric)

    @property
    def name(self) -> str:
        return self.variant.name

    @property
    def label(self) -> str:
        """The label in figures: VALUE for an axis value that is a word, and KEY=VALUE otherwise."""
        parts = []
        for key, value in self.variant.axes.items():
            if not value:
                continue
            if value[0].isalpha() and value.lower() not in ("true", "false", "null", "none"):
                parts.append(value)
            else:
                parts.append(f"{key.rpartition('.')[2]}={value}")
        if not parts:
            return self.name
        return ", ".join(parts)

    @property
    def is_baseline(self) -> bool:
        return self.variant.baseline == self.name

    @property
    def is_stale(self) -> bool:
        if self.variant.tuning and self.variant.tuning.stale_count:
            return True
        return any(run.staleness_description for run in self.variant.runs)

    @cached_property
    def status_counts(self) -> Counter[str]:
        return Counter(run.status for run in self.variant.runs)

    @property
    def overlapping_window_count(self) -> int | None:
        """The number of test windows that share a time step with any one window. None unless the data is a series."""
        return self.included_runs[0].result["audit"].get("test", {}).get("overlapping")

    def get_sample(self, metric: str | None = None) -> Sample:
        """Return the included runs' values of `metric`, by default `self.metric`."""
        if metric is None:
            metric = self.metric
        values = []
        for run in self.included_runs:
            value = run.get_value(metric)
            if value is not None:
                values.append(value)
        is_deterministic = self.variant.deterministic and not self.variant.data_follows_seed
        return Sample(values, is_deterministic, self.study.get_value_range(metric))

    def get_overlaps(self, metric: str | None = None) -> list[str]:
        """Return the distinct descriptions of the included runs' overlap on `metric`, by default `self.metric`."""
        if metric is None:
            metric = self.metric
        overlaps = []
        for run in self.included_runs:
            overlap = run.describe_overlap(metric)
            if overlap and overlap not in overlaps:
                overlaps.append(overlap)
        return overlaps

    def get_footnotes(self, metric: str | None = None) -> list[Footnote]:
        """Return the footnotes of this variant's mean on `metric`, by default `self.metric`."""
        if metric is None:
            metric = self.metric
        return [footnote for footnote in self._study_footnotes if footnote.applies_to(self.included_runs, metric)]

    def is_comparable_with(self, baseline: "VariantSummary", metric: str) -> bool:
        """Return whether both have equal data hashes and signatures on `metric`.

        If the data depends on the seed, runs are compared by seed.
        """
        if not (self.variant.data_follows_seed or baseline.variant.data_follows_seed):
            return self.included_runs[0].get_comparison_key(metric) == baseline.included_runs[0].get_comparison_key(
                metric
            )
        has_pair = False
        for run in self.included_runs:
            for baseline_run in baseline.included_runs:
                if run.seed == baseline_run.seed or baseline.variant.deterministic:
                    if run.get_comparison_key(metric) != baseline_run.get_comparison_key(metric):
                        return False
                    has_pair = True
        return has_pair

    @cached_property
    def item_statistics(self) -> list[Array]:
        """For each included run, shape (items, statistics). Empty unless all stored them, for one test set."""
        statistics_by_run = []
        reference_key = None
        for run in self.included_runs:
            if reference_key is None:
                reference_key = run.get_comparison_key(self.metric)
            run_statistics = run.load_item_statistics(self.metric)
            if run_statistics is None or run.get_comparison_key(self.metric) != reference_key:
                return []
            statistics_by_run.append(run_statistics)
        return statistics_by_run

    def compute_score(self, totals: Array) -> float:
        """Return the score of some test items. `totals` is the sum of their rows in one run's `item_statistics`."""
        if self._corpus_metric:
            return self._corpus_metric.compute_score(totals)
        mean = statistics.compute_mean_score(totals)
        if self.metric.partition("/")[2] == "perplexity":
            return float(np.exp(mean))
        return mean

    @cached_property
    def full_and_resampled_scores(self) -> Array | None:
        """The score on the whole test set, followed by those on its resamples or, for a series, its blocks."""
        if not self.item_statistics:
            return None
        if self.overlapping_window_count:
            return statistics.compute_block_scores(
                self.item_statistics, self.compute_score, self.overlapping_window_count
            )
        return statistics.compute_bootstrap_scores(self.item_statistics, self.compute_score)


def _compare_over_seeds(summary: VariantSummary, baseline: VariantSummary) -> Comparison | None:
    if not summary.variant.is_external:
        return statistics.run_welch_test(summary.get_sample(), baseline.get_sample())
    difference = statistics.run_prediction_interval_test(summary.get_sample(), baseline.get_sample())
    if difference and not summary.item_test:  # Its variance over seeds is unknown, so a claim needs both tests.
        return Comparison(difference.value)
    return difference


def _compare_over_items(summary: VariantSummary, baseline: VariantSummary) -> Comparison | None:
    if summary.full_and_resampled_scores is None or baseline.full_and_resampled_scores is None:
        return None
    if summary.overlapping_window_count:
        value_range = statistics.get_common_range(summary.get_sample(), baseline.get_sample())
        return statistics.run_block_t_test(
            summary.full_and_resampled_scores, baseline.full_and_resampled_scores, value_range
        )
    item_count = len(summary.item_statistics[0])
    return statistics.run_paired_bootstrap(
        summary.full_and_resampled_scores, baseline.full_and_resampled_scores, item_count
    )


class Analysis:
    """The comparison of the variants of `study` on its metric, or on another `column` of its table.

    `corpus_metrics` holds the metrics that are not means over the items, by their names without a split.
    """

    def __init__(
        self, study: StudyRecord, corpus_metrics: Mapping[str, CorpusMetric], column: str | None = None
    ) -> None:
        self.study = study
        self._corpus_metrics = corpus_metrics
        if column is None:
            self.metric = study.metric
            self.lower_is_better = study.lower_is_better
        else:
            self.metric = column
            self.lower_is_better = study.table[column]
        self.corpus_metric = self._get_corpus_metric(self.metric)
        self.footnotes = collect_footnotes(study)
        self.summaries: list[VariantSummary] = []
        self.summaries_by_name: dict[str, VariantSummary] = {}
        self.scored_summaries: list[VariantSummary] = []  # Those with at least one included run.
        for variant in study.variants:
            summary = VariantSummary(variant, self.metric, study, self.footnotes, self.corpus_metric)
            self.summaries.append(summary)
            self.summaries_by_name[variant.name] = summary
            if summary.included_runs:
                self.scored_summaries.append(summary)
        self._compare_with_baselines()

    def _get_corpus_metric(self, metric: str) -> CorpusMetric | None:
        return self._corpus_metrics.get(metric.rpartition("/")[2])

    def _compare_with_baselines(self) -> None:
        seed_differences = []
        item_differences = []
        for summary in self.scored_summaries:
            baseline = self.get_baseline(summary)
            if summary is baseline or not baseline.included_runs:
                continue
            summary.is_incomparable = not summary.is_comparable_with(baseline, self.metric)
            if summary.is_incomparable:
                continue
            summary.item_test = _compare_over_items(summary, baseline)
            summary.seed_test = _compare_over_seeds(summary, baseline)
            if summary.item_test:
                item_differences.append(summary.item_test)
            if summary.seed_test:
                seed_differences.append(summary.seed_test)
        statistics.apply_holm_correction(seed_differences)
        statistics.apply_holm_correction(item_differences)

    def get_baseline(self, summary: VariantSummary) -> VariantSummary:
        return self.summaries_by_name[summary.variant.baseline]

    def get_verdict(self, summary: VariantSummary) -> Verdict | None:
        """Return how `summary` compares with its baseline, or None if the seeds allow no test."""
        difference = summary.seed_test
        if difference is None or difference.p_value is None:
            return None
        p_value = difference.p_value
        # An external system has no seeds, so it must also differ on resamples of the test set.
        if summary.variant.is_external and summary.item_test and summary.item_test.p_value is not None:
            p_value = max(p_value, summary.item_test.p_value)
        if p_value >= statistics.ALPHA:
            return "unclear"
        if (difference.value < 0) == self.lower_is_better:
            return "better"
        return "worse"

    @property
    def comparison_count(self) -> int:
        """The number of tests over seeds that Holm's correction covers."""
        return sum(self.get_verdict(summary) is not None for summary in self.summaries)

    @property
    def common_baseline(self) -> str | None:
        """The name of the baseline, if all variants have the same one."""
        baselines = {summary.variant.baseline for summary in self.summaries}
        if len(baselines) != 1:
            return None
        return baselines.pop()

    @property
    def is_synthetic(self) -> bool:
        for variant in self.study.variants:
            for run in variant.runs:
                if run.result.get("synthetic"):
                    return True
        return False

    def select_with_predictions(self, file_name: str) -> list[VariantSummary]:
        """Return the variants that have this predictions file and the same test set as the first of them."""
        summaries_by_digest: dict[str | None, list[VariantSummary]] = {}
        for summary in self.scored_summaries:
            run = summary.included_runs[0]
            if not summary.variant.is_external and (run.test_directory.predictions / file_name).exists():
                summaries_by_digest.setdefault(run.result["data_digests"].get("test"), []).append(summary)
        return next(iter(summaries_by_digest.values()), [])

    @cached_property
    def decimals(self) -> int:
        return self.choose_decimals(self.metric)

    def choose_decimals(self, metric: str) -> int:
        """Return the decimals that `metric` declares, or else enough for the smallest mean to have four digits.

        Up to two more are added if a variant would otherwise look equal to its baseline.
        """
        means_by_name = {}
        for summary in self.scored_summaries:
            mean = summary.get_sample(metric).mean
            if mean is not None:
                means_by_name[summary.name] = mean

        corpus_metric = self._get_corpus_metric(metric)
        if corpus_metric:
            min_decimals = corpus_metric.decimals
        else:
            smallest_mean = min((abs(mean) for mean in means_by_name.values() if mean != 0), default=1.0)
            min_decimals = int(np.clip(3 - np.floor(np.log10(smallest_mean)), 0, 15))

        decimals = min_decimals
        for name, mean in means_by_name.items():
            baseline_mean = means_by_name.get(self.summaries_by_name[name].variant.baseline, mean)
            decimals = max(decimals, choose_nonzero_decimals(mean - baseline_mean, min_decimals))
        return min(decimals, min_decimals + 2)
