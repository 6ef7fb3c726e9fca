"""Soft actor-critic in its first form, with a value network (Haarnoja et al. 2018, 1801.01290)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl import extend
from mpirl.algorithms.sac import SAC, SACLearner, soft_bootstrap, soft_value


@dataclass(frozen=True, kw_only=True)
class ValueSAC(SAC):
    """Soft actor-critic with a value network and its target."""

    alpha = 0.2

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        return [extend.OffPolicyStage(job, ValueSACLearner, extend.sample_policy)]


def sac_v_actor_loss(
    critics: extend.Critics, obs: Tensor, action: Tensor, log_prob: Tensor, alpha: Tensor
) -> Tensor:
    """Return SAC's actor loss, the mean of alpha log pi - Q, by the first critic (equation 12)."""
    return (alpha * log_prob - critics.first(obs, action)).mean()


class ValueSACLearner(SACLearner):
    """SAC whose critics bootstrap from a target value network, in place of target critics."""

    def __init__(self, settings: ValueSAC, kit: extend.Kit) -> None:
        super().__init__(settings, kit)
        del self.target_critics
        self.state_value = kit.critics(1, of_actions=False)
        self.target_value = extend.target_of(self.state_value)
        self.value_optimizer = kit.optimizer(self.state_value.parameters(), settings.critic_lr)

    @extend.captured
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Take one SAC update of the temperature, critics, value network, actor and target."""
        settings = self.settings
        action, log_prob = self.actor.sample(batch.obs, batch.noise())
        alpha = self.update_temperature(log_prob)
        with torch.no_grad():
            next_value = self.target_value.first(batch.next_obs)
            q_target = soft_bootstrap(self.actor, batch, next_value, alpha, settings.gamma)
            v_target = soft_value(self.critics(batch.obs, action), log_prob, alpha)

        critic_loss = batch.mean_loss(self.critics(batch.obs, batch.action) - q_target) / 2
        self.critic_optimizer.minimize(critic_loss)
        value_loss = batch.mean((self.state_value(batch.obs) - v_target).square()) / 2
        self.value_optimizer.minimize(value_loss)
        actor_loss = sac_v_actor_loss(self.critics, batch.obs, action, log_prob, alpha)
        with_demonstrations = extend.with_cloning(actor_loss, action, batch, self.value, settings)
        self.actor_optimizer.minimize(with_demonstrations)

        extend.move_towards(self.target_value, self.state_value, settings.tau)
        return {
            "loss/critic": critic_loss,
            "loss/value": value_loss,
            "loss/actor": actor_loss,
            "alpha": alpha,
            "entropy": -log_prob.detach().mean(),
        }
