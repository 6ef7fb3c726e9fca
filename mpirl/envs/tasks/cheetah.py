"""Meta-RL environments on HalfCheetah-v5, with a hidden direction or velocity to run at."""

from typing import Any

import numpy as np
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv
from gymnasium.utils import EzPickle

from mpirl.envs.tasks.family import HiddenTasks, task_stream

ACTION_COST = 0.05
TRAINING, HELD_OUT = 100, 30  # numbers of target velocities
TOP_SPEED = 3.0


class Cheetah(HiddenTasks, HalfCheetahEnv):
    """A HalfCheetah whose reward depends on a task that it cannot observe.

    `hidden` is "direction" (forwards or backwards) or "velocity" (a target speed). `task` fixes one
    task, and `test_parameters` replaces the held-out ones.
    """

    def __init__(
        self, hidden: str, task: int | None = None, test_parameters: Any = None, **options: Any
    ) -> None:
        HalfCheetahEnv.__init__(self, **options)
        EzPickle.__init__(self, hidden, task, test_parameters, **options)
        self._has_direction = hidden == "direction"
        if self._has_direction:
            self.set_tasks(np.array([-1.0, 1.0]), None, task, test_parameters)
        else:
            speeds = task_stream().uniform(0, TOP_SPEED, TRAINING + HELD_OUT)
            self.set_tasks(speeds[:TRAINING], speeds[TRAINING:], task, test_parameters)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Begin an episode of the task that is chosen by `options`."""
        observation, info = super().reset(seed=seed)
        return observation, info | self.choose_task(options)

    def step(self, action: np.ndarray) -> Any:
        """Take a step, rewarded for the task's direction or velocity, less an action cost."""
        observation, _, terminated, truncated, info = super().step(action)
        velocity = info["x_velocity"]
        target = self.parameter
        progress = target * velocity if self._has_direction else -abs(velocity - target)
        reward = float(progress - ACTION_COST * np.square(action).sum())
        return observation, reward, terminated, truncated, {"x_velocity": velocity}
