"""DDPG-BD (Kilinc, Hu and Montana 2019): DDPG with hindsight, plus an auxiliary reward for a robot
that moves an object the way a simulated, self-moving copy of it has learned to move.
"""

from dataclasses import dataclass
from functools import partial

import numpy as np

from mpirl.algorithms.ddpg import DDPGLearner
from mpirl.algorithms.her import HER
from mpirl.algorithms.objects.locomotion import ObjectSettings, locomotion_stages
from mpirl.algorithms.objects.locomotion_rewards import AuxiliaryForm
from mpirl.algorithms.objects.moving import RAW_OBSERVATIONS
from mpirl.engine.job import Job
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Stage
from mpirl.errors import UsageError
from mpirl.settings import setting


@dataclass(frozen=True, kw_only=True)
class DDPGBD(HER, ObjectSettings, without=RAW_OBSERVATIONS):
    """DDPG with hindsight, plus a reward for moving an object as a self-moving copy
    learned to.
    """

    env = "FetchPush-v4"
    normalize_rewards = False  # the rewards that it adds are in the task's own units
    aux_form: AuxiliaryForm = setting(
        "critics",
        "How the task's reward r is combined with r_aux, the auxiliary reward for moving the "
        "manipulated object well: critics gives each its own critic, summed learns r + r_aux, and "
        "masked learns r + abs(r) r_aux.",
    )

    def stages(self, job: Job) -> list[Stage]:
        if self.aux_form == "masked" and np.any(self.progress_reward):
            raise UsageError("aux_form=masked needs a reward of 0 or -1, so no progress_reward")
        object_stages, rewards = locomotion_stages(job, self.aux_form)
        reward_count = 1 + rewards.views.count
        if self.aux_form == "critics":
            learner = partial(DDPGLearner, critics=reward_count)
        else:
            learner = partial(DDPGLearner, lowest_reward=-reward_count)
        return [*object_stages, OffPolicyStage(job, learner, self.exploration(), shapers=[rewards])]
