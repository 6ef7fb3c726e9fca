"""The observations and goal distances of the Shadow hand's tasks."""

from typing import Any

import numpy as np

from mpirl.envs.fast_robots.angles import angle_between, with_z_angle_of
from mpirl.envs.fast_robots.parts import Joints, per_model
from mpirl.envs.layers import Env

_FINGERS = ("ff", "mf", "rf", "lf", "th")


def are_single_poses(first: np.ndarray, second: np.ndarray) -> bool:
    """Tell whether two goals are single poses as the simulator gives them, and so no batches."""
    return first.shape == second.shape == (7,) and first.dtype == second.dtype == np.float64


class FastHand(Env):
    """The base of the Shadow hand's mixins. List a mixin first among an environment's bases."""

    model: Any
    data: Any
    goal: np.ndarray

    @per_model
    def _hand_joints(self) -> Joints:
        names = [self.model.joint(number).name for number in range(self.model.njnt)]
        return Joints(self.model, [name for name in names if name.startswith("robot")])

    def _observation(self, achieved_goal: np.ndarray, *fields: np.ndarray) -> dict[str, np.ndarray]:
        """Return an observation of the joints' positions and velocities, and then of `fields`."""
        joints = self._hand_joints
        positions, velocities = self.data.qpos[joints.in_qpos], self.data.qvel[joints.in_qvel]
        return {
            "observation": np.concatenate([positions, velocities, *fields]),
            "achieved_goal": achieved_goal.copy(),
            "desired_goal": self.goal.flatten(),
        }


class FastHandReach(FastHand):
    """A mixin that observes as `MujocoHandReachEnv` does."""

    @per_model
    def _fingertips(self) -> np.ndarray:
        return np.array([self.model.site(f"robot0:S_{finger}tip").id for finger in _FINGERS])

    def _get_obs(self) -> dict[str, np.ndarray]:
        tips = self.data.site_xpos[self._fingertips].ravel()
        return self._observation(tips, tips)


class FastManipulation(FastHand):
    """A mixin that observes and measures distances as `MujocoManipulateEnv` does."""

    target_position: str
    target_rotation: str
    ignore_z_target_rotation: bool

    @per_model
    def _object_joint(self) -> tuple[slice, slice]:
        """Where the held object's pose lies in `qpos`, and its velocity in `qvel`."""
        joint = self.model.joint("object:joint")
        pose, velocity = int(joint.qposadr[0]), int(joint.dofadr[0])
        return slice(pose, pose + 7), slice(velocity, velocity + 6)

    def _get_achieved_goal(self) -> np.ndarray:
        return self.data.qpos[self._object_joint[0]].copy()

    def _get_obs(self) -> dict[str, np.ndarray]:
        pose = self._get_achieved_goal().ravel()
        velocity = self.data.qvel[self._object_joint[1]]
        return self._observation(pose, velocity, pose, *self._sensor_fields())

    def _sensor_fields(self) -> list[np.ndarray]:
        return []

    def _goal_distance(self, goal_a: np.ndarray, goal_b: np.ndarray) -> Any:
        """Return the distance and the angle between two poses, or batches of them."""
        if not are_single_poses(goal_a, goal_b):
            return super()._goal_distance(goal_a, goal_b)  # type: ignore[misc]
        distance: Any = np.float64(0)
        angle: Any = np.float64(0)
        if self.target_position != "ignore":
            distance = np.linalg.norm(goal_a[:3] - goal_b[:3], axis=-1)
        if self.target_rotation != "ignore":
            rotation_a, rotation_b = goal_a[3:], goal_b[3:]
            if self.ignore_z_target_rotation:
                rotation_a = with_z_angle_of(rotation_b, rotation_a)
            angle = angle_between(rotation_a, rotation_b)
        return distance, angle


class FastTouch(FastManipulation):
    """A mixin that observes as `MujocoManipulateTouchSensorsEnv` does."""

    touch_get_obs: str
    _touch_sensor_id: list[int]

    def _sensor_fields(self) -> list[np.ndarray]:
        forces = self.data.sensordata[self._touch_sensor_id]
        if self.touch_get_obs == "boolean":
            return [forces > 0]
        if self.touch_get_obs == "log":
            return [np.log(forces + 1)]
        return [forces] if self.touch_get_obs == "sensordata" else []
