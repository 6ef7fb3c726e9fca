"""Derives from a robot's environment what each manipulated object would observe as an agent (its
view), and the environments in which the object is self-moving.

An environment supplies these itself. For a stock gymnasium-robotics task, they come from mpirl's
equivalent of it.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from gymnasium.wrappers import TimeLimit

from mpirl.envs.boundary import time_limit
from mpirl.envs.layers import Env, optional, stock_class_of
from mpirl.envs.making import EnvSource, make_env
from mpirl.envs.objects.actuation import Actuation
from mpirl.envs.objects.new_goals import (
    ViewForNewGoal,
    depends_on_goal,
    matching_places,
    trial_observations,
)
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError, one_line

_METHODS = "object_tasks", "object_views"


def _twin(env: Any) -> Callable[..., Env] | None:
    stock = stock_class_of(env)
    name = stock.__name__.removeprefix("Mujoco").removesuffix("Env")
    if not stock.__module__.startswith("gymnasium_robotics"):
        return None
    if name in ("FetchPush", "FetchPickAndPlace", "FetchSlide"):
        from mpirl.envs.objects.fetch import FetchObjects

        return partial(FetchObjects, name.removeprefix("Fetch"), reward_type=env.reward_type)
    if name in ("HandBlock", "HandEgg", "HandPen"):
        from mpirl.envs.objects.hand import HandObject

        task = "Rotate" if env.target_position == "ignore" else "Full"
        like = {"target_rotation": env.target_rotation, "reward_type": env.reward_type}
        return partial(HandObject, name.removeprefix("Hand"), task, **like)
    return None


class ObjectViews:
    """An adapter that treats the manipulated objects of a robot's environment as agents. It
    computes their observations (views), and makes environments in which they are self-moving.

    `tasks` holds the factories of those environments. Either one serves all views, or view i
    belongs to task i.
    """

    def __init__(self, env: FlatEnv, name: str, cleanup: ExitStack) -> None:
        source, self._twin, self._name = env.env, None, name
        if not all(map(env.env.has_wrapper_attr, _METHODS)):
            self._twin = _twin(env.env.unwrapped)
            if self._twin is None:
                raise UsageError(
                    f"{name} has no object view: use a Fetch or Hand task with an object, or "
                    f"mpirl/PointPush-v0, or give it the methods {' and '.join(_METHODS)}"
                )
            source = cleanup.enter_context(self._twin())
            if ObservationLayout.of(source.observation_space) != env.layout:
                raise UsageError(f"{name} has no object view, since its observations are not stock")
        self._source, self._time_limit = source, time_limit(env.env)
        self._first_obs, self.mode_place = env.obs.copy(), _mode_place(env)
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

    @property
    def whole_task(self) -> Callable[[], Env]:
        """The factory of the environment in which one self-moving object must reach its whole
        goal, and not only a part such as the rotation.
        """
        task = optional(self._source, "whole_object_task")
        if task is None and self.tasks[1:]:
            raise UsageError(f"{self._name} has several object tasks: give it whole_object_task")
        return task or self.tasks[0]

    @property
    def quaternion(self) -> int | None:
        """The index at which a quaternion begins in the goal, or None if the environment declares
        no `goal_quaternion`.
        """
        return optional(self._source, "goal_quaternion")

    def actuated(self, source: EnvSource, kwargs: Mapping[str, Any]) -> Env:
        """Make the variant of the robot's environment in which the manipulated objects take actions
        of their own too.
        """
        if self._twin is None:
            return make_env(source, {**kwargs, "actuated": True})
        return TimeLimit(self._twin(actuated=True), self._time_limit or 50)

    def for_new_goal(self, number: int, layout: ObservationLayout) -> ViewForNewGoal | None:
        """Return the function that recomputes a manipulated object's observation when hindsight
        replay relabels its goal.

        It is for view `number`, in the `layout` of the object's task. Return None if nothing in the
        view but the goal itself depends on the goal, or if the task's observations are not this
        view, as those of a `whole_task` need not be.
        """

        def view_of(obs: np.ndarray) -> Any:
            return self._views(self._layout.decode(obs))[number]

        before, after = trial_observations(self._layout, self._first_obs)
        if not depends_on_goal(view_of(before), view_of(after)):
            return None
        try:
            view_goals = layout.encode(view_of(after))[:, layout.desired]
        except UsageError:
            return None
        places = matching_places(after[:, self._layout.desired], view_goals)
        renew = ViewForNewGoal(view_of, layout, self._layout, self._first_obs, places)
        if not renew.is_right_between(before, after):
            raise UsageError(
                f"the object view of {self._name} depends on the goal in a way that hindsight "
                "cannot follow: compute such values from achieved_goal and desired_goal alone, "
                "or leave them out of the view"
            )
        return renew

    def joined(self, obs: np.ndarray) -> np.ndarray:
        """Convert the robot's observations [B, size] into those of all manipulated objects,
        concatenated in one row for each.
        """
        views = self._views(self._layout.decode(obs))
        arrays = (np.reshape(view[key], (len(obs), -1)) for view in views for key in sorted(view))
        return np.concatenate([*arrays], axis=1, dtype=np.float32)

    def of(self, obs: np.ndarray, layouts: list[ObservationLayout]) -> list[np.ndarray]:
        """Convert the robot's flat observations [B, size] into a list of the manipulated objects'
        flat observations, each in its own entry of `layouts`.
        """
        views = self._views(self._layout.decode(obs))
        flat = [layout.encode(view) for layout, view in zip(layouts, views, strict=True)]
        if any(view.shape[:-1] != obs.shape[:-1] for view in flat):
            raise UsageError("object_views must keep the batch axis of the arrays that it gets")
        return flat


def _mode_place(env: FlatEnv) -> int | None:
    """Return the index of the observed flag that says whether the manipulated object is
    self-moving in this episode, or None if there is no such flag.
    """
    actuation = optional(env.env, "actuation")
    is_observed = isinstance(actuation, Actuation) and actuation.observed
    return env.layout.own_size - 1 if is_observed else None


def robot_views(env: FlatEnv, name: str) -> list[list[int]]:
    """Return, for each robot of an environment, the indices of the observation that it sees.

    An environment without a `robot_views` method has one robot, which sees everything.
    """
    method, own = optional(env.env, "robot_views"), range(env.layout.own_size)
    views = [[*map(int, view)] for view in method()] if method else [[*own]]
    if not views or env.actions.size % len(views) or not all(v and {*v} <= {*own} for v in views):
        raise UsageError(
            f"the robot_views of {name} must list places below {len(own)}, "
            f"for robots that share {env.actions.size} actions equally"
        )
    return views
