"""The settings of the algorithms that learn from fresh rollouts."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Interval

from mpirl.settings import NonNegative, Positive, PositiveCount, Share, setting
from mpirl.settings.networks import InputSettings, NetworkSettings


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(NetworkSettings, InputSettings):
    """Settings of the algorithms that learn from rollouts."""

    env = "CartPole-v1"
    epoch_steps: PositiveCount = 10_240
    hidden = 64
    nsteps: Annotated[int, Interval(ge=1, le=10**7)] = setting(
        2048, "Environment steps in a rollout, after which the policy learns.", total="total_nsteps"
    )
    gamma: Share = setting(0.99, "Discount per step. `1-1/T` takes it from the time limit T.")
    lam: Share = setting(0.95, "The lambda of generalized advantage estimation.")
    ent_coef: NonNegative = setting(0.0, "Weight of the entropy bonus in the policy's objective.")
    normalize_rewards: bool = setting(
        True, "Divide rewards by the standard deviation of the running discounted returns."
    )
    reward_scale: Positive = setting(
        1.0, "A factor on the rewards that are learned from, after normalizing. Logs are unscaled."
    )

    def minibatch_count(self, size: int) -> int:
        """Return into how many minibatches of about `size` samples a rollout of all workers splits.

        Every worker must have a step in each.
        """
        return min(max(self.nsteps * self.workers // size, 1), self.nsteps)
