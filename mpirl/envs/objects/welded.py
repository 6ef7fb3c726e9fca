"""Lets actions move the objects of a gymnasium-robotics task, by welding each to a mocap body.

A mocap body is one whose pose MuJoCo takes as given, so it drags along what is welded to it.
"""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from mpirl.envs.objects.actuation import Actuation
from mpirl.envs.robots import mujoco_utils

# An object's control when no action sets it: a shift, and a quaternion that is added to its own.
AT_REST = (0, 0, 0, 1, 0, 0, 0)
STEP = 0.05  # the size of a shift or a turn for an action of 1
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

    def _move_mocap(self, mocap: str, body: str, shift: np.ndarray, turn: Any) -> None:
        """Put a mocap body at the pose of the body welded to it, plus a shift and a turn."""
        index = self.model.body(mocap).mocapid[0]
        pose = self.data.body(body)
        self.data.mocap_pos[index] = pose.xpos + shift
        self.data.mocap_quat[index] = pose.xquat + turn  # MuJoCo normalizes it

    def _drive_objects(self, action: np.ndarray) -> None:
        """Move the manipulated objects directly by their part of the action, in episodes where they
        are self-moving.
        """
        if self.data.eq_active[self._welds[0]]:
            controls = STEP * self.actuation.controls(action)
            for name, control in zip(self.object_names, controls, strict=True):
                self._move_mocap(f"{name}:mocap", name, control[:3], control[3:])
