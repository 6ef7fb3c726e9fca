"""Splits a goal's reward into one for each part of the goal, so that each can have a critic."""

import numpy as np
import torch
from torch import Tensor

from mpirl.engine.rewards import TRANSFORMS, RawSteps, RewardShaper
from mpirl.envs.goals import GoalTask
from mpirl.errors import UsageError


class GoalPartRewards(RewardShaper):
    """The reward shaper that gives each part of the goal, such as one object's, its own reward.

    A part earns the task's reward as if all other parts were achieved. These rewards replace the
    batch's, so the run's `reward_transform` must be passed as `transform`.
    """

    def __init__(self, task: GoalTask, part_size: int, transform: str) -> None:
        if task.info_fields.size:
            raise UsageError("a critic for each part of the goal needs a reward that reads no info")
        self._task, self._part_size, self._transform = task, part_size, TRANSFORMS[transform]

    def shape(self, steps: RawSteps) -> Tensor:
        layout = self._task.layout
        achieved = steps.next_obs[:, layout.achieved].cpu().numpy()
        desired = steps.obs[:, layout.desired].cpu().numpy()
        no_info = np.zeros((len(desired), 0), np.float32)
        rewards = []
        for start in range(0, layout.goal_size, self._part_size):
            part = slice(start, start + self._part_size)
            others_achieved = desired.copy()
            others_achieved[:, part] = achieved[:, part]
            # With sub-goals there are two whole goals in a row, and the task reads the first given.
            goal_start = start - start % self._task.goal_size
            goals = others_achieved[:, goal_start:], desired[:, goal_start:]
            rewards.append(self._task.reward(*goals, no_info))
        return self._transform(torch.from_numpy(np.stack(rewards)).to(steps.obs.device))
