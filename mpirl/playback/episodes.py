"""Episodes that are played to be seen, in the environment's own observations and actions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mpirl.envs.making import Env, time_limit
from mpirl.mpi.progress import beat
from mpirl.rollout.streams import Purpose, episode_seed, stream

Driver = Callable[[Any], Any]  # from an observation to an action


class Episode:
    """Episode `number` starts as that of an evaluation with the same seed does."""

    def __init__(self, env: Env, seed: int, number: int, max_steps: float) -> None:
        self.env, self.number, self._max_steps = env, number, max_steps
        self._observation, _ = env.reset(seed=episode_seed(stream(seed, Purpose.TEST, number)))
        self._time_limit = time_limit(env)
        self.rewards: list[float] = []
        self.success: Any = None
        self.over = False

    def advance(self, driver: Driver, steps: int = 1) -> None:
        for _ in range(steps):
            action = driver(self._observation)
            self._observation, reward, terminated, truncated, info = self.env.step(action)
            beat()
            self.rewards.append(np.asarray(reward, dtype=float).item())
            self.success = (info or {}).get("is_success", (info or {}).get("success"))
            if self._time_limit and len(self.rewards) >= self._time_limit:
                truncated = False  # `max_steps` takes the place of the time limit
            self.over = terminated or truncated or len(self.rewards) >= self._max_steps
            if self.over:
                return

    def summary(self) -> str:
        line = f"episode {self.number}: return {sum(self.rewards):.6g}, {len(self.rewards)} steps"
        if self.success is None:
            return line
        return f"{line}, {'success' if np.all(self.success) else 'no success'}"
