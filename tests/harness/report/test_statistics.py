"""The intervals and tests agree with SciPy's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from seqlab.harness.report.statistics import (
    Comparison,
    Sample,
    apply_holm_correction,
    compute_block_scores,
    compute_bootstrap_scores,
    compute_mean_score,
    run_block_t_test,
    run_paired_bootstrap,
    run_welch_test,
)
from seqlab.harness.report.tables import format_difference

ACCURACIES = st.lists(st.floats(0, 1).map(lambda value: round(value, 4)), min_size=2, max_size=4)


def build_item_statistics(values):
    """Return the statistics of one run on a mean metric: each item has its value and a count of 1."""
    return [np.stack([values, np.ones_like(values)], axis=1)]


def assert_matches_scipy(difference, expected):
    assert difference.p_value == pytest.approx(expected.pvalue)
    assert difference.interval == pytest.approx(expected.confidence_interval())


def test_a_sample_has_its_mean_sample_deviation_and_t_interval():
    sample = Sample([20, 22, 24])
    assert sample.mean == 22
    assert sample.std == 2
    assert sample.interval == pytest.approx(stats.ttest_1samp([20, 22, 24], 0).confidence_interval())


@given(st.sampled_from([(2, 2), (3, 3), (4, 6), (5, 4), (6, 6)]), st.integers(0, 99))
def test_the_test_over_seeds_is_welchs(seed_counts, seed):
    seed_count, baseline_seed_count = seed_counts
    rng = np.random.default_rng(seed)
    scores = rng.normal(1, 3, seed_count).tolist()
    baseline_scores = rng.normal(0, 1, baseline_seed_count).tolist()
    difference = run_welch_test(Sample(scores), Sample(baseline_scores))
    assert_matches_scipy(difference, stats.ttest_ind(scores, baseline_scores, equal_var=False))


@given(st.integers(2, 6), st.integers(0, 99))
def test_the_test_against_a_deterministic_baseline_is_the_one_sample_t_test(seed_count, seed):
    scores = np.random.default_rng(seed).normal(1, 3, seed_count).tolist()
    difference = run_welch_test(Sample(scores), Sample([0.5], is_deterministic=True))
    assert difference.p_value == pytest.approx(stats.ttest_1samp(scores, 0.5).pvalue)


@pytest.mark.parametrize(("scores", "baseline_scores"), [([1], [2, 3]), ([1, 2], [3]), ([0.1] * 3, [0.7] * 3)])
def test_one_seed_or_no_variance_gives_no_p_value(scores, baseline_scores):
    assert run_welch_test(Sample(scores), Sample(baseline_scores)).p_value is None


def test_holms_correction_adjusts_the_p_values_and_skips_missing_ones():
    differences = [Comparison(0, p_value=p_value) for p_value in (0.04, 0.01, None, 0.03, 0.5)]
    apply_holm_correction(differences)
    assert [difference.p_value for difference in differences] == pytest.approx([0.09, 0.04, None, 0.09, 0.5])


def test_the_bootstrap_gives_identical_systems_a_p_value_of_1():
    scores = compute_bootstrap_scores(build_item_statistics(np.random.default_rng(0).random(200)), compute_mean_score)
    assert run_paired_bootstrap(scores, scores, 200) == Comparison(0, (0, 0), 1)


def test_the_bootstrap_agrees_with_the_paired_t_test():
    rng = np.random.default_rng(1)
    baseline_values = rng.normal(50, 10, 500)
    values = baseline_values + rng.normal(0.1, 1, 500)
    scores = compute_bootstrap_scores(build_item_statistics(values), compute_mean_score)
    baseline_scores = compute_bootstrap_scores(build_item_statistics(baseline_values), compute_mean_score)
    expected = stats.ttest_rel(values, baseline_values).confidence_interval()
    assert run_paired_bootstrap(scores, baseline_scores, 500).interval == pytest.approx(expected, abs=0.015)


def test_the_test_over_blocks_is_the_paired_t_test():
    values, baseline_values = np.random.default_rng(0).random((2, 600))
    scores = compute_block_scores(build_item_statistics(values), compute_mean_score, 5)
    baseline_scores = compute_block_scores(build_item_statistics(baseline_values), compute_mean_score, 5)
    expected = stats.ttest_rel(values.reshape(6, -1).mean(axis=1), baseline_values.reshape(6, -1).mean(axis=1))
    assert_matches_scipy(run_block_t_test(scores, baseline_scores), expected)


def test_blocks_shorter_than_the_overlap_of_windows_give_no_scores():
    assert compute_block_scores(build_item_statistics(np.ones(600)), compute_mean_score, 101) is None


def test_a_block_without_a_score_gives_no_p_value():
    scores = np.array([2, 1, 2, 3, np.nan, 2, 2])
    assert run_block_t_test(scores, scores / 2) == Comparison(1)


@given(ACCURACIES)
def test_the_interval_of_a_mean_stays_within_the_value_range(accuracies):
    interval = Sample(accuracies, value_range=(0, 1)).interval
    if interval is not None:
        low, high = interval
        assert 0 <= low <= high <= 1


@given(ACCURACIES, ACCURACIES)
def test_the_interval_of_a_difference_stays_within_the_width_of_the_value_range(accuracies, baseline_accuracies):
    difference = run_welch_test(Sample(accuracies, value_range=(0, 1)), Sample(baseline_accuracies, value_range=(0, 1)))
    if difference.interval is not None:
        low, high = difference.interval
        assert -1 <= low <= high <= 1


def test_the_interval_of_an_accuracy_in_percent_is_not_clipped_at_1():
    _, high = Sample([97, 98, 99], value_range=(0, 1)).interval
    assert high > 99


@pytest.mark.parametrize(
    ("item_count", "gap", "expected"), [(1000, 5.0, "<0.002"), (10, 5.0, "<0.013"), (1000, 0.0, "1.000")]
)
def test_the_bootstraps_minimum_p_value_is_printed_as_a_bound(item_count, gap, expected):
    values = np.random.default_rng(0).random(item_count)
    scores = compute_bootstrap_scores(build_item_statistics(values + gap), compute_mean_score)
    baseline_scores = compute_bootstrap_scores(build_item_statistics(values), compute_mean_score)
    _, _, p_value = format_difference(run_paired_bootstrap(scores, baseline_scores, item_count), decimals=1)
    assert p_value == expected
