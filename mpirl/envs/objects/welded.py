"""Lets actions move the objects of a gymnasium-robotics task, by welding each to a mocap body.

A mocap body is one whose pose MuJoCo takes as given, so it drags along what is welded to it.
"""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from mpirl.envs.fast_robots.fetch import STEP
from mpirl.envs.fast_robots.parts import Mocap, per_model
from mpirl.envs.objects.actuation import Actuation, Observation
from mpirl.envs.robots import mujoco_utils

# An object's control when no action sets it: a shift, and a quaternion that is added to its own.
AT_REST = (0, 0, 0, 1, 0, 0, 0)
IDENTITY_WELD = (0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1)  # anchor, relative pose, torque scale


class WeldedObjects:
    """A mixin that lets actions move the objects of a gymnasium-robotics environment.

    List it before that environment's class among the bases, since it overrides its methods.
    """

    actuation: Actuation
    object_names: Sequence[str]
    fullpath: str
    width: int
    height: int
    initial_qpos: Any

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Begin an episode, and turn on the MuJoCo welds that drag the manipulated objects only if
        those are to move by actions of their own in it.
        """
        self.actuation.begin_episode(options)
        mujoco.mj_resetData(self.model, self.data)  # the welds are off while the objects settle
        result = super().reset(seed=seed)  # type: ignore[misc]
        self.data.eq_active[self._welds] = self.actuation.active
        return result

    def _edit(self, spec: Any) -> None:
        """Change the MuJoCo model's specification before it is compiled. Subclasses extend this."""

    def _initialize_simulation(self) -> None:
        """Build the simulation as gymnasium-robotics does, with a mocap body for each object."""
        spec = mujoco.MjSpec.from_file(self.fullpath)
        self._edit(spec)
        for name in self.object_names:
            spec.worldbody.add_body(name=f"{name}:mocap", mocap=True)
            spec.add_equality(
                name=f"{name}:weld",
                type=mujoco.mjtEq.mjEQ_WELD,
                objtype=mujoco.mjtObj.mjOBJ_BODY,
                name1=f"{name}:mocap",
                name2=name,
                data=IDENTITY_WELD,
                active=False,
            )
        self.model = model = spec.compile()
        self.data = mujoco.MjData(model)
        self._model_names = mujoco_utils.MujocoModelNames(model)
        model.vis.global_.offwidth, model.vis.global_.offheight = self.width, self.height
        self._welds = [model.equality(f"{name}:weld").id for name in self.object_names]
        self._env_setup(initial_qpos=self.initial_qpos)  # type: ignore[attr-defined]
        self.initial_time = self.data.time
        self.initial_qpos = self.data.qpos.copy()
        self.initial_qvel = self.data.qvel.copy()

    @per_model
    def _object_mocaps(self) -> list[Mocap]:
        return [Mocap(self.model, f"{name}:mocap", name) for name in self.object_names]

    def _set_action(self, action: np.ndarray) -> None:
        """Give the robot its part of the action. In episodes where the manipulated objects are
        self-moving, move them directly by theirs.
        """
        super()._set_action(action[: self.actuation.robot_actions])  # type: ignore[misc]
        if self.data.eq_active[self._welds[0]]:
            controls = STEP * self.actuation.controls(action)
            for mocap, control in zip(self._object_mocaps, controls, strict=True):
                mocap.move(self.data, control[:3], control[3:])

    def _get_obs(self) -> Observation:
        observation = super()._get_obs()  # type: ignore[misc]
        return observation | {"observation": self.actuation.marked(observation["observation"])}
