"""Deep deterministic policy gradient (Lillicrap et al. 2016), with baselines' clip on targets."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Lt
from torch import Tensor

from mpirl import extend
from mpirl.extend import Condition, NonNegative, PositiveCount, Share, setting

QFunction = Callable[[Tensor, Tensor], Tensor]  # from observations and actions to [critics, B]


@dataclass(frozen=True, kw_only=True)
class DDPG(extend.CloningSettings, extend.OffPolicySettings):
    """Deep deterministic policy gradient."""

    normalize_rewards = True

    # Each setting is a flag. `only_with` names what it needs in order to have an effect.
    noise_eps: NonNegative = setting(
        0.1,
        "Standard deviation of the exploration noise on actions, which lie in [-1, 1].",
        only_with=Condition("random_eps below 1", lambda s: s.random_eps < 1),
    )
    random_eps: Share = setting(0.0, "Probability of a uniformly random action in training.")
    action_l2: NonNegative = setting(0.0, "Weight of the mean squared action in the actor's loss.")
    target_interval: PositiveCount = setting(
        1, "Updates between moves of the target networks. `cycle` moves them once per cycle."
    )
    clip_return: bool = setting(
        True,
        "While all rewards are 0 or the same -c, keep the critic's targets above -c/(1-gamma).",
        only_with=(
            Condition("gamma below 1", lambda s: s.gamma < 1),
            Condition("no clip_Q_neg", lambda s: s.clip_Q_neg is None),
        ),
    )
    clip_Q_neg: Annotated[float, Lt(0)] | None = setting(
        None,
        "A floor for the critic's targets, in units of the environment's reward.",
        in_reward_units=True,
    )
    test_with_polyak: bool = setting(False, "Test and save the target actor in place of the actor.")

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        return [extend.OffPolicyStage(job, DDPGLearner, self.exploration())]

    def exploration(self) -> extend.GaussianNoise:
        """Return the noise that is added to the actor's actions in training."""
        return extend.GaussianNoise(self.noise_eps, self.random_eps)


def return_bounds(
    settings: DDPG, batch: extend.Batch, lowest_reward: float
) -> tuple[Tensor, Tensor]:
    """Return the lowest and the highest possible return, in the units that the critic learns."""
    low: Tensor | float = -math.inf
    if settings.clip_Q_neg is not None:
        low = settings.clip_Q_neg
    elif batch.sparse_rewards and settings.clip_return and settings.gamma < 1:
        low = lowest_reward / (1 - settings.gamma) * batch.step_cost
    high = 0.0 if batch.sparse_rewards else math.inf
    return low * batch.reward_unit, high * batch.reward_unit


@torch.no_grad()
def ddpg_target(
    actor: Callable[[Tensor], Tensor],
    critic: QFunction,
    batch: extend.Batch,
    settings: DDPG,
    lowest_reward: float = -1,
) -> Tensor:
    """Return r + gamma Q'(s', pi'(s')) of the target networks, clipped to the possible returns."""
    next_value = critic(batch.next_obs, actor(batch.next_obs)).view_as(batch.reward)
    target = batch.bootstrap(next_value, settings.gamma)
    return target.clamp(*return_bounds(settings, batch, lowest_reward))


def ddpg_critic_loss(critic: QFunction, batch: extend.Batch, target: Tensor) -> Tensor:
    """Return the mean squared TD error, summed over the critics."""
    return batch.mean_loss(critic(batch.obs, batch.action) - target)


def ddpg_actor_loss(critic: QFunction, obs: Tensor, action: Tensor, action_l2: float) -> Tensor:
    """Return a penalty on large actions minus their mean value, summed over the critics."""
    return action_l2 * action.square().mean() - critic(obs, action).sum() / len(obs)


class DDPGLearner(extend.Learner):
    """An actor and a critic, each with a target network.

    Where a method adds rewards of its own, each of several `critics` learns one of them and the
    actor follows their sum, or one critic learns a sum that may fall to `lowest_reward`.
    """

    def __init__(
        self, settings: DDPG, kit: extend.Kit, critics: int = 1, lowest_reward: float = -1
    ) -> None:
        self.settings, self.lowest_reward = settings, lowest_reward
        self.actor = kit.actor()
        self.critic = kit.critics(critics)
        self.target_actor = extend.target_of(self.actor)
        self.target_critic = extend.target_of(self.critic)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critic.parameters(), settings.critic_lr)

    @extend.captured  # recorded and replayed for speed, with the same result
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Step the critic and the actor, and at every `target_interval`-th update the targets."""
        settings = self.settings
        target = ddpg_target(
            self.target_actor, self.target_critic, batch, settings, self.lowest_reward
        )
        critic_loss = ddpg_critic_loss(self.critic, batch, target)
        self.critic_optimizer.minimize(critic_loss)

        action = self.actor(batch.obs)
        actor_loss = ddpg_actor_loss(self.critic, batch.obs, action, settings.action_l2)
        with_demonstrations = extend.with_cloning(actor_loss, action, batch, self.value, settings)
        self.actor_optimizer.minimize(with_demonstrations)

        if batch.every(settings.target_interval):
            extend.move_towards(self.target_actor, self.actor, settings.tau)
            extend.move_towards(self.target_critic, self.critic, settings.tau)
        return {"loss/critic": critic_loss, "loss/actor": actor_loss}

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critic.first(obs, action)

    def tested_actor(self) -> extend.Actor:
        return self.target_actor if self.settings.test_with_polyak else self.actor
