"""Stores one worker's rollout, and computes its advantages by GAE (Schulman et al. 2016)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpirl.envs.stepping import Step
from mpirl.envs.vector import RowSteps
from mpirl.replay.buffer import Rows
from mpirl.storage.state import Declaration, Stateful


class RolloutStore(Stateful):
    """A buffer that keeps one worker's steps until its on-policy rollout is complete.

    It is empty between cycles, so a checkpoint holds only the running discounted return, and the
    `memory` of a recurrent policy.
    """

    def __init__(self, memory_size: int = 0) -> None:
        self._steps: list[Step] = []
        self._of_vector: RowSteps | None = None
        self._discounted = 0.0
        self.memory = np.zeros(memory_size, np.float32)

    def declared_state(self) -> Declaration:
        """Name the attributes that a checkpoint holds."""
        return ("_discounted", "memory") if self.memory.size else ("_discounted",)

    def add(self, step: Step) -> None:
        """Append an environment step to the rollout."""
        self._steps.append(step)

    def add_steps(self, steps: RowSteps) -> None:
        """Take a whole rollout from a vector environment's row."""
        self._of_vector = steps

    def end_episode(self) -> None:
        """Do nothing at an episode's end, since a rollout's steps already mark where those are."""

    def take(self) -> Rows:
        """Empty the rollout buffer, and return its steps as one array for each field.

        `last` marks any end of an episode. A step that a vector environment spent on a reset keeps
        its place, as an episode of its own whose `is_real` is false.
        """
        columns: Any = self._of_vector or [*zip(*self._steps, strict=True)]
        obs, action, reward, next_obs, terminated, truncated = columns[:6]
        is_real = self._of_vector.is_real if self._of_vector else np.ones(len(obs), bool)
        self._steps, self._of_vector = [], None
        vectors = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        return {name: np.array(column, np.float32) for name, column in vectors.items()} | {
            "terminated": np.array(terminated),
            "last": np.logical_or(terminated, truncated) | ~is_real,
            "is_real": is_real,
        }

    def discounted_returns(self, reward: np.ndarray, last: np.ndarray, gamma: float) -> list[float]:
        """Return, for each step, the discounted sum of its episode's rewards up to it."""
        sums = []
        for step_reward, ends_episode in zip(reward.tolist(), last.tolist(), strict=True):
            sums.append(gamma * self._discounted + step_reward)
            self._discounted = 0.0 if ends_episode else sums[-1]
        return sums


def advantages(
    steps: Rows, value: np.ndarray, next_value: np.ndarray, gamma: float, lam: float
) -> np.ndarray:
    """Return the generalized advantage estimates of one worker's rollout.

    A step bootstraps unless its episode terminates, and errors are summed within an episode only.
    """
    errors = steps["reward"] + gamma * np.where(steps["terminated"], 0, next_value) - value
    running, backwards = 0.0, []
    for error, ends in zip(errors[::-1].tolist(), steps["last"][::-1].tolist(), strict=True):
        running = error + (0.0 if ends else gamma * lam * running)
        backwards.append(running)
    return np.array(backwards[::-1], np.float32)


def real_steps(rollouts: Sequence[Rows]) -> np.ndarray:
    """Tell which steps [workers, steps] are transitions, and not a vector environment's resets."""
    return np.stack([steps["is_real"] for steps in rollouts])


def transitions_of(steps: Rows) -> Rows:
    """Return a rollout without the steps that a vector environment spent on resets."""
    is_real = steps["is_real"]
    return steps if is_real.all() else {name: column[is_real] for name, column in steps.items()}
