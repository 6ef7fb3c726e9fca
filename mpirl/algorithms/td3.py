"""Twin delayed DDPG (Fujimoto et al. 2018, Algorithm 1)."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.cloning import CloningSettings, with_cloning
from mpirl.algorithms.ddpg import NOT_ALL_UNIFORM
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Learner, Metrics, critic_loss
from mpirl.algorithms.off_policy import OffPolicyStage
from mpirl.algorithms.offline.stages import OfflineStage
from mpirl.algorithms.stage import Stage
from mpirl.nets.actor_critic import Actor, Critics, move_towards, target_of
from mpirl.rollout.exploration import GaussianNoise
from mpirl.settings import STEPPING, Condition, NonNegative, PositiveCount, Share, setting

# Offline, the actor imitates the whole batch, by the weight bc_alpha alone.
_ONLINE_CLONING = dict.fromkeys(
    ("bc_loss", "q_filter", "prm_loss_weight", "aux_loss_weight"), STEPPING
)


@dataclass(frozen=True, kw_only=True)
class TD3(CloningSettings, only_with=_ONLINE_CLONING):
    """Twin delayed DDPG. Noise is measured within [-1, 1], whatever the action's bounds."""

    noise_eps: NonNegative = setting(
        0.1, "Deviation of the noise on actions.", only_with=(STEPPING, NOT_ALL_UNIFORM)
    )
    random_eps: Share = setting(0.0, "Chance of a uniform action.", only_with=STEPPING)
    target_noise: NonNegative = setting(
        0.2,
        "Deviation of the noise on the target's action.",
        only_with=Condition("noise_clip above 0", lambda s: s.noise_clip > 0),
    )
    noise_clip: NonNegative = setting(
        0.5,
        "Clip on that noise.",
        only_with=Condition("target_noise above 0", lambda s: s.target_noise > 0),
    )
    policy_delay: PositiveCount = setting(2, "Critic updates for each of the actor and targets.")
    dataset: str | None = setting(
        None,
        "An episode file to learn from offline, as TD3+BC. Steps then count updates.",
        path=True,
    )
    bc_alpha: NonNegative = setting(
        2.5,
        "Offline, the weight of Q over its mean size, beside cloning.",
        only_with=Condition("dataset", lambda s: s.dataset is not None),
    )

    def stages(self, job: Job) -> list[Stage]:
        if self.dataset is not None:
            return [OfflineStage(job, partial(TD3BCLearner, job=job), self.dataset)]
        return [OffPolicyStage(job, TD3Learner, GaussianNoise(self.noise_eps, self.random_eps))]


@torch.no_grad()
def td3_target(actor: Actor, critics: Critics, batch: Batch, settings: TD3) -> Tensor:
    """The smoothed, clipped double-Q target, shape [B]."""
    noise = (settings.target_noise * batch.noise()).clamp(-settings.noise_clip, settings.noise_clip)
    next_action = (actor(batch.next_obs) + noise).clamp(-1.0, 1.0)
    return batch.bootstrap(critics(batch.next_obs, next_action).amin(dim=0), settings.gamma)


def td3_actor_loss(critics: Critics, obs: Tensor, action: Tensor) -> Tensor:
    return -critics.first(obs, action).mean()


def td3_bc_loss(value: Tensor, action: Tensor, batch: Batch, weight: float) -> Tensor:
    """Fujimoto and Gu 2021, equation 3."""
    return (action - batch.action).square().mean() - weight * value.mean()


class TD3Learner(Learner):
    def __init__(self, settings: TD3, kit: Kit) -> None:
        self.settings = settings
        self.actor, self.critics = kit.actor(), kit.critics(2)
        self.target_actor, self.target_critics = target_of(self.actor), target_of(self.critics)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critics.parameters(), settings.critic_lr)

    def update(self, batch: Batch) -> Metrics:
        target = td3_target(self.target_actor, self.target_critics, batch, self.settings)
        losses = {"loss/critic": critic_loss(self.critics(batch.obs, batch.action), target, batch)}
        self.critic_optimizer.minimize(losses["loss/critic"])

        if batch.number % self.settings.policy_delay == 0:
            losses["loss/actor"] = self.actor_loss(batch)
            self.actor_optimizer.minimize(losses["loss/actor"])
            move_towards(self.target_actor, self.actor, self.settings.tau)
            move_towards(self.target_critics, self.critics, self.settings.tau)
        return losses

    def actor_loss(self, batch: Batch) -> Tensor:
        action = self.actor(batch.obs)
        loss = td3_actor_loss(self.critics, batch.obs, action)
        return with_cloning(loss, action, batch, self.value, self.settings)

    def branch(self, batch: Batch) -> bool | None:
        """Whether the actor is due. The number is equal on all ranks, so they reduce together."""
        return batch.number % self.settings.policy_delay == 0

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.first(obs, action)


class TD3BCLearner(TD3Learner):
    """TD3+BC. Its critics learn for all goals, and its actor for those that an action served."""

    imitates_every_row = True

    def __init__(self, settings: TD3, kit: Kit, job: Job) -> None:
        super().__init__(settings, kit)
        self._mean_of_all = job.mean

    def actor_loss(self, batch: Batch) -> Tensor:
        obs = batch.obs if batch.shown_obs is None else batch.shown_obs
        action = self.actor(obs)
        value = self.value(obs, action)
        size = self._mean_of_all(np.array([value.abs().mean().item()])).item()
        return td3_bc_loss(value, action, batch, self.settings.bc_alpha / max(size, 1e-8))

    def branch(self, batch: Batch) -> None:
        """The loss reads a tensor's value."""
