"""XQC (Palenicek et al. 2025): soft actor-critic with well-conditioned critics, sized for CPUs.

Three changes to SAC's critics let each update take a larger step safely:

- A critic predicts a distribution over returns and learns by cross-entropy, whose gradient is
  bounded. Rewards are scaled so that the returns fit its support.
- Each hidden layer is normalized. The paper uses batch norm, which is --critic_network=batch_norm.
- After each step, every unit's weights go back to length 1, so the effective rate does not decay.
"""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from mpirl import extend
from mpirl.extend import Positive, PositiveCount, setting

VALUE_LIMIT = 5.0  # the atoms lie between minus and plus this


@dataclass(frozen=True, kw_only=True)
class XQC(
    extend.CloningSettings, extend.OffPolicySettings, without=("normalize_rewards", "reward_scale")
):
    """Soft actor-critic with normalized, categorical critics, which needs fewer steps than sac."""

    network = "layer_norm"
    hidden = 128
    tau: float = 0.02

    # Each setting is a flag.
    atoms: Annotated[int, Interval(ge=2, le=1024)] = setting(
        64, "Number of evenly spaced returns to which each critic gives a probability."
    )
    policy_delay: PositiveCount = setting(
        2, "Updates of the critics for each update of the actor and the temperature."
    )
    initial_alpha: Positive = setting(0.01, "The first value of the learned temperature.")
    alpha_lr: Positive = setting(1e-3, "The temperature's learning rate.")
    target_entropy: float | None = setting(
        None,
        "The policy's entropy that the learned temperature aims for. Unless given: minus half the "
        "number of action dimensions.",
    )

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        return [extend.OffPolicyStage(job, XQCLearner, extend.sample_policy)]


@torch.no_grad()
def xqc_target(
    support: extend.Support, next_logits: Tensor, bonus: Tensor, batch: extend.Batch, gamma: float
) -> Tensor:
    """Return the distribution [B, atoms] of r + gamma (Z' + bonus), projected onto the support.

    `next_logits` is [2, B, atoms]. For each row, Z' is that of the critic with the lower mean.
    """
    first, second = support.mean(next_logits)
    lower = torch.where((first <= second)[:, None], next_logits[0], next_logits[1])
    return support.project(lower, batch.bootstrap(bonus, gamma), batch.next_weight(gamma))


def temperature_loss(log_alpha: Tensor, entropy: Tensor, target_entropy: float) -> Tensor:
    """Return the loss that raises alpha while the entropy is below its target."""
    return log_alpha.exp() * (entropy - target_entropy)


class XQCLearner(extend.Learner):
    """A squashed Gaussian actor, two categorical critics with targets, and the temperature."""

    actor: extend.GaussianActor
    largest_return = 0.8 * VALUE_LIMIT  # rewards are scaled to it, which leaves room to improve

    def __init__(self, settings: XQC, kit: extend.Kit) -> None:
        self.settings = settings
        self.support = extend.Support(-VALUE_LIMIT, VALUE_LIMIT, settings.atoms)
        self.actor = kit.gaussian_actor()
        self.critics = kit.critics(2, outputs=settings.atoms)
        extend.make_unit_length(self.actor)
        extend.make_unit_length(self.critics)
        self.target_critics = extend.target_of(self.critics).train()  # on its batch's statistics
        start = math.log(settings.initial_alpha)
        self.log_alpha = torch.tensor(start, device=kit.device, requires_grad=True)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critics.parameters(), settings.critic_lr)
        self.alpha_optimizer = kit.optimizer([self.log_alpha], settings.alpha_lr, decay=False)
        given = settings.target_entropy
        self.target_entropy = -kit.action_size / 2 if given is None else given

    @extend.captured  # recorded and replayed for speed, with the same result
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Step the critics and their targets, and at every `policy_delay`-th update the actor."""
        alpha = self.log_alpha.detach().exp()
        metrics = {"loss/critic": self.update_critics(batch, alpha)}
        if batch.every(self.settings.policy_delay):
            metrics |= self.update_actor(batch, alpha)
        return metrics

    def update_critics(self, batch: extend.Batch, alpha: Tensor) -> Tensor:
        """Step both critics towards the soft target distribution, and return their loss."""
        with torch.no_grad():
            next_action, log_prob = self.actor.sample(batch.next_obs, batch.noise())
        logits, next_logits = self.logits(batch, next_action)
        target = xqc_target(
            self.support, next_logits, -alpha * log_prob, batch, self.settings.gamma
        )
        # Under prioritized replay, the cross-entropies also become the priorities.
        loss = batch.mean_loss(self.support.cross_entropy(logits, target), lambda each: each)
        self.critic_optimizer.minimize(loss)
        extend.make_unit_length(self.critics)
        extend.move_towards(self.target_critics, self.critics, self.settings.tau)
        return loss

    def logits(self, batch: extend.Batch, next_action: Tensor) -> tuple[Tensor, Tensor]:
        """Return the critics' logits for (s, a) and the targets' for (s', a'): [2, B, atoms]."""
        if not self.critics.have_batch_norm:
            now = self.critics(batch.obs, batch.action)
            return now, self.target_critics(batch.next_obs, next_action)
        # Stored actions and the actor's differ in their statistics. So every critic sees both.
        both = torch.cat([batch.obs, batch.next_obs]), torch.cat([batch.action, next_action])
        rows = len(next_action)
        return self.critics(*both)[:, :rows], self.target_critics(*both)[:, rows:]

    def update_actor(self, batch: extend.Batch, alpha: Tensor) -> extend.Metrics:
        """Step the actor up the lesser critic's soft value, and then the temperature."""
        action, log_prob = self.actor.sample(batch.obs, batch.noise())
        with extend.eval_mode(self.critics):  # a batch norm uses its running statistics here
            value = self.support.mean(self.critics(batch.obs, action)).amin(dim=0)
            loss = (alpha * log_prob - value).mean()
            with_demonstrations = extend.with_cloning(
                loss, action, batch, self.value, self.settings
            )
        self.actor_optimizer.minimize(with_demonstrations)
        extend.make_unit_length(self.actor)

        entropy = -log_prob.detach().mean()
        self.alpha_optimizer.minimize(
            temperature_loss(self.log_alpha, entropy, self.target_entropy)
        )
        return {"loss/actor": loss, "alpha": alpha, "entropy": entropy}

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.support.mean(self.critics.first(obs, action))
