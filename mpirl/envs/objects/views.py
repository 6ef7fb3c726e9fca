"""Finds the object view of an environment: its own, or that of a stock one's actuated twin."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from mpirl.envs.making import Env
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError, one_line

_METHODS = "object_tasks", "object_views"


def _twin(env: Any) -> Env | None:
    name = type(env).__name__.removeprefix("Mujoco").removesuffix("Env")
    if not type(env).__module__.startswith("gymnasium_robotics"):
        return None
    if name in ("FetchPush", "FetchPickAndPlace", "FetchSlide"):
        from mpirl.envs.objects.fetch import FetchObjects

        return FetchObjects(name.removeprefix("Fetch"))
    if name in ("HandBlock", "HandEgg", "HandPen"):
        from mpirl.envs.objects.hand import HandObject

        task = "Rotate" if env.target_position == "ignore" else "Full"
        return HandObject(name.removeprefix("Hand"), task, target_rotation=env.target_rotation)
    return None


class ObjectViews:
    """`tasks` make the environments in which an object moves itself. One serves all views, or
    else view i belongs to task i.
    """

    def __init__(self, env: FlatEnv, name: str, cleanup: ExitStack) -> None:
        source: Env | None = env.env
        if not all(map(env.env.has_wrapper_attr, _METHODS)):
            source = _twin(env.env.unwrapped)
            if source is None:
                raise UsageError(
                    f"{name} has no object view: use a Fetch or Hand task with an object, or "
                    f"mpirl/PointPush-v0, or give it the methods {' and '.join(_METHODS)}"
                )
            cleanup.enter_context(source)
            if ObservationLayout.of(source.observation_space) != env.layout:
                raise UsageError(f"{name} has no object view, since its observations are not stock")
        assert source is not None
        self._layout, self._views = env.layout, source.get_wrapper_attr("object_views")
        try:
            self.tasks = list(source.get_wrapper_attr("object_tasks")())
            self.count = len(self._views(env.layout.decode(np.stack([env.obs] * 3))))
        except Exception as error:
            raise UsageError(f"the object view of {name} fails: {one_line(error)}") from error
        if not self.tasks or not self.count or len(self.tasks) not in (1, self.count):
            raise UsageError(
                f"{name} has {len(self.tasks)} object tasks for {self.count} object views: "
                "give one task for all, or one for each"
            )

    def of(self, obs: np.ndarray, layouts: list[ObservationLayout]) -> list[np.ndarray]:
        """From the robot's flat observations [B, size] to each view's, in its task's layout."""
        views = self._views(self._layout.decode(obs))
        flat = [layout.encode(view) for layout, view in zip(layouts, views, strict=True)]
        if any(view.shape[:-1] != obs.shape[:-1] for view in flat):
            raise UsageError("object_views must keep the batch axis of the arrays that it gets")
        return flat
