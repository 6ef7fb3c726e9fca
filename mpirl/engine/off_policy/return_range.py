"""Tracks how large a task's returns get, so that rewards can be scaled to a critic's support."""

from collections.abc import Sequence

import numpy as np

from mpirl.engine.job import Job
from mpirl.engine.stage import TASK, learned
from mpirl.settings.replay import ReplaySettings
from mpirl.storage.state import Stateful

_LONGEST_HORIZON = 1000  # in steps; it keeps returns finite when gamma is 1


class ReturnRange(Stateful):
    """The largest size of any discounted return that the workers have met so far.

    Each worker sums its rewards as G = r + gamma G. A time limit does not restart the sum, since a
    critic bootstraps past it.
    """

    saved = (learned("largest", unless_changed=TASK), "_sums")

    def __init__(self, job: Job) -> None:
        settings = job.settings_as(ReplaySettings)
        self._job, self._has_hindsight = job, settings.replay_strategy != "none"
        self._gamma = min(settings.gamma, 1 - 1 / _LONGEST_HORIZON)
        self.largest = 0.0
        self._sums = np.zeros(settings.workers)  # each worker's G

    def add(self, rewards: Sequence[np.ndarray], terminated: Sequence[np.ndarray]) -> None:
        """Take in the newest steps of each worker on this rank, in their order. Collective."""
        table = np.zeros((len(self._sums), 2))
        for worker, reward, ends in zip(self._job.hosted, rewards, terminated, strict=True):
            table[worker] = self._follow(self._sums[worker], reward.ravel(), ends.ravel() != 0)
        self._job.world.allreduce(table)
        self._sums = table[:, 0].copy()
        self.largest = max(self.largest, table[:, 1].max().item())

    def _follow(self, total: float, rewards: np.ndarray, ends: np.ndarray) -> tuple[float, float]:
        """Return a worker's discounted sum after some steps, and its largest size on the way."""
        if self._has_hindsight:
            # Each step has another goal, so sums mean nothing. But for some goal, any reward that
            # does not end the episode may go on for ever.
            lasting = np.abs(rewards) / np.where(ends, 1, 1 - self._gamma)
            return 0.0, lasting.max(initial=0)
        largest, total = 0.0, float(total)
        for reward, is_terminal in zip(rewards.tolist(), ends.tolist(), strict=True):
            total = reward + self._gamma * total
            largest = max(largest, abs(total))
            if is_terminal:
                total = 0.0
        return total, largest
