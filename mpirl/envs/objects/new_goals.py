"""Keeps an object's view true when hindsight gives it another goal.

A view may hold values that depend on the goal, such as the offset to it. The object's own task only
reports them for the goal that the episode had. `object_views` can compute them for any goal, but
from a robot's observation, so one is made up around the object's two goals.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpirl.envs.spaces import GOAL_KEYS, ObservationLayout

View = Mapping[str, Any]
TRIALS, TRIAL_NOISE = 16, 0.1


def trial_observations(layout: ObservationLayout, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two batches of observations near `obs`, which differ only in their desired goals."""
    noise = TRIAL_NOISE * np.random.default_rng(0).standard_normal((2, TRIALS, layout.size))
    before = (obs + noise[0]).astype(np.float32)
    after = before.copy()
    after[:, layout.desired] += noise[1][:, layout.desired]
    return before, after


def depends_on_goal(before: View, after: View) -> bool:
    """Whether two views of the same state, for different goals, differ beside their goals."""

    def differ(one: Any, other: Any) -> bool:
        if isinstance(one, Mapping):
            return any(differ(one[key], other[key]) for key in one)
        if isinstance(one, tuple):
            return any(map(differ, one, other))
        return not np.array_equal(one, other, equal_nan=True)

    return any(differ(before[key], after[key]) for key in before if key not in GOAL_KEYS)


def matching_places(robot_goals: np.ndarray, view_goals: np.ndarray) -> np.ndarray:
    """For each column of the robot's goals, the column of a view's goals that is most like it.

    A view's goal may be any part of the robot's, such as one object's, or a rotation alone.
    """
    return np.abs(robot_goals[:, :, None] - view_goals[:, None, :]).sum(axis=0).argmin(axis=1)


@dataclass(frozen=True)
class ViewForNewGoal:
    """Adds to a view the change that a new goal makes to the view of a made-up observation.

    That is exact for any function of the two goals, and for any offset between the goal and an
    observed value.
    """

    view_of: Callable[[np.ndarray], View]  # from the robot's flat observations
    layout: ObservationLayout  # of the view
    robot_layout: ObservationLayout
    robot_obs: np.ndarray  # any one of the robot's observations
    goal_places: np.ndarray  # where each value of the robot's goal lies in the view's goal

    def __call__(self, views: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """The values before the two goals, [B, own_size], of flat `views` under other `goals`."""
        layout, own = self.layout, slice(self.layout.own_size)
        achieved = views[:, layout.achieved]
        old = self._made_up_views(achieved, views[:, layout.desired])
        new = self._made_up_views(achieved, goals)
        return views[:, own] + (new[:, own] - old[:, own])

    def is_right_between(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Whether it turns the views of the robot's observations `before` into those of `after`."""
        layout = self.layout
        old, new = layout.encode(self.view_of(before)), layout.encode(self.view_of(after))
        renewed = self(old, new[:, layout.desired])
        rounding = 1e-4 + 1e-6 * np.abs(old).max()
        return np.allclose(renewed, new[:, : layout.own_size], rtol=1e-4, atol=rounding)

    def _made_up_views(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """The flat views of the robot's one observation, with these two goals put into it."""
        robot, places = self.robot_layout, self.goal_places
        obs = np.tile(self.robot_obs, (len(achieved), 1))
        obs[:, robot.achieved], obs[:, robot.desired] = achieved[:, places], desired[:, places]
        return self.layout.encode(self.view_of(obs))
