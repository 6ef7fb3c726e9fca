"""Environments with two Fetch robots at one table, which hand over a cube or carry a bar."""

from collections.abc import Callable
from typing import Any

import mujoco
import numpy as np
from gymnasium.utils import EzPickle

from mpirl.envs.objects.actuation import ObjectAlone, Observation
from mpirl.envs.objects.fetch import CLEARANCE, THRESHOLD, VIEW_SIZE, FetchObjects
from mpirl.envs.robots import rotations

SECOND = "second:"  # before the names of its parts
APART = np.array([0.0, 0.8, 0.0])
TABLE_CENTRE, TABLE_SIZE = (1.3, 1.15, 0.2), (0.25, 0.75, 0.2)
NEAR, WIDE = np.array([0.15, 0.15]), np.array([0.15, 0.6])
CAMERA = {"distance": 2.6, "azimuth": 165, "elevation": -22, "lookat": np.array([1.3, 1.15, 0.55])}
BAR_SIZE, BAR_MASS = (0.025, 0.25, 0.025), 100.0
MOST_TURN, MOST_LIFT, ANGLE_THRESHOLD = np.pi / 4, 0.25, 0.05


class TwoRobots(FetchObjects):
    """The base class of environments with two Fetch robots at one table. The observation is that of
    FetchPickAndPlace for each robot in turn.
    """

    robots = ("robot0", f"{SECOND}robot0")

    def __init__(self, **options: Any) -> None:
        if refused := options.keys() & {"n_objects", "obj_range", "reward_type"}:
            raise TypeError(f"two robots take no {min(refused)}")
        options.setdefault("default_camera_config", CAMERA)
        super().__init__("PickAndPlace", **options)

    def robot_views(self) -> list[range]:
        """Return, for each robot, the indices of the observed values that it sees."""
        return [range(VIEW_SIZE), range(VIEW_SIZE, 2 * VIEW_SIZE)]

    def object_tasks(self) -> list[Callable[[], ObjectAlone]]:
        """Return a list of one factory, for the environment in which the manipulated object is
        self-moving and learns to reach its goal without the robots.
        """
        options = {"actuated": True, "obj_action_type": self.actuation.components}
        return [lambda: ObjectAlone(type(self)(**options), 1.0, 50)]

    @property
    def _midpoint(self) -> np.ndarray:
        return (self.initial_gripper_xpos + APART / 2)[:2]

    def _edit(self, spec: Any) -> None:
        second = mujoco.MjSpec.from_file(self.fullpath)
        for part in (*map(second.body, ("object0", "table0", "floor0")), second.geom("floor0")):
            second.delete(part)
        second.delete(second.light("light0"))
        spec.attach(second, prefix=SECOND, frame=spec.worldbody.add_frame(pos=APART))
        table, floor = spec.body("table0"), spec.geom("floor0")
        table.pos, table.geoms[0].size = TABLE_CENTRE, TABLE_SIZE
        floor.pos, floor.size = floor.pos + APART / 2, floor.size + APART / 2

    def _env_setup(self, initial_qpos: Any) -> None:
        """Move the first robot to its usual starting pose, and copy that pose to the second."""
        super()._env_setup(initial_qpos)
        data = self.data
        for name in self._model_names.joint_names:
            if name.startswith(SECOND):
                first = data.joint(name.removeprefix(SECOND))
                data.joint(name).qpos, data.joint(name).qvel = first.qpos, first.qvel
        mujoco.mj_forward(self.model, data)


class HandOver(TwoRobots):
    """The environment in which one Fetch robot hands a cube to another, near which the goal lies.

    The cube starts by the first gripper, or with `wide` anywhere along the table.
    """

    def __init__(self, *, wide: bool = False, **options: Any) -> None:
        self.wide = wide
        super().__init__(**options)
        EzPickle.__init__(self, wide=wide, **options)

    def object_tasks(self) -> list[Callable[[], ObjectAlone]]:
        """Return a list of one factory, for the environment in which the cube is self-moving and
        learns to reach its goal without the robots.
        """
        options: Any = {"actuated": True, "obj_action_type": self.actuation.components}
        return [lambda: ObjectAlone(HandOver(wide=self.wide, **options), 1.0, 50)]

    def _start_places(self) -> list[np.ndarray]:
        first = self.initial_gripper_xpos[:2]
        centre, extent = (self._midpoint, WIDE) if self.wide else (first, NEAR)
        while True:
            place = centre + self.np_random.uniform(-extent, extent)
            if (
                min(np.linalg.norm(place - grip) for grip in (first, first + APART[:2]))
                >= CLEARANCE
            ):
                return [place]

    def _sample_goal(self) -> np.ndarray:
        return super()._sample_goal() + APART


class LongBar(TwoRobots):
    """The environment in which two Fetch robots carry a long bar to a goal pose, which is a
    position and a quaternion.
    """

    goal_quaternion = 3

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        EzPickle.__init__(self, **options)

    def compute_reward(self, achieved_goal: np.ndarray, goal: np.ndarray, info: Any) -> Any:
        """Return 0 where the bar is at its goal, and -1 elsewhere."""
        return self._is_success(achieved_goal, goal) - 1

    def object_views(self, observation: Observation) -> list[Observation]:
        """Convert the robots' observation into that of the carried bar as an agent, with full poses
        as its achieved and desired goals.
        """
        goals = {key: observation[key] for key in ("achieved_goal", "desired_goal")}
        return [view | goals for view in super().object_views(observation)]

    def _is_success(self, achieved_goal: np.ndarray, desired_goal: np.ndarray) -> Any:
        distance = np.linalg.norm(achieved_goal[..., :3] - desired_goal[..., :3], axis=-1)
        a, b = achieved_goal[..., 3:], desired_goal[..., 3:]
        cosine = np.abs((a * b).sum(axis=-1)) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))
        return np.float32((distance < THRESHOLD) & (cosine > np.cos(ANGLE_THRESHOLD / 2)))

    def _edit(self, spec: Any) -> None:
        super()._edit(spec)
        bar, marker = spec.geom("object0"), spec.site("target0")
        bar.size, bar.mass = BAR_SIZE, BAR_MASS
        marker.type, marker.size, marker.rgba = bar.type, BAR_SIZE, (1, 0, 0, 0.4)

    def _env_setup(self, initial_qpos: Any) -> None:
        super()._env_setup(initial_qpos | {"object0:joint": [*TABLE_CENTRE[:2], 0.425, 1, 0, 0, 0]})

    def _get_obs(self) -> Observation:
        observation = super()._get_obs()
        pose = np.append(observation["achieved_goal"], self.data.body("object0").xquat)
        return observation | {"achieved_goal": pose}

    def _start_places(self) -> list[np.ndarray]:
        return [self._midpoint + self.np_random.uniform(-NEAR, NEAR)]

    def _sample_goal(self) -> np.ndarray:
        rng, angles = self.np_random, np.zeros(3)
        angles[rng.choice([0, 2])] = rng.uniform(-MOST_TURN, MOST_TURN)
        lift = rng.uniform(0, MOST_LIFT) + BAR_SIZE[1] * abs(np.sin(angles[0]))
        position = [*self._start_places()[0], self.height_offset + lift]
        return np.append(position, rotations.euler2quat(angles))

    def _render_callback(self) -> None:
        marker = self.model.site("target0")
        marker.pos, marker.quat = self.goal[:3] - self.model.body("floor0").pos, self.goal[3:]
        self.model.site_sameframe[marker.id] = 0  # or MuJoCo ignores the turn
        mujoco.mj_forward(self.model, self.data)
