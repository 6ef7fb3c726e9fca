"""Learning curves: one logged value over the course of a run."""

import math
from typing import NamedTuple

import numpy as np

from mpirl.results.keys import Direction


class Curve(NamedTuple):
    """A learning curve: a logged value `y` against an axis `x` that never falls, such as steps."""

    x: np.ndarray
    y: np.ndarray

    def downsampled(self, max_points: int) -> "Curve":
        """Return the curve with neighbouring points averaged, to at most `max_points` of them.

        They span the same range of x.
        """
        if len(self.x) <= max_points:
            return self
        starts = np.linspace(0, len(self.x), max_points, endpoint=False).astype(int)
        counts = np.diff(starts, append=len(self.x))
        x, y = (np.add.reduceat(values, starts) / counts for values in self)
        x[[0, -1]] = self.x[[0, -1]]
        return Curve(x, y)

    def first_crossing(self, threshold: float, direction: Direction) -> float:
        """Return the first x at which y is as good as `threshold`, or infinity if it never is."""
        shortfall = threshold - self.y if direction == "maximize" else self.y - threshold
        # A mean of successes may fall a rounding error short of its true value.
        reached = self.x[shortfall <= 1e-9 * abs(threshold)]
        return float(reached[0]) if len(reached) else math.inf


def trailing_mean(values: np.ndarray, window: int) -> np.ndarray:
    """Replace each value by the mean of the last `window` values, or of as many as there are."""
    if window == 1 or not len(values):
        return values
    window = min(window, len(values))
    sums = np.convolve(values, np.ones(window))[: len(values)]
    return sums / np.minimum(np.arange(1, len(values) + 1), window)
