"""A model that predicts the path of a manipulated object to its goal, and the sub-goals on that
path that guide a robot (Kilinc and Montana 2020).
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.spaces import ObservationLayout
from mpirl.nets.mlp import MLP
from mpirl.nets.models.goal_age import next_age
from mpirl.nets.normalizer import Normalizer, RunningMoments
from mpirl.nets.policy_state import ObservationAugmenter, Transition

MIN_STD = 0.01


class TrajectoryModel(nn.Module):
    """A network F(start, goal, k) that predicts where a self-moving object is after k steps on
    its way to a goal.

    If a goal holds a rotation, `quaternion` is the index at which that begins.
    """

    def __init__(
        self,
        goal_size: int,
        hidden: Sequence[int],
        horizon: int,
        quaternion: int | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        super().__init__()
        self.goal_size, self.horizon, self.quaternion = goal_size, horizon, quaternion
        self.description = [goal_size, list(hidden), horizon, quaternion]
        self.moments = RunningMoments(goal_size)  # of achieved goals
        self.mlp = MLP([2 * goal_size + 1, *hidden, goal_size], rng=rng)

    @property
    def scale(self) -> Tensor:
        """The standard deviation of each coordinate of the achieved goals, clamped to a minimum."""
        return self.moments.variance.sqrt().float().clamp(min=MIN_STD)

    def forward(self, start: Tensor, goal: Tensor, steps_ahead: Tensor) -> Tensor:
        """Predict where an object is after k steps on its way from `start` to `goal`.

        Those are [B, goal_size], and `steps_ahead` holds k as [B, 1].
        """
        goal = self.aligned(goal, start)
        mean, scale = self.moments.mean.float(), self.scale
        time = 2 * steps_ahead.log() - np.log(
            self.horizon
        )  # most of a motion lies in its first steps
        inputs = torch.cat([(start - mean) / scale, (goal - start) / scale, time], dim=1)
        return start + scale * self.mlp(inputs).squeeze(0)

    def imagine(self, achieved: Tensor, desired: Tensor, steps_ahead: int) -> Tensor:
        """Return a sub-goal: where each manipulated object is predicted to be after `steps_ahead`
        steps on its way to the desired goal.

        Goals are [B, objects * goal_size]. Quaternions in the result have unit length.
        """
        start, goal = (x.reshape(-1, self.goal_size) for x in (achieved, desired))
        imagined = self(start, goal, torch.full_like(start[:, :1], steps_ahead))
        if self.quaternion is not None:
            before, rotation, after = self._split(imagined)
            imagined = torch.cat(
                [before, rotation / rotation.norm(dim=1, keepdim=True), after], dim=1
            )
        return imagined.reshape(achieved.shape)

    def aligned(self, goal: Tensor, other: Tensor) -> Tensor:
        """Return the pose `goal`, with its quaternion negated if that brings it nearer to `other`.

        The quaternions q and -q are the same rotation.
        """
        if self.quaternion is None:
            return goal
        before, rotation, after = self._split(goal)
        agrees = (rotation * self._split(other)[1]).sum(dim=1, keepdim=True) >= 0
        return torch.cat([before, torch.where(agrees, rotation, -rotation), after], dim=1)

    def _split(self, goal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split goals into the values before the quaternion, the quaternion, and those after it."""
        first = self.quaternion or 0
        return goal[:, :first], goal[:, first : first + 4], goal[:, first + 4 :]


class Subgoals(ObservationAugmenter):
    """Adds a sub-goal to each observation: where the manipulated object is predicted to be in
    `interval` steps. It is renewed after that many steps.

    The desired goal becomes [goal, sub-goal], and the achieved goal is repeated to match, so
    hindsight replaces both by the same outcome. The state holds the sub-goal's age in steps, and
    the sub-goal.
    """

    kind = "subgoals"

    def __init__(self, own_size: int, goal_size: int, interval: int, model: Any) -> None:
        """Set up a policy's sub-goals, which `model` predicts every `interval` steps.

        `model` is a `TrajectoryModel`, or the description from which a policy file rebuilds it.
        """
        model = model if isinstance(model, TrajectoryModel) else TrajectoryModel(*model)
        sizes = {"own_size": own_size, "goal_size": goal_size}
        super().__init__(**sizes, interval=interval, model=model.description)
        self.model, self.interval = model, interval
        self.size = 1 + goal_size
        self._given = ObservationLayout.flat(own_size, goal_size)
        self.layout = ObservationLayout.flat(own_size, 2 * goal_size)

    def augmented(self, state: Tensor, obs: Tensor, noise: Tensor | None = None) -> Tensor:
        own = self._given.own_size
        parts = obs[:, :own], obs[:, self._given.achieved], obs[:, own:]
        return torch.cat([*parts, self._subgoal(state, obs)], dim=1)

    def after(self, state: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        age = next_age(state[:, :1], self.interval, step.done)
        return torch.cat([age, self._subgoal(state, step.obs)], dim=1)

    def _subgoal(self, state: Tensor, obs: Tensor) -> Tensor:
        """Return the policy's current sub-goal, and predict a new one if it has expired."""
        goals = obs[:, self._given.achieved], obs[:, self._given.desired]
        fresh = self.model.imagine(*goals, self.interval)
        return torch.where(state[:, :1] == 0, fresh, state[:, 1:])
