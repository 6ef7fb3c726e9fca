"""Learns how near to its goal a step must come to end the episode, where the reward is dense."""

import math

import numpy as np

from mpirl.storage.state import Stateful


class GoalTolerance(Stateful):
    """An estimate of how near to its goal a step must come for the task to end the episode.

    It is a pair of bounds, from the steps that did and did not end at their goal. Nearness is
    measured as a shortfall: how much less reward a step got than it would have got exactly at the
    goal. A sparse reward has no shortfall at a success, so nothing is learned.
    """

    saved = ("largest_ending", "smallest_continuing")

    def __init__(self) -> None:
        self.largest_ending = 0.0
        self.smallest_continuing = math.inf

    @property
    def is_needed(self) -> bool:
        """Whether an episode has ended at its goal with less than the full reward."""
        return self.largest_ending > 0

    def add_ending(self, shortfall: float) -> None:
        """Widen the estimated goal tolerance by a step that ended its episode at the goal."""
        self.largest_ending = max(self.largest_ending, shortfall)

    def add_continuing(self, shortfalls: np.ndarray) -> None:
        """Bound the estimated goal tolerance from above by steps that did not terminate."""
        self.smallest_continuing = float(shortfalls.min(initial=self.smallest_continuing))

    def covers(self, shortfalls: np.ndarray) -> np.ndarray:
        """Tell which steps are near enough to their goal to end the episode.

        A step's shortfall is how much less reward it got than it would have got exactly at the
        goal. The bounds from ending and from continuing steps must both agree. Otherwise one
        success that the reward does not explain would make every step terminal.
        """
        is_hit = shortfalls <= 0
        if self.smallest_continuing == math.inf:
            return is_hit
        is_within = (shortfalls <= self.largest_ending) & (shortfalls < self.smallest_continuing)
        return is_hit | is_within
