"""Recomputes the goal-dependent values of an observation, such as the offset to the goal, when
hindsight replay relabels the goal.

This is for the observations (views) of a manipulated object that trains as a self-moving agent.
Its environment reports such values only for the episode's real goal. `object_views` computes them
for any goal, but from a robot's observation, so one is made up that holds the wanted achieved and
desired goals.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpirl.envs.spaces import GOAL_KEYS, ObservationLayout

View = Mapping[str, Any]
TRIALS, TRIAL_NOISE = 16, 0.1


def trial_observations(layout: ObservationLayout, obs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two batches of random observations near `obs` that differ only in their desired goals,
    for testing how a function of the observation depends on the goal.
    """
    noise = TRIAL_NOISE * np.random.default_rng(0).standard_normal((2, TRIALS, layout.size))
    before = (obs + noise[0]).astype(np.float32)
    after = before.copy()
    after[:, layout.desired] += noise[1][:, layout.desired]
    return before, after


def depends_on_goal(before: View, after: View) -> bool:
    """Tell whether two observations of one state under different goals differ outside their goal
    keys, which means that they hold goal-dependent values.
    """

    def differ(one: Any, other: Any) -> bool:
        if isinstance(one, Mapping):
            return any(differ(one[key], other[key]) for key in one)
        if isinstance(one, tuple):
            return any(map(differ, one, other))
        return not np.array_equal(one, other, equal_nan=True)

    return any(differ(before[key], after[key]) for key in before if key not in GOAL_KEYS)


def matching_places(robot_goals: np.ndarray, view_goals: np.ndarray) -> np.ndarray:
    """For each column of `robot_goals`, return the index of the closest column of `view_goals`.

    This finds which coordinates of a robot's goal make up a manipulated object's goal, which may be
    any part of it, such as one object's position or a rotation alone.
    """
    return np.abs(robot_goals[:, :, None] - view_goals[:, None, :]).sum(axis=0).argmin(axis=1)


@dataclass(frozen=True)
class ViewForNewGoal:
    """A function that updates the goal-dependent values in a manipulated object's observations
    (views) when hindsight replay relabels their goals.

    It adds the change that the new goal makes to the view of a made-up robot observation. That is
    exact for any function of the achieved and desired goals, and for any offset between the goal
    and an observed value.
    """

    view_of: Callable[[np.ndarray], View]  # from the robot's flat observations
    layout: ObservationLayout  # of the view
    robot_layout: ObservationLayout
    robot_obs: np.ndarray  # any one of the robot's observations
    goal_places: np.ndarray  # where each value of the robot's goal lies in the view's goal

    def __call__(self, views: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """Recompute the flat observations `views` for other `goals`, and return their values
        without the achieved and desired goals, shape [B, own_size].
        """
        layout, own = self.layout, slice(self.layout.own_size)
        achieved = views[:, layout.achieved]
        old = self._made_up_views(achieved, views[:, layout.desired])
        new = self._made_up_views(achieved, goals)
        return views[:, own] + (new[:, own] - old[:, own])

    def is_right_between(self, before: np.ndarray, after: np.ndarray) -> bool:
        """Tell whether this goal relabelling is exact, by trying it on two batches of robot
        observations that differ only in their goals.
        """
        layout = self.layout
        old, new = layout.encode(self.view_of(before)), layout.encode(self.view_of(after))
        renewed = self(old, new[:, layout.desired])
        rounding = 1e-4 + 1e-6 * np.abs(old).max()
        return np.allclose(renewed, new[:, : layout.own_size], rtol=1e-4, atol=rounding)

    def _made_up_views(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Put the given achieved and desired goals into copies of one fixed robot observation, and
        return the manipulated object's flat observations that follow from those.
        """
        robot, places = self.robot_layout, self.goal_places
        obs = np.tile(self.robot_obs, (len(achieved), 1))
        obs[:, robot.achieved], obs[:, robot.desired] = achieved[:, places], desired[:, places]
        return self.layout.encode(self.view_of(obs))
