"""Reads and moves the parts of a MuJoCo model, which are looked up by their names only once."""

from collections.abc import Callable, Iterable
from typing import Any

import mujoco
import numpy as np


def per_model(find: Callable[[Any], Any]) -> Any:
    """Turn an environment's method into a property that is computed once for each MuJoCo model."""
    key = f"{find.__name__}_of_model"

    def get(env: Any) -> Any:
        model, found = vars(env).get(key, (None, None))
        if model is not env.model:
            found = find(env)
            vars(env)[key] = env.model, found
        return found

    return property(get, doc=find.__doc__)


class Joints:
    """The indices of some hinge or slide joints in MuJoCo's `qpos` and `qvel`."""

    def __init__(self, model: Any, names: Iterable[str]) -> None:
        ids = [model.joint(name).id for name in names]
        self.in_qpos = model.jnt_qposadr[ids].astype(np.intp)
        self.in_qvel = model.jnt_dofadr[ids].astype(np.intp)


class Site:
    """A site of a MuJoCo model: a point on a body, whose pose and velocity can be read."""

    def __init__(self, model: Any, name: str) -> None:
        self.id = model.site(name).id
        self._model = model
        self._linear_jacobian = np.zeros((3, model.nv))
        self._angular_jacobian = np.zeros((3, model.nv))

    def velocities(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the site's linear and angular velocity, in the world's frame."""
        # `mj_objectVelocity` is cheaper, but it gives the velocities before the last substep.
        mujoco.mj_jacSite(self._model, data, self._linear_jacobian, self._angular_jacobian, self.id)
        return self._linear_jacobian @ data.qvel, self._angular_jacobian @ data.qvel


class Mocap:
    """A mocap body, whose pose MuJoCo takes as given, so that it drags the body welded to it."""

    def __init__(self, model: Any, name: str, welded_body: str) -> None:
        self._index = int(model.body(name).mocapid[0])
        self._body = model.body(welded_body).id

    def move(self, data: Any, shift: np.ndarray, turn: np.ndarray) -> None:
        """Put the mocap body at the pose of the welded body, plus a shift and a quaternion."""
        data.mocap_pos[self._index] = data.xpos[self._body] + shift
        data.mocap_quat[self._index] = data.xquat[self._body] + turn  # MuJoCo normalizes it
