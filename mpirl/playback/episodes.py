"""Episodes that are played to be seen, in the environment's own observations and actions."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import numpy as np

from mpirl.envs.making import Env, time_limit
from mpirl.mpi.progress import heartbeat
from mpirl.nets.policy import Policy
from mpirl.rollout.evaluation import begin_episode

Driver = Callable[[Any], Any]  # from an observation to an action


class Episode:
    """Episode `number` starts as that of an evaluation with the same seed does."""

    def __init__(
        self, env: Env, seed: int, number: int, max_steps: float, driver: object = None
    ) -> None:
        """If the `driver` is a policy, it observes each step."""
        self.env, self.number, self._max_steps = env, number, max_steps
        self._policy = driver if isinstance(driver, Policy) else None
        seed, options = begin_episode(env, self._policy, seed, number)
        self._observation, _ = env.reset(seed=seed, options=options)
        self._time_limit = time_limit(env)
        self.rewards: list[float] = []
        self.success: Any = None
        self.over = False

    def advance(self, driver: Driver, steps: int = 1) -> None:
        for _ in range(steps):
            before, action = deepcopy(self._observation), driver(self._observation)
            self._observation, reward, terminated, truncated, info = self.env.step(action)
            heartbeat()
            self.rewards.append(np.asarray(reward, dtype=float).item())
            self.success = (info or {}).get("is_success", (info or {}).get("success"))
            if self._time_limit and len(self.rewards) >= self._time_limit:
                truncated = False  # `max_steps` takes the place of the time limit
            self.over = terminated or truncated or len(self.rewards) >= self._max_steps
            if self._policy is not None:
                self._policy.observe(before, action, self.rewards[-1], self._observation, self.over)
            if self.over:
                return

    def summary(self) -> str:
        line = f"episode {self.number}: return {sum(self.rewards):.6g}, {len(self.rewards)} steps"
        if self.success is None:
            return line
        return f"{line}, {'success' if np.all(self.success) else 'no success'}"
