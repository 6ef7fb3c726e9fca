"""The loop that collects training steps from a rank's environments, for every online algorithm."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic

import numpy as np
import torch

from mpirl.envs.process_state import restore_callers_state
from mpirl.rollout.exploration import Rngs
from mpirl.rollout.worker import E, Worker


class Collector(Generic[E]):
    """Steps the workers of a rank, each of which has an environment of its own."""

    may_spend_steps_on_resets = False

    def __init__(self, workers: Sequence[Worker[E]]) -> None:
        self.workers = list(workers)

    def start(self, folder: Path) -> list[int]:
        """Begin the workers' episodes, or on a resume rebuild those that were in progress.

        It returns the indices of the workers that could not rebuild theirs.
        """
        return [worker.index for worker in self.workers if not worker.start(folder)]

    def obs(self) -> np.ndarray:
        """Return each worker's flat observation, shape [workers, size]."""
        return np.array([worker.env.obs for worker in self.workers])

    def continues_episode(self) -> np.ndarray:
        """Tell for each worker whether its episode began before the present observation."""
        return np.array([worker.log.length > 0 for worker in self.workers])

    def random_actions(self, rngs: Rngs) -> np.ndarray:
        """Draw an allowed action for each worker, from its entry of `rngs`."""
        pairs = zip(self.workers, rngs, strict=True)
        return np.stack([worker.env.random_action(rng) for worker, rng in pairs])

    @torch.no_grad()
    def collect(self, steps: int, act: Callable[[int], Any]) -> np.ndarray:
        """Step each worker's environment `steps` times. `act(i)` gives the actions for step i.

        It returns the number of transitions that each worker has gained.
        """
        self._prepare()
        for number in range(steps):
            self._step(act(number))
        restore_callers_state()
        return self._finish(steps)

    def in_all(self, gained: np.ndarray, workers: int) -> int:
        """Return the transitions that all of a run's `workers` have gained. Collective."""
        return int(gained[0]) * workers

    def _prepare(self) -> None:
        for worker in self.workers:
            worker.reclaim_simulator()

    def _step(self, actions: Any) -> None:
        for worker, action in zip(self.workers, actions, strict=True):
            worker.step(action)

    def _finish(self, steps: int) -> np.ndarray:
        return np.full(len(self.workers), steps)
