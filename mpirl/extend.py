"""What your own off-policy algorithm needs. `examples/redq.py` is a whole one."""

from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Learner
from mpirl.algorithms.off_policy import OffPolicyStage
from mpirl.nets.actor_critic import move_towards, target_of
from mpirl.rollout.exploration import GaussianNoise, sample_policy
from mpirl.settings import setting
from mpirl.settings.replay import OffPolicySettings

__all__ = [
    "Batch",
    "GaussianNoise",
    "Job",
    "Kit",
    "Learner",
    "OffPolicySettings",
    "OffPolicyStage",
    "move_towards",
    "sample_policy",
    "setting",
    "target_of",
]
