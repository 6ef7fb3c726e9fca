import numpy as np
import pytest

from mpirl.results.estimates import confidence_interval


@pytest.mark.parametrize("seeds", [2, 3, 4, 5, 6, 7, 8, 12, 20])
def test_the_interval_covers_the_truth_as_often_as_it_says(seeds):
    scores = np.random.default_rng(seeds).normal(7, 3, (seeds, 2000))
    low, high = confidence_interval(scores, "test/return", resamples=100)
    assert 0.935 < np.mean((low <= 7) & (high >= 7)) < 0.995


def test_one_failed_seed_among_perfect_ones_widens_the_interval():
    low, high = confidence_interval(np.array([1.0, 1, 0, 1, 1]), "test/success_rate", 1000)
    assert low < 0.7 < high == 1


def test_only_a_success_rate_is_kept_between_0_and_1():
    scores = np.array([23, 24]) / 24
    assert confidence_interval(scores, "test/success_rate", 100) == pytest.approx((0.7145, 1), 1e-4)
    assert confidence_interval(scores, "test/return", 100)[1] > 1
