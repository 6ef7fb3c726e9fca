"""Where an object would be after some steps of moving itself (Kilinc and Montana 2020)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.spaces import ObservationLayout
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import Normalizer, RunningMoments
from mpirl.nets.policy_state import ObservationAugmenter, Transition

LEAST_SCALE = 0.01


class TrajectoryModel(nn.Module):
    """F(achieved goal, goal, k), for one object. `quaternion` is where one begins in a goal."""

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
        return self.moments.variance.sqrt().float().clamp(min=LEAST_SCALE)

    def forward(self, start: Tensor, goal: Tensor, ahead: Tensor) -> Tensor:
        """From [B, goal_size] twice and k [B, 1], in the goal's own units."""
        goal, mean, scale = self.aligned(goal, start), self.moments.mean.float(), self.scale
        time = 2 * ahead.log() - np.log(self.horizon)  # most of a motion lies in its first steps
        inputs = torch.cat([(start - mean) / scale, (goal - start) / scale, time], dim=1)
        return start + scale * self.mlp(inputs).squeeze(0)

    def imagine(self, achieved: Tensor, desired: Tensor, ahead: int) -> Tensor:
        """A valid goal, for goals [B, objects * goal_size]."""
        start, goal = (x.reshape(-1, self.goal_size) for x in (achieved, desired))
        imagined = self(start, goal, torch.full_like(start[:, :1], ahead))
        if self.quaternion is not None:
            before, turn, after = self._split(imagined)
            imagined = torch.cat([before, turn / turn.norm(dim=1, keepdim=True), after], dim=1)
        return imagined.reshape(achieved.shape)

    def aligned(self, goal: Tensor, other: Tensor) -> Tensor:
        """q and -q are one rotation: this takes that which is nearer to the other's."""
        if self.quaternion is None:
            return goal
        before, turn, after = self._split(goal)
        agrees = (turn * self._split(other)[1]).sum(dim=1, keepdim=True) >= 0
        return torch.cat([before, torch.where(agrees, turn, -turn), after], dim=1)

    def _split(self, goal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        first = self.quaternion or 0
        return goal[:, :first], goal[:, first : first + 4], goal[:, first + 4 :]


class Subgoals(ObservationAugmenter):
    """Every `interval` steps it imagines a sub-goal. Both goals are doubled: the desired one goes
    on with the sub-goal, so hindsight replaces the two by the same outcome.

    The memory holds the sub-goal's age, and the sub-goal.
    """

    kind = "subgoals"

    def __init__(self, own_size: int, goal_size: int, interval: int, model: Any) -> None:
        """`model` is a `TrajectoryModel`, or its description."""
        model = model if isinstance(model, TrajectoryModel) else TrajectoryModel(*model)
        sizes = {"own_size": own_size, "goal_size": goal_size}
        super().__init__(**sizes, interval=interval, model=model.description)
        self.model, self.interval, self.size = model, interval, 1 + goal_size
        self._given = ObservationLayout.flat(own_size, goal_size)
        self.layout = ObservationLayout.flat(own_size, 2 * goal_size)

    def augmented(self, memory: Tensor, obs: Tensor, noise: Tensor | None = None) -> Tensor:
        own = self._given.own_size
        parts = obs[:, :own], obs[:, self._given.achieved], obs[:, own:]
        return torch.cat([*parts, self._subgoal(memory, obs)], dim=1)

    def after(self, memory: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        age = memory[:, :1] + 1
        age = age * (age < self.interval) * (1 - step.done)
        return torch.cat([age, self._subgoal(memory, step.obs)], dim=1)

    def _subgoal(self, memory: Tensor, obs: Tensor) -> Tensor:
        goals = obs[:, self._given.achieved], obs[:, self._given.desired]
        fresh = self.model.imagine(*goals, self.interval)
        return torch.where(memory[:, :1] == 0, fresh, memory[:, 1:])
