"""The steps of one rollout, and their advantages (Schulman et al. 2016)."""

import numpy as np

from mpirl.envs.stepping import Step
from mpirl.state import Stateful

Columns = dict[str, np.ndarray]  # each [steps, ...]


class RolloutStore(Stateful):
    """It is empty between cycles, so a checkpoint holds only what goes on over rollouts."""

    saved = ("_discounted",)

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._discounted = 0.0

    def add(self, step: Step) -> None:
        self._steps.append(step)

    def end_episode(self) -> None:
        """The steps say it themselves."""

    def take(self) -> Columns:
        """`last` marks the end of an episode, for whichever reason."""
        obs, action, reward, next_obs, terminated, truncated, _ = zip(*self._steps, strict=True)
        self._steps = []
        vectors = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        return {name: np.array(column, np.float32) for name, column in vectors.items()} | {
            "terminated": np.array(terminated),
            "last": np.logical_or(terminated, truncated),
        }

    def discounted_returns(self, reward: np.ndarray, last: np.ndarray, gamma: float) -> list[float]:
        """After each step, the discounted sum of its episode so far."""
        sums = []
        for paid, ends in zip(reward.tolist(), last.tolist(), strict=True):
            sums.append(gamma * self._discounted + paid)
            self._discounted = 0.0 if ends else sums[-1]
        return sums


def advantages(
    steps: Columns, value: np.ndarray, next_value: np.ndarray, gamma: float, lam: float
) -> np.ndarray:
    """GAE. It bootstraps unless an episode terminates, and sums within an episode only."""
    errors = steps["reward"] + gamma * np.where(steps["terminated"], 0, next_value) - value
    running, backwards = 0.0, []
    for error, ends in zip(errors[::-1].tolist(), steps["last"][::-1].tolist(), strict=True):
        running = error + (0.0 if ends else gamma * lam * running)
        backwards.append(running)
    return np.array(backwards[::-1], np.float32)
