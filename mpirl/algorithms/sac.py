"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv 1812.05905)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl.algorithms.cloning import CloningSettings, with_cloning
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Learner, Metrics, critic_loss
from mpirl.algorithms.off_policy import OffPolicyStage
from mpirl.algorithms.stage import Stage
from mpirl.nets.actor_critic import Critics, GaussianActor, move_towards, target_of
from mpirl.rollout.exploration import sample_policy
from mpirl.settings import Condition, NonNegative, Positive, setting

_LEARNED = Condition("alpha=none, a learned temperature", lambda s: s.alpha is None)


@dataclass(frozen=True, kw_only=True)
class SAC(CloningSettings):
    """Soft actor-critic, with twin critics."""

    alpha: NonNegative | None = setting(None, "A fixed temperature. With `none`, it is learned.")
    initial_alpha: Positive = setting(
        1.0, "Where a learned temperature starts.", only_with=_LEARNED
    )
    alpha_lr: Positive = setting(1e-3, "The temperature's learning rate.", only_with=_LEARNED)
    target_entropy: float | None = setting(
        None,
        "The entropy that it aims for. Unless given: minus the number of actions.",
        only_with=_LEARNED,
    )

    def stages(self, job: Job) -> list[Stage]:
        return [OffPolicyStage(job, SACLearner, sample_policy)]


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: float) -> Tensor:
    return -log_alpha * (log_prob.detach().mean() + target_entropy)


def soft_value(values: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """min Q - alpha log pi, from `values` [critics, B]. Shape [B]."""
    return values.amin(dim=0) - alpha * log_prob


@torch.no_grad()
def soft_bootstrap(
    actor: GaussianActor, batch: Batch, next_value: Tensor, alpha: Tensor, gamma: float
) -> Tensor:
    """`batch.bootstrap`, plus the entropy that an n-step return earns in the states between."""
    target = batch.bootstrap(next_value, gamma)
    if batch.between_obs is None or batch.between_discount is None:
        return target
    obs = batch.between_obs.flatten(0, 1)
    noise = batch.noise(like=obs.new_empty(len(obs), batch.action.shape[1]))
    log_prob = actor.sample(obs, noise)[1].view_as(batch.between_discount)
    return target - alpha * (batch.between_discount * log_prob).sum(dim=-1)


@torch.no_grad()
def sac_target(
    actor: GaussianActor, critics: Critics, batch: Batch, alpha: Tensor, gamma: float
) -> Tensor:
    next_action, log_prob = actor.sample(batch.next_obs, batch.noise())
    next_value = soft_value(critics(batch.next_obs, next_action), log_prob, alpha)
    return soft_bootstrap(actor, batch, next_value, alpha, gamma)


class SoftLearner(Learner):
    """What both forms of SAC have: a Gaussian actor, twin critics and the temperature."""

    actor: GaussianActor
    takes_states_between = True

    def __init__(self, settings: SAC, kit: Kit) -> None:
        self.settings = settings
        self.actor, self.critics = kit.gaussian_actor(), kit.critics(2)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critics.parameters(), settings.critic_lr)
        if settings.alpha is None:
            start = math.log(settings.initial_alpha)
            self.log_alpha = torch.tensor(start, device=kit.device, requires_grad=True)
            self.alpha_optimizer = kit.optimizer([self.log_alpha], settings.alpha_lr, decay=False)
            given = settings.target_entropy
            self.target_entropy = -kit.action_size if given is None else given

    def update_temperature(self, log_prob: Tensor) -> Tensor:
        """Returns alpha. Collective."""
        if self.settings.alpha is not None:
            return log_prob.new_tensor(self.settings.alpha)
        loss = temperature_loss(self.log_alpha, log_prob, self.target_entropy)
        self.alpha_optimizer.minimize(loss)
        return self.log_alpha.detach().exp()

    def branch(self, batch: Batch) -> bool:
        return True

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.first(obs, action)


class SACLearner(SoftLearner):
    def __init__(self, settings: SAC, kit: Kit) -> None:
        super().__init__(settings, kit)
        self.target_critics = target_of(self.critics)

    def update(self, batch: Batch) -> Metrics:
        action, log_prob = self.actor.sample(batch.obs, batch.noise())
        alpha = self.update_temperature(log_prob)

        target = sac_target(self.actor, self.target_critics, batch, alpha, self.settings.gamma)
        q_loss = critic_loss(self.critics(batch.obs, batch.action), target, batch)
        self.critic_optimizer.minimize(q_loss)

        actor_loss = -soft_value(self.critics(batch.obs, action), log_prob, alpha).mean()
        self.actor_optimizer.minimize(
            with_cloning(actor_loss, action, batch, self.value, self.settings)
        )

        move_towards(self.target_critics, self.critics, self.settings.tau)
        entropy = -log_prob.detach().mean()
        return {"loss/critic": q_loss, "loss/actor": actor_loss, "alpha": alpha, "entropy": entropy}
