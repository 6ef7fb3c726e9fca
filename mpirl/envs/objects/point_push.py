"""A disc pushes a puck across a plane: the smallest task with an object, in numpy alone."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from mpirl.envs.objects.actuation import Actuation, ObjectAlone, Observation, box_of, require_within

SPEED = 0.05  # per step and axis, of the pusher and of an actuated puck
CONTACT = 0.08  # between their centres
THRESHOLD = 0.05
MARGIN = 0.1  # from the range of starts and goals to the walls


class PointPush(gymnasium.Env[Any, Any]):
    """The pusher observes its position, the puck's, and the puck's from its own.

    Friction is high, so a puck that the pusher runs into follows its motion. The pusher starts
    near the puck, on the side away from the goal.
    """

    def __init__(self, obj_range: float = 0.15, **actuation: Any) -> None:
        require_within("obj_range", obj_range, 0.1, 1.0)
        self.obj_range, self._walls = obj_range, (-obj_range - MARGIN, obj_range + MARGIN)
        self.actuation = Actuation((0, 0), 2, 1, **actuation)
        self.action_space = self.actuation.action_space
        self.pusher, self.puck, self.goal = np.zeros((3, 2))
        self.observation_space = box_of(self._observe())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.actuation.begin_episode(options)
        self.puck = self.np_random.uniform(-self.obj_range, self.obj_range, 2)
        self.goal = self._place_away_from(self.puck)
        behind = np.arctan2(*(self.puck - self.goal)[::-1]) + self.np_random.uniform(-1.5, 1.5)
        self.pusher = self.puck + MARGIN * np.array([np.cos(behind), np.sin(behind)])
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Any:
        action = np.clip(action, -1.0, 1.0)
        before, self.pusher = self.pusher, np.clip(self.pusher + SPEED * action[:2], *self._walls)
        motion = self.pusher - before
        if self.actuation.active:
            motion = SPEED * self.actuation.controls(action)[0]
        elif np.hypot(*(self.puck - self.pusher)) > CONTACT or motion @ (self.puck - before) <= 0:
            motion = np.zeros(2)
        self.puck = np.clip(self.puck + motion, *self._walls)
        reward = float(self.compute_reward(self.puck, self.goal, {}))
        return self._observe(), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (np.linalg.norm(achieved - desired, axis=-1) <= THRESHOLD) - 1.0

    def object_tasks(self) -> list[Callable[[], gymnasium.Env[Any, Any]]]:
        options = {"actuated": True, "obj_action_type": self.actuation.components}
        return [lambda: ObjectAlone(PointPush(self.obj_range, **options), 0.0, steps=20)]

    def object_views(self, observation: Observation) -> list[Observation]:
        offset = observation["desired_goal"] - observation["achieved_goal"]
        return [observation | {"observation": offset}]

    def _place_away_from(self, other: np.ndarray) -> np.ndarray:
        while True:
            place = self.np_random.uniform(-self.obj_range, self.obj_range, 2)
            if np.hypot(*(place - other)) >= 0.1:
                return place

    def _observe(self) -> Observation:
        own = np.concatenate([self.pusher, self.puck, self.puck - self.pusher])
        return {
            "observation": self.actuation.marked(own),
            "achieved_goal": self.puck.copy(),
            "desired_goal": self.goal.copy(),
        }
