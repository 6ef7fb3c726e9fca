"""DDPG (Lillicrap et al. 2016), and HER (Andrychowicz et al. 2017): DDPG with hindsight goals."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from annotated_types import Lt
from torch import Tensor

from mpirl.algorithms.cloning import CloningSettings, Value, with_cloning
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Learner, Metrics
from mpirl.algorithms.off_policy import OffPolicyStage
from mpirl.algorithms.stage import Stage
from mpirl.nets.actor_critic import Actor, move_towards, target_of
from mpirl.rollout.exploration import GaussianNoise
from mpirl.settings import Condition, Layers, NonNegative, PositiveCount, Share, setting

NOT_ALL_UNIFORM = Condition("random_eps below 1", lambda s: s.random_eps < 1)


@dataclass(frozen=True, kw_only=True)
class DDPG(CloningSettings):
    """Deep deterministic policy gradient."""

    noise_eps: NonNegative = setting(
        0.1, "Deviation of the noise on actions, within [-1, 1].", only_with=NOT_ALL_UNIFORM
    )
    random_eps: Share = setting(0.0, "Chance of a uniform action.")
    action_l2: NonNegative = setting(0.0, "Weight of the mean squared action in the actor's loss.")
    target_interval: PositiveCount = setting(
        1, "Updates between moves of the targets. `cycle` moves them once per cycle."
    )
    clip_return: bool = setting(
        True,
        "If rewards are -1 or 0, keep targets above -1/(1-gamma).",
        only_with=(
            Condition("gamma below 1", lambda s: s.gamma < 1),
            Condition("no clip_Q_neg", lambda s: s.clip_Q_neg is None),
        ),
    )
    clip_Q_neg: Annotated[float, Lt(0)] | None = setting(
        None, "Another floor for targets, in the environment's units."
    )
    test_with_polyak: bool = setting(False, "Test and save the target actor.")

    def stages(self, job: Job) -> list[Stage]:
        return [OffPolicyStage(job, DDPGLearner, self.exploration())]

    def exploration(self) -> GaussianNoise:
        return GaussianNoise(self.noise_eps, self.random_eps)


@dataclass(frozen=True, kw_only=True)
class HER(DDPG):
    """DDPG with hindsight experience replay, for environments with goals."""

    env = "FetchReach-v4"
    replay_strategy = "future"
    layers: Layers = 3
    gamma = 0.98
    updates_per_step = 0.5
    tau = 0.05
    target_interval = 10
    noise_eps = 0.2
    random_eps = 0.3
    action_l2 = 1.0
    norm_eps = 0.01
    norm_clip = 5.0
    n_test_rollouts = 24

    def stages(self, job: Job) -> list[Stage]:
        job.require_goals()
        return super().stages(job)


def return_bounds(settings: DDPG, sparse: bool, lowest_reward: float) -> tuple[float, float]:
    """The range of the returns. With `sparse`, rewards lie between `lowest_reward` and 0."""
    floor = -math.inf
    if sparse and settings.clip_return and settings.gamma < 1:
        floor = lowest_reward / (1 - settings.gamma)
    return settings.clip_Q_neg or floor, 0.0 if sparse else math.inf


@torch.no_grad()
def ddpg_target(
    actor: Callable[[Tensor], Tensor],
    critic: Value,
    batch: Batch,
    settings: DDPG,
    lowest_reward: float = -1,
) -> Tensor:
    """r + gamma Q'(s', pi'(s')) for each reward, held within the returns that are possible."""
    next_value = critic(batch.next_obs, actor(batch.next_obs)).view_as(batch.reward)
    low, high = return_bounds(settings, batch.sparse, lowest_reward)
    target = batch.bootstrap(next_value, settings.gamma)
    return target.clamp(low * batch.reward_unit, high * batch.reward_unit)


def ddpg_critic_loss(critic: Value, batch: Batch, target: Tensor) -> Tensor:
    """Each critic's mean squared error, summed."""
    return batch.mean_loss(critic(batch.obs, batch.action) - target)


def ddpg_actor_loss(
    critic: Value, obs: Tensor, action: Tensor, action_l2: float, own: slice | None = None
) -> Tensor:
    """In a team, an actor is charged only for its `own` part of the action."""
    charged = action if own is None else action[:, own]
    return action_l2 * charged.square().mean() - critic(obs, action).sum() / len(obs)


class DDPGLearner(Learner):
    """With several `critics`, each learns one row of the rewards, and the actor follows the sum."""

    def __init__(
        self, settings: DDPG, kit: Kit, critics: int = 1, lowest_reward: float = -1
    ) -> None:
        self.settings = settings
        self._target = partial(ddpg_target, settings=settings, lowest_reward=lowest_reward)
        self.actor, self.critic = kit.actor(), kit.critics(critics)
        self.target_actor, self.target_critic = target_of(self.actor), target_of(self.critic)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critic.parameters(), settings.critic_lr)

    def update(self, batch: Batch) -> Metrics:
        settings = self.settings
        target = self._target(self.target_actor, self.target_critic, batch)
        critic_loss = ddpg_critic_loss(self.critic, batch, target)
        self.critic_optimizer.minimize(critic_loss)

        action = self.actor(batch.obs)
        actor_loss = ddpg_actor_loss(self.critic, batch.obs, action, settings.action_l2)
        self.actor_optimizer.minimize(with_cloning(actor_loss, action, batch, self.value, settings))

        if self.branch(batch):
            move_towards(self.target_actor, self.actor, settings.tau)
            move_towards(self.target_critic, self.critic, settings.tau)
        return {"loss/critic": critic_loss, "loss/actor": actor_loss}

    def branch(self, batch: Batch) -> bool:
        """Whether the targets are due."""
        return batch.number % self.settings.target_interval == 0

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critic.first(obs, action)

    def tested_actor(self) -> Actor:
        return self.target_actor if self.settings.test_with_polyak else self.actor
