"""PPO with an adaptive KL penalty in place of the clip (Schulman et al. 2017, section 4).

In this folder:

    mpirl train --alg=ppo_penalty:PPOPenalty --env=CartPole-v1
"""

from dataclasses import dataclass

import torch

from mpirl import extend
from mpirl.algorithms.ppo import PPO, PPOLearner


@dataclass(frozen=True, kw_only=True)
class PPOPenalty(PPO, without=("cliprange",)):
    """PPO that pays for its KL from the policy of the rollout."""

    target_kl: extend.Positive = extend.setting(0.01, "The KL per rollout that is aimed for.")

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        pretraining, bonuses = self.curiosity_parts(job)
        return [*pretraining, extend.OnPolicyStage(job, PPOPenaltyLearner, bonuses)]


def sampled_kl(log_ratio: torch.Tensor) -> torch.Tensor:
    """Estimate KL(old, new) from log(new / old) of actions that the old policy drew."""
    return (log_ratio.expm1() - log_ratio).mean()


class PPOPenaltyLearner(PPOLearner):
    """PPO's networks, and the penalty's weight beta, which is saved with them."""

    def __init__(self, settings: PPOPenalty, kit: extend.Kit) -> None:
        super().__init__(settings, kit)
        self.beta = torch.ones((), device=kit.device)  # a tensor, so that replays see it change
        self.mean_over_ranks = kit.mean_over_ranks

    def improve(self, rollout: extend.Rollout, take_update: extend.TakeUpdate) -> dict[str, float]:
        super().improve(rollout, take_update)
        steps = rollout.as_batch()
        with torch.no_grad():
            log_prob = self.actor.log_prob(self.actor.head(steps.obs), steps.action)
        kl = self.mean_over_ranks(sampled_kl(log_prob - steps.log_prob).item())
        if kl > 1.5 * self.settings.target_kl:
            self.beta *= 2
        elif kl < self.settings.target_kl / 1.5:
            self.beta /= 2
        return {"kl": kl, "beta": self.beta.item()}

    @extend.captured
    def update(self, batch: extend.RolloutBatch) -> extend.Metrics:
        settings, head = self.settings, self.actor.head(batch.obs)
        log_ratio = self.actor.log_prob(head, batch.action) - batch.log_prob
        policy_loss = self.beta * sampled_kl(log_ratio) - (log_ratio.exp() * batch.advantage).mean()
        value_loss = 0.5 * (self.critic.first(batch.obs) - batch.target).square().mean()
        bonus = settings.ent_coef * self.actor.entropy(head).mean()
        self.optimizer.minimize(policy_loss + settings.vf_coef * value_loss - bonus)
        return {"loss/policy_loss": policy_loss, "loss/value_loss": value_loss}
