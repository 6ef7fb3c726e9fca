"""The smallest manipulation environment, in numpy alone: a disc pushes a puck across a plane."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from mpirl.envs.discs import GOAL, OBJECT, ROBOT, Disc, Plane
from mpirl.envs.objects.actuation import Actuation, ObjectAlone, Observation, box_of, require_within

SPEED = 0.05  # per step and axis, of the pusher and of an actuated puck
CONTACT = 0.1  # between their centres
THRESHOLD = 0.05
MARGIN = 0.1  # from the range of starts and goals to the walls


class PointPush(Plane):
    """A 2D environment in which a disc, the pusher, must push a puck to a goal.

    The pusher observes its position, the puck's, and the offset between them. It starts beside the
    puck, away from the goal. With two `pushers`, each observes those values, and the puck follows
    the mean of their pushes. If it `needs_all`, each push counts only as much as the weakest.

    Contact is soft, as MuJoCo's is: the puck gives way by the overlap that the last step left. So
    the robot's action still matters to a critic that is also told the puck's motion.
    """

    def __init__(
        self,
        obj_range: float = 0.15,
        distance: float = 0.1,
        pushers: int = 1,
        render_mode: str | None = None,
        *,
        needs_all: bool = False,
        **actuation: Any,
    ) -> None:
        """Set up the puck-pushing task, with goals at least `distance` from the puck's start."""
        require_within("obj_range", obj_range, 0.1, 1.0)
        require_within("distance", distance, 0.0, 1.5 * obj_range)
        require_within("pushers", pushers, 1, 2)
        self.needs_all = needs_all
        self.obj_range, self._walls = obj_range, (-obj_range - MARGIN, obj_range + MARGIN)
        self.render_mode, self.extent = render_mode, self._walls[1] + CONTACT / 2
        self.actuation = Actuation((0, 0), 2 * pushers, 1, **actuation)
        self.action_space, self.distance = self.actuation.action_space, distance
        self.pushers, (self.puck, self.goal) = np.zeros((pushers, 2)), np.zeros((2, 2))
        self.observation_space = box_of(self._observe())

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Place the puck and its goal at random, and the pushers behind the puck."""
        super().reset(seed=seed)
        self.actuation.begin_episode(options)
        self.puck, self.goal = self.np_random.uniform(-self.obj_range, self.obj_range, (2, 2))
        while np.hypot(*(self.goal - self.puck)) < self.distance:
            self.puck, self.goal = self.np_random.uniform(-self.obj_range, self.obj_range, (2, 2))
        behind = np.arctan2(*(self.puck - self.goal)[::-1])
        behind += self.np_random.uniform(-1.5, 1.5, len(self.pushers))
        self.pushers = self.puck + CONTACT * np.stack([np.cos(behind), np.sin(behind)], axis=1)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Any:
        """Take an environment step: move the pushers, and move the puck by their pushes, or by its
        own action in episodes where it is self-moving.
        """
        action = np.clip(action, -1.0, 1.0)
        if self.actuation.active:
            motion = SPEED * self.actuation.controls(action)[0]
        else:
            pushes = [self._push(pusher) for pusher in self.pushers]
            if self.needs_all:
                weakest = min(np.hypot(*push) for push in pushes)
                pushes = [push * weakest / (np.hypot(*push) or 1.0) for push in pushes]
            motion = sum(pushes) / len(pushes)
        steps = SPEED * action[: self.pushers.size].reshape(-1, 2)
        self.pushers = np.clip(self.pushers + steps, *self._walls)
        self.puck = np.clip(self.puck + motion, *self._walls)
        reward = float(self.compute_reward(self.puck, self.goal, {}))
        return self._observe(), reward, False, False, {"is_success": reward == 0}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        """Return 0 where the puck is within the threshold of its goal, and -1 elsewhere."""
        return (np.linalg.norm(achieved - desired, axis=-1) <= THRESHOLD) - 1.0

    def object_tasks(self) -> list[Callable[[], gymnasium.Env[Any, Any]]]:
        """Return a list of one factory, for the environment in which the puck is self-moving and
        learns to reach its goal without being pushed.
        """
        options: Any = {"actuated": True, "obj_action_type": self.actuation.components}
        steps = max(20, round(3 * self.obj_range / SPEED))
        make = partial(PointPush, self.obj_range, self.distance, 1, **options)
        return [lambda: ObjectAlone(make(), 0.0, steps)]

    def robot_views(self) -> list[range]:
        """Return, for each pushing robot, the indices of the observation that it sees."""
        return [range(first, first + 6) for first in range(0, 3 * self.pushers.size, 6)]

    def object_views(self, observation: Observation) -> list[Observation]:
        """Convert the robot's observation into that of the pushed puck as an agent, which is the
        puck's offset to the goal.
        """
        offset = observation["desired_goal"] - observation["achieved_goal"]
        return [observation | {"observation": offset}]

    def discs(self) -> list[Disc]:
        """Return the goal, the pushers and the puck, for drawing."""
        pushers = [(at, CONTACT / 2, ROBOT) for at in self.pushers]
        return [(self.goal, THRESHOLD, GOAL), *pushers, (self.puck, CONTACT / 2, OBJECT)]

    def _push(self, pusher: np.ndarray) -> np.ndarray:
        way = self.puck - pusher
        distance = np.hypot(*way)
        return way * max(CONTACT - distance, 0.0) / (distance or 1.0)

    def _observe(self) -> Observation:
        own = np.concatenate([(at, self.puck, self.puck - at) for at in self.pushers], axis=None)
        return {
            "observation": self.actuation.marked(own),
            "achieved_goal": self.puck.copy(),
            "desired_goal": self.goal.copy(),
        }
