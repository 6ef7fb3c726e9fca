"""The interquartile mean over seeds (Agarwal et al. 2021), and its 95% confidence interval."""

import numpy as np
from scipy import stats

from mpirl.results.keys import is_success_rate

_TRIMMED = 0.25  # the fraction of the seeds that is left out at each end
_VALUES_AT_ONCE = 10**7


def interquartile_mean(scores: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the mean of the middle half of the seeds. Up to three seeds, none is left out."""
    return stats.trim_mean(scores, _TRIMMED, axis=axis)


def confidence_interval(
    scores: np.ndarray, key: str, resamples: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return both ends of the interquartile mean's 95% interval. `scores` is [seeds >= 2, ...].

    It spans two intervals, since each alone is too narrow somewhere. A bootstrap never leaves the
    range of the seeds, which for two seeds misses the truth half of the time. A t interval has no
    width if the middle seeds tie, as when all but one reach a success rate of 1.
    """
    ordered = np.sort(scores, axis=0)  # so that the order in which runs are named does not matter
    ends = np.array([*_t_interval(ordered), *_bootstrap_interval(ordered, resamples)])
    if is_success_rate(key) and 0 <= scores.min() <= scores.max() <= 1:
        ends = ends.clip(0, 1)
    return ends.min(axis=0), ends.max(axis=0)


def _t_interval(ordered: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return Student's interval for a trimmed mean, with Yuen's standard error."""
    left_out = int(_TRIMMED * len(ordered))
    kept = len(ordered) - 2 * left_out
    winsorized = ordered.clip(ordered[left_out], ordered[-1 - left_out])
    standard_error = np.sqrt(len(ordered) * winsorized.var(axis=0) / (kept * (kept - 1)))
    half_width = stats.t.ppf(0.975, kept - 1) * standard_error
    mean = interquartile_mean(ordered)
    return mean - half_width, mean + half_width


def _bootstrap_interval(scores: np.ndarray, resamples: int) -> tuple[np.ndarray, np.ndarray]:
    return stats.bootstrap(
        (scores,),
        interquartile_mean,
        n_resamples=resamples,
        batch=max(1, _VALUES_AT_ONCE // scores.size),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
