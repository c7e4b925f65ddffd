"""Confidence intervals, significance tests and power, over seeds and test items. docs/studies.md gives the reasons."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, stats

ALPHA = 0.05
TARGET_POWER = 0.8
MAX_SEED_COUNT = 100  # The limit of `compute_required_seed_count`.
RESAMPLE_COUNT = 1_000
BLOCK_COUNT = 6  # The consecutive blocks of a test series. More would not be independent, and fewer would lack power.
_MIN_BOOTSTRAP_ITEM_COUNT = 10  # With fewer, a bootstrap interval is much too narrow.
_MIN_SEED_COUNT_FOR_WELCH = 4
_MAX_INDICES_PER_CHUNK = 2**24  # It limits the memory of the bootstrap.
_QUADRATURE_POINT_COUNT = 200

Array = NDArray[Any]
FloatOrArray = float | Array
Interval = tuple[float, float]
ScoreFunction = Callable[[Array], float]  # It maps the sum of some items' statistics to the score of those items.

UNBOUNDED = (-math.inf, math.inf)


def compute_t_interval(estimate: FloatOrArray, standard_error: FloatOrArray, degrees_of_freedom: FloatOrArray) -> Array:
    """Return the lower and upper bounds of the 1 - ALPHA confidence interval, stacked on a new first axis."""
    return np.array(stats.t.interval(1 - ALPHA, degrees_of_freedom, estimate, standard_error))


def compute_t_p_value(estimate: FloatOrArray, standard_error: FloatOrArray, degrees_of_freedom: FloatOrArray) -> Array:
    """Return the two-sided p-value for the hypothesis that the expectation of `estimate` is 0."""
    return np.asarray(2 * stats.t.sf(np.abs(estimate) / standard_error, degrees_of_freedom))


def _clip_interval(interval: Array, value_range: Interval) -> Interval:
    """Clip `interval` to `value_range`. The true value lies in that range, so the coverage is unchanged."""
    low, high = np.clip(interval, *value_range)
    return float(low), float(high)


def _get_difference_range(value_range: Interval) -> Interval:
    low, high = value_range
    return low - high, high - low


@dataclass
class Sample:
    """One variant's scores over its seeds."""

    values: Sequence[float]
    is_deterministic: bool = False  # No seed affects it, so a single value is exact.
    value_range: Interval = UNBOUNDED

    def __post_init__(self) -> None:
        low, high = self.value_range
        if not all(low <= value <= high + 1e-6 for value in self.values):
            self.value_range = UNBOUNDED  # A subclass of a task may rescale a metric and inherit its range.

    @property
    def count(self) -> int:
        return len(self.values)

    @property
    def mean(self) -> float | None:
        if not self.values:
            return None
        return float(np.mean(self.values))

    @property
    def std(self) -> float | None:
        if self.count < 2:
            return None
        if len(set(self.values)) == 1:
            return 0.0  # np.std may return a rounding error.
        return float(np.std(self.values, ddof=1))

    @property
    def interval(self) -> Interval | None:
        if self.mean is None or not self.std:
            return None
        standard_error = self.std / self.count**0.5
        return _clip_interval(compute_t_interval(self.mean, standard_error, self.count - 1), self.value_range)


@dataclass
class Comparison:
    """A variant's score minus its baseline's."""

    value: float
    interval: Interval | None = None  # It is not corrected for multiple comparisons.
    p_value: float | None = None  # None if the variance is zero or cannot be estimated, as with one seed.
    is_p_value_upper_bound: bool = False  # No resample was as extreme as `value`, so `p_value` is the test's minimum.


def get_common_range(sample: Sample, baseline: Sample) -> Interval:
    """Return the smallest range that contains the value ranges of `sample` and `baseline`."""
    bounds = [*sample.value_range, *baseline.value_range]
    return min(bounds), max(bounds)


def _run_t_test(estimate: float, standard_error: float, degrees_of_freedom: float, value_range: Interval) -> Comparison:
    interval = compute_t_interval(estimate, standard_error, degrees_of_freedom)
    p_value = float(compute_t_p_value(estimate, standard_error, degrees_of_freedom))
    return Comparison(estimate, _clip_interval(interval, _get_difference_range(value_range)), p_value)


def needs_conservative_degrees_of_freedom(seed_counts: Sequence[int]) -> bool:
    """Return whether `seed_counts` differ and one is so small that Welch's degrees of freedom are too high.

    With 2 seeds against 10, Welch's test rejects a true hypothesis up to 12% of the time at ALPHA = 5%.
    """
    return len(set(seed_counts)) > 1 and min(seed_counts) < _MIN_SEED_COUNT_FOR_WELCH


def compute_welch_standard_error(variances: Array | Sequence[float], seed_counts: Sequence[int]) -> tuple[Array, Array]:
    """Return the standard error of a difference of means, and its degrees of freedom.

    `variances` has the shape (..., len(seed_counts)), and holds the sample variance of each group that varies.
    """
    counts = np.array(seed_counts)
    variances_of_means = np.asarray(variances) / counts
    total_variance = variances_of_means.sum(axis=-1)
    # min(seed_counts) - 1 keeps the type I error rate at most ALPHA for any ratio of variances.
    if needs_conservative_degrees_of_freedom(seed_counts):
        degrees_of_freedom = np.full_like(total_variance, counts.min() - 1)
    else:
        degrees_of_freedom = total_variance**2 / (variances_of_means**2 / (counts - 1)).sum(axis=-1)
    return np.sqrt(total_variance), degrees_of_freedom


def run_welch_test(sample: Sample, baseline: Sample) -> Comparison | None:
    """Compare the means of `sample` and `baseline`. Against a deterministic value, this is the one-sample t-test."""
    if sample.mean is None or baseline.mean is None:
        return None
    difference = sample.mean - baseline.mean
    variances = []
    seed_counts = []
    for group in (sample, baseline):
        if group.count == 1 and not group.is_deterministic:
            return Comparison(difference)
        if group.std:
            variances.append(group.std**2)
            seed_counts.append(group.count)
    if not variances:
        return Comparison(difference)
    standard_error, degrees_of_freedom = compute_welch_standard_error(variances, seed_counts)
    return _run_t_test(difference, float(standard_error), float(degrees_of_freedom), get_common_range(sample, baseline))


def compute_prediction_standard_error(std: FloatOrArray, seed_count: int) -> Array:
    """Return the standard error of one further score minus the mean of `seed_count` scores with this `std`."""
    return np.asarray(std) * math.sqrt(1 + 1 / seed_count)


def run_prediction_interval_test(sample: Sample, baseline: Sample) -> Comparison | None:
    """Test whether the single score in `sample` lies in the prediction interval of the scores of `baseline`.

    An external system is one trained model, and its score is not the exact mean of its method.
    """
    if sample.mean is None or baseline.mean is None:
        return None
    difference = sample.mean - baseline.mean
    if not baseline.std:
        return Comparison(difference)
    standard_error = float(compute_prediction_standard_error(baseline.std, baseline.count))
    return _run_t_test(difference, standard_error, baseline.count - 1, get_common_range(sample, baseline))


def compute_holm_p_values(p_values: Array) -> Array:
    """Return the Holm-adjusted `p_values` along the last axis, which bound the family-wise error rate."""
    order = np.argsort(p_values, axis=-1)
    factors = np.arange(p_values.shape[-1], 0, -1)
    sorted_p_values = np.take_along_axis(p_values, order, axis=-1)
    adjusted = np.maximum.accumulate(sorted_p_values * factors, axis=-1).clip(max=1)
    return np.take_along_axis(adjusted, np.argsort(order, axis=-1), axis=-1)


def apply_holm_correction(differences: Sequence[Comparison]) -> None:
    """Replace the p-value of each of `differences` that has one by its Holm-adjusted value."""
    tested = [difference for difference in differences if difference.p_value is not None]
    adjusted = compute_holm_p_values(np.array([difference.p_value for difference in tested]))
    for difference, p_value in zip(tested, adjusted, strict=True):
        difference.p_value = float(p_value)


@dataclass(frozen=True)
class CorpusMetric:
    """A metric that is not a mean over the items, such as BLEU."""

    compute_score: ScoreFunction
    decimals: int


def compute_mean_score(totals: Array) -> float:
    """Return the mean for `totals`, which starts with a sum and a count. It is NaN if the count is 0."""
    value_sum, count = totals[:2]
    if count == 0:
        return np.nan
    return float(value_sum / count)


def compute_bootstrap_scores(statistics_by_run: Sequence[Array], compute_score: ScoreFunction) -> Array | None:
    """Return the runs' mean score on the test set, followed by that on each resample. None if the items are too few.

    Each array in `statistics_by_run` has the shape (items, statistics). The seed is fixed, so all variants get the
    same resamples, which pairs them.
    """
    item_count = len(statistics_by_run[0])
    if item_count < _MIN_BOOTSTRAP_ITEM_COUNT:
        return None
    item_statistics = np.concatenate(statistics_by_run, axis=1).astype(float)  # (items, runs * statistics)
    rng = np.random.default_rng(0)
    chunks = [item_statistics.sum(axis=0, keepdims=True)]
    chunk_size = max(1, _MAX_INDICES_PER_CHUNK // item_count)
    for start in range(0, RESAMPLE_COUNT, chunk_size):
        indices = rng.integers(item_count, size=(min(chunk_size, RESAMPLE_COUNT - start), item_count))
        multiplicities = np.stack([np.bincount(row, minlength=item_count) for row in indices])
        chunks.append(multiplicities @ item_statistics)
    totals = np.concatenate(chunks).reshape(RESAMPLE_COUNT + 1, len(statistics_by_run), -1)
    return np.apply_along_axis(compute_score, -1, totals).mean(axis=1)


def run_paired_bootstrap(scores: Array, baseline_scores: Array, item_count: int) -> Comparison:
    """Compare two results of `compute_bootstrap_scores` on a test set of `item_count` items (Koehn 2004).

    A bootstrap distribution is too narrow by sqrt((n - 1) / n), and has normal tails where t tails are right. The
    interval and the p-value are corrected for both. Otherwise ten items would give a type I error rate of 10%.
    """
    observed = float(scores[0] - baseline_scores[0])
    resampled = scores[1:] - baseline_scores[1:]
    resampled = resampled[np.isfinite(resampled)]  # A resample may hold only items with a count of 0.
    width_ratio = math.sqrt((item_count - 1) / item_count)
    tail_probability = stats.norm.sf(stats.t.isf(ALPHA / 2, item_count - 1) / width_ratio)
    low, high = np.quantile(resampled, [tail_probability, 1 - tail_probability])
    # The tolerance counts exact ties, which are common for accuracy, as extreme despite rounding errors.
    extreme_count = np.count_nonzero(np.abs(resampled - observed) >= abs(observed) * (1 - 1e-9))
    z_score = stats.norm.isf((extreme_count + 1) / (len(resampled) + 1) / 2)
    p_value = float(compute_t_p_value(z_score * width_ratio, 1.0, item_count - 1))
    return Comparison(observed, (float(low), float(high)), p_value, is_p_value_upper_bound=bool(extreme_count == 0))


def compute_block_scores(
    statistics_by_run: Sequence[Array], compute_score: ScoreFunction, overlapping_window_count: int
) -> Array | None:
    """Return the runs' mean score on a test series, followed by that on each of its consecutive blocks.

    Return None if a block would have fewer windows than the `overlapping_window_count` that share a time step.
    """
    if len(statistics_by_run[0]) < BLOCK_COUNT * max(overlapping_window_count, 2):
        return None
    scores_by_run = []
    for item_statistics in statistics_by_run:
        subsets = [item_statistics, *np.array_split(item_statistics, BLOCK_COUNT)]
        scores_by_run.append([compute_score(subset.sum(axis=0)) for subset in subsets])
    return np.mean(scores_by_run, axis=0)


def run_block_t_test(scores: Array, baseline_scores: Array, value_range: Interval = UNBOUNDED) -> Comparison:
    """Compare two results of `compute_block_scores` by a paired t-test over the blocks.

    Errors stay correlated for far longer than windows overlap, so a block bootstrap gives too many false positives.
    """
    observed = float(scores[0] - baseline_scores[0])
    block_differences = scores[1:] - baseline_scores[1:]
    standard_error = float(block_differences.std(ddof=1)) / math.sqrt(BLOCK_COUNT)
    if standard_error > 0:
        return _run_t_test(observed, standard_error, BLOCK_COUNT - 1, value_range)
    if not block_differences.any():
        return Comparison(observed, (observed, observed), 1.0)
    return Comparison(observed)  # The difference is constant, or a block has no score.


def compute_power(difference: float, stds: Sequence[float], seed_counts: Sequence[int], alpha: float) -> float:
    """Return the probability that `run_welch_test` gives p < `alpha` if the true means differ by `difference`.

    The scores are assumed to be normal, with known standard deviations `stds`. Those and `seed_counts` have an entry
    for each group that varies, so one or two. Welch's degrees of freedom are random, and one noncentral t distribution
    overstates the power for few seeds. But given each group's share of the standardised sum of squares, they are fixed,
    and the statistic is a multiple of a noncentral t variable. That share has a beta distribution, over which the
    power is averaged.
    """
    variances = np.square(stds)
    group_degrees_of_freedom = np.array(seed_counts) - 1
    if len(seed_counts) == 1:
        shares = np.ones((1, 1))
    else:
        probabilities = (np.arange(_QUADRATURE_POINT_COUNT) + 0.5) / _QUADRATURE_POINT_COUNT
        first_fractions = stats.beta.ppf(probabilities, *(group_degrees_of_freedom / 2))
        shares = np.column_stack([first_fractions, 1 - first_fractions])
    # Shape (points, groups).
    sample_variances = variances * shares * group_degrees_of_freedom.sum() / group_degrees_of_freedom
    standard_errors, degrees_of_freedom = compute_welch_standard_error(sample_variances, seed_counts)
    true_standard_error, _ = compute_welch_standard_error(variances, seed_counts)
    critical_values = stats.t.isf(alpha / 2, degrees_of_freedom) * standard_errors / true_standard_error
    noncentrality = difference / true_standard_error
    upper_tails = stats.nct.sf(critical_values, group_degrees_of_freedom.sum(), noncentrality)
    lower_tails = stats.nct.sf(critical_values, group_degrees_of_freedom.sum(), -noncentrality)
    return float(np.mean(upper_tails + lower_tails))


def compute_minimum_detectable_effect(stds: Sequence[float], seed_counts: Sequence[int], alpha: float) -> float:
    """Return the difference for which `compute_power` is TARGET_POWER."""

    def compute_excess_power(difference: float) -> float:
        return compute_power(difference, stds, seed_counts, alpha) - TARGET_POWER

    upper_bound = max(stds)
    while compute_excess_power(upper_bound) < 0:
        upper_bound *= 4
    return float(optimize.brentq(compute_excess_power, 0, upper_bound, xtol=1e-7 * upper_bound))


def compute_required_seed_count(difference: float, stds: Sequence[float], alpha: float) -> int | None:
    """Return the fewest seeds for each group that give TARGET_POWER, or None if MAX_SEED_COUNT seeds do not."""

    def has_target_power(seed_count: int) -> bool:
        return compute_power(difference, stds, [seed_count] * len(stds), alpha) >= TARGET_POWER

    seed_counts = range(2, MAX_SEED_COUNT + 1)
    index = bisect_left(seed_counts, True, key=has_target_power)
    if index == len(seed_counts):
        return None
    return seed_counts[index]
