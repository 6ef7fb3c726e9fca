"""DDPG-BD (Kilinc, Hu and Montana 2019): HER, rewarded also for moving the object as the object
would move itself.
"""

from dataclasses import dataclass
from functools import partial

from mpirl.algorithms.ddpg import DDPGLearner
from mpirl.algorithms.her import HER
from mpirl.algorithms.objects.locomotion import ObjectSettings, locomotion_stages
from mpirl.algorithms.objects.locomotion_rewards import Form
from mpirl.engine.job import Job
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Stage
from mpirl.settings import setting


@dataclass(frozen=True, kw_only=True)
class DDPGBD(HER, ObjectSettings):
    """DDPG with hindsight and rewards from the object's simulated locomotion."""

    env = "FetchPush-v4"
    aux_form: Form = setting(
        "critics", "A critic for each reward; or one critic, for r + r_aux or for r + |r| r_aux."
    )

    def stages(self, job: Job) -> list[Stage]:
        object_stages, rewards = locomotion_stages(job, self.aux_form)
        count = 1 + rewards.views.count
        if self.aux_form == "critics":
            learner = partial(DDPGLearner, critics=count)
        else:
            learner = partial(DDPGLearner, lowest_reward=-count)
        return [*object_stages, OffPolicyStage(job, learner, self.exploration(), shapers=[rewards])]
