"""Each statistical statement of a report holds in simulated studies. The tolerances allow for the sampling error."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import signal, stats
from scipy.ndimage import uniform_filter1d

from seqlab.harness.report import statistics
from seqlab.harness.report.findings import are_still_improving, describe_power
from seqlab.harness.report.statistics import (
    ALPHA,
    Sample,
    compute_mean_score,
    compute_minimum_detectable_effect,
    compute_power,
    compute_required_seed_count,
)

STUDY_COUNT = 20_000


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def draw_scores(rng, deviations, seed_counts):
    """Return for each side the scores of shape (STUDY_COUNT, seed_count), with a true mean of 0."""
    return [rng.normal(0, std, (STUDY_COUNT, count)) for std, count in zip(deviations, seed_counts, strict=True)]


def estimate_difference(scores, baseline_scores):
    """Return each study's difference of means, its standard error and its degrees of freedom."""
    variances = np.column_stack([scores.var(axis=1, ddof=1), baseline_scores.var(axis=1, ddof=1)])
    seed_counts = [scores.shape[1], baseline_scores.shape[1]]
    standard_errors, degrees_of_freedom = statistics.compute_welch_standard_error(variances, seed_counts)
    return scores.mean(axis=1) - baseline_scores.mean(axis=1), standard_errors, degrees_of_freedom


def compute_p_values(scores, baseline_scores):
    return statistics.compute_t_p_value(*estimate_difference(scores, baseline_scores))


def make_sample(mean, deviation, seed_count, value_range=statistics.UNBOUNDED):
    values = mean + deviation * stats.zscore(np.arange(seed_count), ddof=1)
    return Sample(values.tolist(), value_range=value_range)


def build_item_statistics(values):
    return np.stack([values, np.ones_like(values)], axis=-1)


@pytest.mark.parametrize("seed_count", [2, 3, 10])
def test_the_interval_of_a_mean_covers_the_true_mean(rng, seed_count):
    (scores,) = draw_scores(rng, [1], [seed_count])
    low, high = statistics.compute_t_interval(scores.mean(axis=1), stats.sem(scores, axis=1), seed_count - 1)
    assert Sample(scores[0].tolist()).interval == pytest.approx((low[0], high[0]))
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(1 - ALPHA, abs=0.005)


def test_the_interval_of_runs_that_succeed_or_fail_has_the_documented_coverage(rng):
    scores = rng.choice([-1, 1], (STUDY_COUNT, 3)) + rng.normal(0, 0.01, (STUDY_COUNT, 3))
    low, high = statistics.compute_t_interval(scores.mean(axis=1), stats.sem(scores, axis=1), 2)
    assert np.mean((low < 0) & (high > 0)) == pytest.approx(0.75, abs=0.02)


@pytest.mark.parametrize("seed_counts", [(2, 2), (3, 3), (5, 5), (2, 3), (2, 10), (3, 10), (4, 10)])
def test_the_test_over_seeds_and_its_interval_hold_their_level(rng, seed_counts):
    for deviation in (0.2, 1, 2, 4, 10):
        scores = draw_scores(rng, [deviation, 1], seed_counts)
        p_values = compute_p_values(*scores)
        low, high = statistics.compute_t_interval(*estimate_difference(*scores))
        first_difference = statistics.run_welch_test(*(Sample(side[0].tolist()) for side in scores))
        assert first_difference.p_value == pytest.approx(p_values[0])
        assert first_difference.interval == pytest.approx((low[0], high[0]))
        assert np.array_equal(p_values < ALPHA, (low > 0) | (high < 0))
        assert np.mean(p_values < ALPHA) < 0.067
        assert np.mean(p_values < 0.01) < 0.021


def test_variants_that_share_their_seeds_noise_get_fewer_false_positives(rng):
    shared_noise, scores, baseline = draw_scores(rng, [1, 1, 1], [3, 3, 3])
    assert np.mean(compute_p_values(shared_noise + scores, shared_noise + baseline) < ALPHA) < ALPHA / 2


@pytest.mark.parametrize(("seed_count", "true_effect_count"), [(3, 0), (10, 0), (10, 3)])
def test_holms_correction_limits_the_probability_of_any_false_finding(rng, seed_count, true_effect_count):
    baseline, *variants = draw_scores(rng, [1] * 6, [seed_count] * 6)
    for index in range(true_effect_count):
        variants[index] += 5
    p_values = np.column_stack([compute_p_values(variant, baseline) for variant in variants])
    is_finding = statistics.compute_holm_p_values(p_values) < ALPHA
    assert is_finding[:, :true_effect_count].all()
    assert 0.015 < is_finding[:, true_effect_count:].any(axis=1).mean() < ALPHA


@pytest.mark.parametrize("seed_count", [2, 3, 10])
def test_an_external_system_that_is_one_more_seed_is_called_different_at_the_level(rng, seed_count):
    external, baseline = draw_scores(rng, [1, 1], [1, seed_count])
    errors = statistics.compute_prediction_standard_error(baseline.std(axis=1, ddof=1), seed_count)
    p_values = statistics.compute_t_p_value(external[:, 0] - baseline.mean(axis=1), errors, seed_count - 1)
    first_difference = statistics.run_prediction_interval_test(
        Sample(external[0].tolist(), True), Sample(baseline[0].tolist())
    )
    assert first_difference.p_value == pytest.approx(p_values[0])
    assert np.mean(p_values < ALPHA) == pytest.approx(ALPHA, abs=0.005)


def run_bootstraps(values):
    """Return the paired bootstrap of each study. `values` has the shape (2 systems, studies, items)."""
    item_count = values.shape[-1]
    indices = np.random.default_rng(0).integers(item_count, size=(statistics.RESAMPLE_COUNT, item_count))
    multiplicities = [np.ones(item_count), *(np.bincount(row, minlength=item_count) for row in indices)]
    scores = values @ np.transpose(multiplicities) / item_count
    first_scores = statistics.compute_bootstrap_scores([build_item_statistics(values[0, 0])], compute_mean_score)
    assert first_scores == pytest.approx(scores[0, 0])
    return [statistics.run_paired_bootstrap(*pair, item_count) for pair in zip(*scores, strict=True)]


def compute_rejection_rate(differences):
    return np.mean([difference.p_value < ALPHA for difference in differences])


def compute_coverage_of_zero(differences):
    low, high = np.transpose([difference.interval for difference in differences])
    return np.mean((low <= 1e-9) & (high >= -1e-9))


@pytest.mark.parametrize(("item_count", "is_accuracy"), [(10, False), (200, False), (30, True)])
def test_the_paired_bootstrap_and_its_interval_hold_their_level(rng, item_count, is_accuracy):
    shape = (2, 1000, item_count)
    values = (rng.random(shape) < 0.8).astype(float) if is_accuracy else rng.normal(size=shape)
    differences = run_bootstraps(values)
    assert 0.025 < compute_rejection_rate(differences) < 0.07
    assert 0.93 < compute_coverage_of_zero(differences) < 0.985


def test_the_paired_bootstrap_of_ten_skewed_differences_has_the_documented_excess_of_false_positives(rng):
    values = np.stack([rng.exponential(1, (1000, 10)), np.ones((1000, 10))])  # Both systems have a mean of 1.
    assert compute_rejection_rate(run_bootstraps(values)) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize(("correlation", "horizon"), [(0.0, 24), (0.9, 1), (0.95, 12), (0.98, 24)])
def test_the_test_over_blocks_holds_its_level_and_detects_a_worse_forecaster(rng, correlation, horizon):
    noise = signal.lfilter([1], [1, -correlation], rng.normal(size=(2, 600, 2298)))[..., 300:]
    window_errors = uniform_filter1d(noise**2, horizon)  # (forecasters, studies, windows)
    block_means = window_errors.reshape(2, 600, statistics.BLOCK_COUNT, -1).mean(axis=-1)
    scores = np.concatenate([block_means.mean(axis=-1, keepdims=True), block_means], axis=-1)
    first_statistics = [build_item_statistics(window_errors[0, 0])]
    first_scores = statistics.compute_block_scores(first_statistics, compute_mean_score, 2 * horizon - 1)
    assert first_scores == pytest.approx(scores[0, 0])

    differences = list(map(statistics.run_block_t_test, scores[0], scores[1]))
    assert 0.025 < compute_rejection_rate(differences) < 0.075
    assert 0.925 < compute_coverage_of_zero(differences) < 0.975
    differences = list(map(statistics.run_block_t_test, 4 * scores[0, :100], scores[1, :100]))
    assert compute_rejection_rate(differences) > 0.8


@pytest.mark.parametrize(
    ("deviations", "seed_count", "comparison_count"),
    [((1, 1), 3, 1), ((1, 1), 3, 5), ((1, 1), 2, 1), ((5, 1), 3, 16), ((1, 2), 8, 4)],
)
def test_the_stated_difference_is_significant_with_the_stated_power(rng, deviations, seed_count, comparison_count):
    samples = [make_sample(mean, std, seed_count) for mean, std in zip((1, 0), deviations, strict=True)]
    note = describe_power(*samples, comparison_count, decimals=3)
    effect = float(re.search(r"80% power for a difference of ([\d.]+)\.", note)[1])
    scores, baseline = draw_scores(rng, deviations, [seed_count] * 2)
    p_values = [stats.ttest_ind(scores + effect, baseline, axis=1, equal_var=False).pvalue]
    for other in draw_scores(rng, [1] * (comparison_count - 1), [seed_count] * (comparison_count - 1)):
        p_values.append(compute_p_values(other, baseline))
    is_significant = statistics.compute_holm_p_values(np.column_stack(p_values))[:, 0] < ALPHA
    assert is_significant.mean() == pytest.approx(0.8, abs=0.012)


@pytest.mark.parametrize("seed_counts", [(2, 5), (4, 9)])
def test_the_power_with_unequal_seed_counts_is_right(rng, seed_counts):
    effect = compute_minimum_detectable_effect([2, 1], seed_counts, 0.01)
    scores, baseline = draw_scores(rng, [2, 1], seed_counts)
    assert np.mean(compute_p_values(scores + effect, baseline) < 0.01) == pytest.approx(0.8, abs=0.01)


def test_the_power_against_an_exact_baseline_is_right(rng):
    (scores,) = draw_scores(rng, [2e-8], [3])
    effect = compute_minimum_detectable_effect([2e-8], [3], 0.01)
    assert np.mean(stats.ttest_1samp(scores + effect, 0, axis=1).pvalue < 0.01) == pytest.approx(0.8, abs=0.01)


def test_the_power_for_no_difference_is_the_level():
    assert compute_power(0, [1], [3], 0.01) == pytest.approx(0.01)


@pytest.mark.parametrize(("difference", "alpha"), [(3, 0.05), (2, 0.01), (1.5, 0.025)])
def test_the_stated_seed_count_is_the_minimum_with_the_stated_power(rng, difference, alpha):
    required_count = compute_required_seed_count(difference, [1, 1], alpha)
    powers = []
    for seed_count in (required_count - 1, required_count):
        scores, baseline = draw_scores(rng, [1, 1], [seed_count] * 2)
        powers.append(np.mean(stats.ttest_ind(scores + difference, baseline, axis=1, equal_var=False).pvalue < alpha))
    power_with_one_fewer, power = powers
    assert power_with_one_fewer < 0.8 < power
    note = describe_power(make_sample(difference, 1, 2), make_sample(0, 1, 2), round(ALPHA / alpha), 1)
    assert f"would need {required_count} seeds" in note


def test_the_note_on_power_states_no_difference_beyond_the_metrics_range():
    note = describe_power(make_sample(60, 35, 3, (0, 100)), make_sample(59, 1, 3, (0, 100)), 3, 1)
    assert "less than 80% power for any difference within the metric's range" in note
    assert "over 100 seeds" in note


def compute_still_improving_rate(validation_scores):
    """Return the share of studies that are noted as still improving. The shape is (studies, seeds, validations)."""
    is_noted = []
    for study_scores in validation_scores:
        runs = []
        for run_scores in study_scores:
            history = [{"score": score} for score in run_scores]
            result = {"best_step": run_scores.argmax(), "steps": len(run_scores) - 1}
            runs.append(SimpleNamespace(history=history, result=result))
        is_noted.append(are_still_improving(runs, "score"))
    return np.mean(is_noted)


def test_runs_on_a_noisy_plateau_are_seldom_noted_as_improving(rng):
    assert compute_still_improving_rate(rng.normal(10, 1, (1000, 3, 10))) < ALPHA


def test_runs_with_a_rising_score_are_noted_as_improving(rng):
    assert compute_still_improving_rate(rng.normal(10, 1, (100, 3, 10)) + 3 * np.arange(10)) > 0.95
