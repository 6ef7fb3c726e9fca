"""One value over the course of a run."""

import math
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    x: np.ndarray  # rising
    y: np.ndarray

    def thinned(self, most: int) -> "Curve":
        """At most so many points, each the mean of neighbouring rows, over the same range."""
        if len(self.x) <= most:
            return self
        starts = np.linspace(0, len(self.x), most, endpoint=False).astype(int)
        counts = np.diff(starts, append=len(self.x))
        x, y = (np.add.reduceat(values, starts) / counts for values in self)
        x[[0, -1]] = self.x[[0, -1]]
        return Curve(x, y)

    def first_at(self, threshold: float) -> float:
        """Where it first is at least `threshold`; infinity if it never is."""
        # A mean of successes may fall a rounding error short of its true value.
        reached = self.x[self.y >= threshold - 1e-9 * abs(threshold)]
        return float(reached[0]) if len(reached) else math.inf


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Each value averaged with those before it, up to `window` in all."""
    if window == 1 or not len(values):
        return values
    window = min(window, len(values))
    sums = np.convolve(values, np.ones(window))[: len(values)]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)
