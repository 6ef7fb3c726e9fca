"""The interquartile mean over seeds, and its bootstrap interval (Agarwal et al. 2021)."""

import numpy as np
from scipy import stats

_VALUES_AT_ONCE = 10**7


def interquartile_mean(scores: np.ndarray, axis: int = 0) -> np.ndarray:
    """Return the mean of the middle half of the seeds. Up to three seeds, none is left out."""
    return stats.trim_mean(scores, 0.25, axis=axis)


def bootstrap_interval(scores: np.ndarray, resamples: int) -> tuple[np.ndarray, np.ndarray]:
    """Return both ends of the interquartile mean's 95% interval. `scores` is [seeds >= 2, ...]."""
    return stats.bootstrap(
        (np.sort(scores, axis=0),),  # so that the order in which runs are named does not matter
        interquartile_mean,
        n_resamples=resamples,
        batch=max(1, _VALUES_AT_ONCE // scores.size),
        method="percentile",
        rng=np.random.default_rng(0),
    ).confidence_interval
