"""The settings of the algorithms that learn from fresh rollouts."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from mpirl.settings import (
    Condition,
    NonNegative,
    Positive,
    PositiveCount,
    SettingsGroup,
    Share,
    Width,
    setting,
)
from mpirl.settings.conditions import EnvCondition
from mpirl.settings.networks import RECURRENT_CELLS, ArchitectureSettings, InputSettings

_RECURRENT = Condition("network=lstm or gru", lambda s: s.network in RECURRENT_CELLS)


@dataclass(frozen=True, kw_only=True)
class MemorySettings(SettingsGroup):
    """Settings of the memory that --network=lstm or gru gives an on-policy agent."""

    memory_units: Width = setting(64, "Units of the LSTM or the GRU.", only_with=_RECURRENT)
    sequence_length: PositiveCount = setting(
        16,
        "Consecutive steps through which a gradient flows back in the LSTM or the GRU. The memory "
        "itself lasts for the whole episode.",
        only_with=_RECURRENT,
    )


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(ArchitectureSettings, InputSettings):
    """Settings of how an on-policy algorithm collects rollouts and computes advantages."""

    env = "CartPole-v1"
    epoch_steps: PositiveCount = 10_240
    hidden = 64
    nsteps: Annotated[int, Interval(ge=1, le=10**7)] = setting(
        2048,
        "Environment steps in a rollout: the data that is collected, learned from and dropped.",
        total="total_nsteps",
    )
    gamma: Share = setting(
        0.99, "The discount factor. `1-1/T` derives it from the environment's time limit T."
    )
    lam: Share = setting(0.95, "The lambda of generalized advantage estimation (GAE).")
    ent_coef: NonNegative = setting(0.0, "Weight of the entropy bonus in the policy's objective.")
    initial_std: Positive = setting(
        1.0,
        "The first standard deviation of a Gaussian policy's actions, which lie in [-1, 1].",
        only_with=EnvCondition("continuous actions", lambda job: not job.is_discrete),
    )
    normalize_rewards: bool = setting(
        True, "Divide rewards by the standard deviation of the running discounted returns."
    )
    seek_novelty: bool = setting(
        True,
        "Add a bonus for unusual observations to a rollout whose rewards are all the same cost, or "
        "all 0 before any reward was seen, since there is nothing else to learn from. A run with "
        "curiosity or an auxiliary reward gets none.",
    )
    reward_scale: Positive = setting(
        1.0,
        "A factor on the rewards that updates learn from, applied after normalizing. "
        "Logged returns are not scaled.",
    )

    def minibatch_count(self, size: int) -> int:
        """Return into how many minibatches of about `size` samples a rollout of all workers splits.

        Every worker must have a step in each.
        """
        return min(max(self.nsteps * self.workers // size, 1), self.nsteps)
