"""A meta-RL environment in which a point in the plane must find a goal that it cannot see."""

from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.envs.discs import GOAL, ROBOT, Disc, Plane
from mpirl.envs.tasks.family import HiddenTasks, task_stream

SPEED = 0.1  # the largest move per step and axis
TRAINING, HELD_OUT = 80, 20  # numbers of goals


class PointGoal(HiddenTasks, Plane):
    """A meta-RL environment in which a point observes its position, and is rewarded with minus its
    distance to a hidden goal.

    Each task is one goal. `task` fixes one, and `test_parameters` replaces the held-out goals.
    """

    extent = 2.0

    def __init__(
        self, task: int | None = None, test_parameters: Any = None, render_mode: str | None = None
    ) -> None:
        self.render_mode = render_mode
        goals = task_stream().uniform(-1, 1, (TRAINING + HELD_OUT, 2))
        self.set_tasks(goals[:TRAINING], goals[TRAINING:], task, test_parameters)
        self.observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
        self.action_space = spaces.Box(-SPEED, SPEED, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Place the point at random, in the task that is chosen by `options`."""
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 2)
        return self.position.copy(), self.choose_task(options)

    def step(self, action: np.ndarray) -> Any:
        """Move the point. The reward is the negative distance to the task's goal."""
        self.position = self.position + np.clip(action, -SPEED, SPEED)
        reward = -float(np.hypot(*(self.position - self.parameter)))
        return self.position.copy(), reward, False, False, {}

    def discs(self) -> list[Disc]:
        """Return the goal and the point, for drawing."""
        return [(self.parameter, 0.15, GOAL), (self.position, 0.06, ROBOT)]
