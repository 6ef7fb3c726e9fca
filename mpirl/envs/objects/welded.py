"""A stock robot environment whose model is edited, so that mocap bodies can drag its objects."""

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from mpirl.envs.objects.actuation import Actuation
from mpirl.envs.robots import mujoco_utils

AT_REST = (0, 0, 0, 1, 0, 0, 0)  # a shift, and a quaternion that is added to the object's
STEP = 0.05
IDENTITY_WELD = (0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1)  # anchor, relative pose, torque scale


class WeldedObjects:
    """Comes before the stock class among the bases."""

    actuation: Actuation
    object_names: Sequence[str]
    fullpath: str
    width: int
    height: int
    initial_qpos: Any

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.actuation.begin_episode(options)
        mujoco.mj_resetData(self.model, self.data)  # the welds are off while the objects settle
        result = super().reset(seed=seed)  # type: ignore[misc]
        self.data.eq_active[self._welds] = self.actuation.active
        return result

    def _edit(self, spec: Any) -> None:
        """Add what the stock model lacks."""

    def _initialize_simulation(self) -> None:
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
        self.initial_qpos, self.initial_qvel = self.data.qpos.copy(), self.data.qvel.copy()

    def _lead(self, mocap: str, body: str, shift: np.ndarray, turn: Any) -> None:
        """Put a mocap body ahead of the body that is welded to it."""
        index, pose = self.model.body(mocap).mocapid[0], self.data.body(body)
        self.data.mocap_pos[index] = pose.xpos + shift
        self.data.mocap_quat[index] = pose.xquat + turn  # MuJoCo normalizes it

    def _drive_objects(self, action: np.ndarray) -> None:
        if self.data.eq_active[self._welds[0]]:
            controls = STEP * self.actuation.controls(action)
            for name, control in zip(self.object_names, controls, strict=True):
                self._lead(f"{name}:mocap", name, control[:3], control[3:])
