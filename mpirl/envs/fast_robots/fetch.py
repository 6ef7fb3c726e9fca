"""The actions and observations of the Fetch robot's tasks, for any number of robots and objects."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from mpirl.envs.fast_robots.angles import euler_angles
from mpirl.envs.fast_robots.parts import Joints, Mocap, Site, per_model
from mpirl.envs.layers import Env

STEP = 0.05  # the size of a shift or a turn for an action of 1
_GRIPPER_DOWN = np.array([1.0, 0.0, 1.0, 0.0])  # a quaternion


class _Gripper:
    """The parts of one robot's gripper in the MuJoCo model."""

    def __init__(self, model: Any, robot: str) -> None:
        self.site = Site(model, f"{robot}:grip")
        self.mocap = Mocap(model, f"{robot}:mocap", f"{robot}:gripper_link")
        self.fingers = Joints(model, [f"{robot}:{side}_gripper_finger_joint" for side in "rl"])


class FastFetch(Env):
    """A mixin that acts and observes as `MujocoFetchEnv` does. List it first among the bases.

    Each robot takes four values of an action. An observation has the stock fields for each robot in
    turn, and each of those fields lists all objects in turn.
    """

    robots: Sequence[str] = ("robot0",)
    object_names: Sequence[str] = ("object0",)
    model: Any
    data: Any
    dt: float
    goal: np.ndarray
    has_object: bool
    block_gripper: bool

    @per_model
    def _grippers(self) -> list[_Gripper]:
        return [_Gripper(self.model, robot) for robot in self.robots]

    @per_model
    def _object_sites(self) -> list[Site]:
        return [Site(self.model, name) for name in self.object_names if self.has_object]

    @per_model
    def _motor_joints(self) -> np.ndarray:
        """The index in `qpos` of the finger that each motor moves."""
        return self.model.jnt_qposadr[self.model.actuator_trnid[:, 0]].astype(np.intp)

    def _set_action(self, action: np.ndarray) -> None:
        data = self.data
        per_robot = action[: 4 * len(self.robots)].reshape(-1, 4)
        for number, gripper in enumerate(self._grippers):
            gripper.mocap.move(data, per_robot[number, :3] * STEP, _GRIPPER_DOWN)
        if self.model.nu:
            opening = 0.0 if self.block_gripper else per_robot[:, 3].repeat(2)
            data.ctrl[:] = data.qpos[self._motor_joints] + opening

    def _step_callback(self) -> None:
        if self.block_gripper:
            self.data.qpos[self._grippers[0].fingers.in_qpos] = 0.0
            # The observation needs only the kinematics, but users may read contacts and forces.
            mujoco.mj_forward(self.model, self.data)

    def _get_obs(self) -> dict[str, np.ndarray]:
        data, dt, objects = self.data, self.dt, self._object_sites
        positions = [data.site_xpos[site.id] for site in objects]
        angles = [euler_angles(data.site_xmat[site.id].tolist()) for site in objects]
        velocities = [site.velocities(data) for site in objects]
        fields: list[Any] = []
        for gripper in self._grippers:
            grip = data.site_xpos[gripper.site.id]
            grip_velocity = gripper.site.velocities(data)[0] * dt
            fields += [
                grip,
                *positions,
                *[position - grip for position in positions],
                data.qpos[gripper.fingers.in_qpos],
                *angles,
                *[linear * dt - grip_velocity for linear, _ in velocities],
                *[angular * dt for _, angular in velocities],
                grip_velocity,
                data.qvel[gripper.fingers.in_qvel] * dt,
            ]
        return {
            "observation": np.concatenate(fields),
            "achieved_goal": np.concatenate(positions or [grip]),
            "desired_goal": self.goal.copy(),
        }
