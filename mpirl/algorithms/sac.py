"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018, arXiv 1812.05905).

The file ends with its form for Discrete actions (Christodoulou 2019).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl import extend
from mpirl.extend import Condition, NonNegative, Positive, setting

LEARNED_ALPHA = Condition("alpha=none, a learned temperature", lambda s: s.alpha is None)
ENTROPY_SHARE = 0.3  # of a uniform choice's entropy, which a discrete policy aims for


@dataclass(frozen=True, kw_only=True)
class SAC(extend.CloningSettings, extend.OffPolicySettings):
    """Soft actor-critic, with twin critics."""

    normalize_rewards = True  # so the temperature is relative to a typical reward

    # Each setting is a flag. `only_with` names what it needs in order to have an effect.
    alpha: NonNegative | None = setting(
        None,
        "A fixed weight of the entropy bonus, the temperature. With `none`, it is learned.",
        in_reward_units=True,
    )
    initial_alpha: Positive = setting(
        1.0, "The first value of the learned temperature.", only_with=LEARNED_ALPHA
    )
    alpha_lr: Positive = setting(1e-3, "The temperature's learning rate.", only_with=LEARNED_ALPHA)
    target_entropy: float | None = setting(
        None,
        "The policy's entropy that the learned temperature aims for. Unless given: minus the "
        "number of action dimensions, or for Discrete actions 0.3 times that of a uniform choice.",
        only_with=LEARNED_ALPHA,
    )

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        if job.is_discrete:
            job.require_actions(discrete=True)  # and not of several parts
            return [extend.OffPolicyStage(job, DiscreteSACLearner, extend.sample_policy)]
        return [extend.OffPolicyStage(job, SACLearner, extend.sample_policy)]


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: float | Tensor) -> Tensor:
    """Return the loss that raises alpha while the entropy is below its target (equation 18)."""
    return -log_alpha * (log_prob.detach().mean() + target_entropy)


def soft_value(values: Tensor, log_prob: Tensor, alpha: Tensor) -> Tensor:
    """Return min Q - alpha log pi, shape [B], from the critics' `values` [critics, B]."""
    return values.amin(dim=0) - alpha * log_prob


@torch.no_grad()
def soft_bootstrap(
    actor: extend.GaussianActor,
    batch: extend.Batch,
    next_value: Tensor,
    alpha: Tensor,
    gamma: float,
) -> Tensor:
    """Return r + gamma (1 - terminated) next_value, and with --n_step the entropy on the way."""
    target = batch.bootstrap(next_value, gamma)
    if batch.between_obs is None or batch.between_discount is None:
        return target
    obs = batch.between_obs.flatten(0, 1)
    noise = batch.noise(like=obs.new_empty(len(obs), batch.action.shape[1]))
    log_prob = actor.sample(obs, noise)[1].view_as(batch.between_discount)
    return target - alpha * (batch.between_discount * log_prob).sum(dim=-1)


@torch.no_grad()
def sac_target(
    actor: extend.GaussianActor,
    critics: extend.Critics,
    batch: extend.Batch,
    alpha: Tensor,
    gamma: float,
) -> Tensor:
    """Return the critics' target, shape [B], from the target `critics` (equations 3 and 5)."""
    next_action, log_prob = actor.sample(batch.next_obs, batch.noise())
    next_value = soft_value(critics(batch.next_obs, next_action), log_prob, alpha)
    return soft_bootstrap(actor, batch, next_value, alpha, gamma)


class SACLearner(extend.Learner):
    """A squashed Gaussian actor, two critics with target networks, and the temperature."""

    actor: extend.GaussianActor
    sample_contents = extend.SampleContents(n_step_states=True)  # for `soft_bootstrap`

    def __init__(self, settings: SAC, kit: extend.Kit) -> None:
        self.settings = settings
        self.make_networks(kit)
        self.target_critics = extend.target_of(self.critics)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critics.parameters(), settings.critic_lr)
        if settings.alpha is None:
            start = math.log(settings.initial_alpha)
            self.log_alpha = torch.tensor(start, device=kit.device, requires_grad=True)
            self.alpha_optimizer = kit.optimizer([self.log_alpha], settings.alpha_lr, decay=False)
            given = settings.target_entropy
            self.target_entropy = -kit.action_size if given is None else given

    def make_networks(self, kit: extend.Kit) -> None:
        """Make the actor and the critics."""
        self.actor = kit.gaussian_actor()
        self.critics = kit.critics(2)

    @extend.captured  # recorded and replayed for speed, with the same result
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Step the temperature, the critics, the actor and the target critics, in that order."""
        settings = self.settings
        action, log_prob = self.actor.sample(batch.obs, batch.noise())
        alpha = self.update_temperature(log_prob)
        critic_loss = self.update_critics(batch, alpha)

        actor_loss = -soft_value(self.critics(batch.obs, action), log_prob, alpha).mean()
        with_demonstrations = extend.with_cloning(actor_loss, action, batch, self.value, settings)
        self.actor_optimizer.minimize(with_demonstrations)

        extend.move_towards(self.target_critics, self.critics, settings.tau)
        return {
            "loss/critic": critic_loss,
            "loss/actor": actor_loss,
            "alpha": alpha,
            "entropy": -log_prob.detach().mean(),
        }

    def update_critics(self, batch: extend.Batch, alpha: Tensor) -> Tensor:
        """Step both critics towards the soft target, and return their loss."""
        target = sac_target(self.actor, self.target_critics, batch, alpha, self.settings.gamma)
        values = self.critics(batch.obs, batch.action)  # [2, B]
        loss = batch.mean_loss(values - target) / 2  # the mean of both critics' MSE
        self.critic_optimizer.minimize(loss)
        return loss

    def update_temperature(self, log_prob: Tensor) -> Tensor:
        """Step the temperature alpha if it is learned, and return it."""
        if self.settings.alpha is None:
            loss = temperature_loss(self.log_alpha, log_prob, self.target_entropy)
            self.alpha_optimizer.minimize(loss)
        return self.temperature()

    def temperature(self) -> Tensor:
        """Return alpha, the weight of the entropy, as a constant."""
        if self.settings.alpha is None:
            return self.log_alpha.detach().exp()
        return torch.tensor(self.settings.alpha)

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.first(obs, action)


class DiscreteSACLearner(SACLearner):
    """SAC for Discrete actions, whose critics rate all of them, so that expectations are exact."""

    actor: extend.Categorical  # type: ignore[assignment]

    def make_networks(self, kit: extend.Kit) -> None:
        self.actor = kit.actor_of(extend.Categorical)
        self.critics = kit.critics(2, of_actions=False, outputs=kit.action_size)

    @extend.captured
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Step the temperature, the critics, the actor and the target critics, in that order."""
        settings, actor = self.settings, self.actor
        log_probs = actor.head(batch.obs)  # [B, actions]
        entropy = actor.entropy(log_probs.detach())
        if settings.alpha is None:
            loss = temperature_loss(self.log_alpha, -entropy, self.wanted_entropy(batch.obs))
            self.alpha_optimizer.minimize(loss)
        alpha = self.temperature()

        values = self.critics(batch.obs)  # [2, B, actions]
        errors = (values * batch.action).sum(dim=-1) - self.target(batch, alpha)
        critic_loss = batch.mean_loss(errors) / 2
        self.critic_optimizer.minimize(critic_loss)

        probs = log_probs.exp()
        actor_loss = -(probs * soft_value(values.detach(), log_probs, alpha)).sum(dim=-1).mean()
        self.actor_optimizer.minimize(
            extend.with_cloning(actor_loss, probs, batch, self.value, settings)
        )

        extend.move_towards(self.target_critics, self.critics, settings.tau)
        losses = {"loss/critic": critic_loss, "loss/actor": actor_loss}
        return losses | {"alpha": alpha, "entropy": entropy.mean()}

    def wanted_entropy(self, obs: Tensor) -> Tensor:
        """Return the mean target entropy, which counts only the actions that a mask allows."""
        uniform = self.actor.allowed(obs).sum(dim=-1).log()
        if self.settings.target_entropy is None:
            return ENTROPY_SHARE * uniform.mean()
        return uniform.clamp(max=self.settings.target_entropy).mean()

    @torch.no_grad()
    def target(self, batch: extend.Batch, alpha: Tensor) -> Tensor:
        """Return the critics' target [B], and with --n_step the entropy on the way."""
        log_probs = self.actor.head(batch.next_obs)
        values = soft_value(self.target_critics(batch.next_obs), log_probs, alpha)
        target = batch.bootstrap((log_probs.exp() * values).sum(dim=-1), self.settings.gamma)
        if batch.between_obs is None or batch.between_discount is None:
            return target
        entropy = self.actor.entropy(self.actor.head(batch.between_obs.flatten(0, 1)))
        return target + alpha * (batch.between_discount * entropy.view(len(target), -1)).sum(dim=-1)

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return (self.critics.first(obs) * action).sum(dim=-1)
