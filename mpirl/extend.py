"""Everything that an algorithm may import from mpirl, be it one of ours or your own.

`mpirl/algorithms/td3.py` shows the parts at work, and docs/api.md describes each.
"""

from mpirl.algorithms.curiosity.settings import CuriositySettings
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.learner import Metrics, captured
from mpirl.engine.off_policy.batch import Batch
from mpirl.engine.off_policy.cloning import with_cloning
from mpirl.engine.off_policy.learner import Learner
from mpirl.engine.off_policy.offline import OfflineStage
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.on_policy.learner import OnPolicyLearner, Rollout, RolloutBatch, TakeUpdate
from mpirl.engine.on_policy.stage import OnPolicyStage
from mpirl.engine.stage import Stage
from mpirl.errors import UsageError
from mpirl.nets.actor_critic import (
    Actor,
    Critics,
    GaussianActor,
    eval_mode,
    move_towards,
    target_of,
)
from mpirl.nets.normalized_mlp import make_unit_length
from mpirl.nets.q_network import QNetwork
from mpirl.nets.stochastic import Categorical
from mpirl.nets.support import Support
from mpirl.replay.samplers import SampleContents
from mpirl.rollout.exploration import EpsilonGreedy, GaussianNoise, sample_policy
from mpirl.settings import STEPPING, Count, NonNegative, Positive, PositiveCount, Share, setting
from mpirl.settings.conditions import Condition, EnvCondition
from mpirl.settings.demonstrations import CloningSettings
from mpirl.settings.on_policy import MemorySettings, OnPolicySettings
from mpirl.settings.replay import OffPolicySettings, ReplaySettings

__all__ = [  # noqa: RUF022
    # Settings
    "OffPolicySettings",
    "OnPolicySettings",
    "ReplaySettings",
    "CloningSettings",
    "CuriositySettings",
    "MemorySettings",
    "setting",
    "Count",
    "PositiveCount",
    "NonNegative",
    "Positive",
    "Share",
    "Condition",
    "EnvCondition",
    "STEPPING",
    "UsageError",
    # Stages
    "Job",
    "Stage",
    "OffPolicyStage",
    "OfflineStage",
    "OnPolicyStage",
    "EpsilonGreedy",
    "GaussianNoise",
    "sample_policy",
    # Learners
    "Learner",
    "Batch",
    "SampleContents",
    "OnPolicyLearner",
    "Rollout",
    "RolloutBatch",
    "TakeUpdate",
    "Metrics",
    "captured",
    "with_cloning",
    # Networks
    "Kit",
    "Actor",
    "GaussianActor",
    "Categorical",
    "QNetwork",
    "Critics",
    "Support",
    "make_unit_length",
    "eval_mode",
    "target_of",
    "move_towards",
]
