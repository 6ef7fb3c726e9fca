"""A reward for each part of the goal: each object's, or a sub-goal's."""

import numpy as np
import torch
from torch import Tensor

from mpirl.engine.rewards import TRANSFORMS, RawSteps, RewardShaper
from mpirl.envs.goals import GoalTask
from mpirl.errors import UsageError


class GoalPartRewards(RewardShaper):
    """A part earns the task's reward, as if the others were in place.

    These rewards replace the batch's, so they need the run's `reward_transform` as `transform`.
    """

    def __init__(self, task: GoalTask, part_size: int, transform: str) -> None:
        if task.info_fields.size:
            raise UsageError("a critic for each part of the goal needs a reward that reads no info")
        self._task, self._part_size, self._transform = task, part_size, TRANSFORMS[transform]

    def shape(self, steps: RawSteps) -> Tensor:
        obs, next_obs = steps.obs, steps.next_obs
        layout, size = self._task.layout, self._task.goal_size
        achieved = next_obs[:, layout.achieved].cpu().numpy()
        desired, rewards = obs[:, layout.desired].cpu().numpy(), []
        for first in range(0, layout.goal_size, self._part_size):
            whole, part = first - first % size, slice(first, first + self._part_size)
            as_if = desired.copy()
            as_if[:, part] = achieved[:, part]
            goals = as_if[:, whole:], desired[:, whole:]
            rewards.append(self._task.reward(*goals, np.zeros((len(obs), 0), np.float32)))
        return self._transform(torch.from_numpy(np.stack(rewards)).to(obs.device))
