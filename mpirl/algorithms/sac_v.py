"""Soft actor-critic in its first form, with a value network (Haarnoja et al. 2018, 1801.01290)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl.algorithms.cloning import with_cloning
from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Metrics, critic_loss
from mpirl.algorithms.off_policy import OffPolicyStage
from mpirl.algorithms.sac import SAC, SoftLearner, soft_bootstrap, soft_value
from mpirl.algorithms.stage import Stage
from mpirl.nets.actor_critic import Critics, move_towards, target_of
from mpirl.rollout.exploration import sample_policy


@dataclass(frozen=True, kw_only=True)
class ValueSAC(SAC):
    """Soft actor-critic with a value network and its target."""

    alpha = 0.2

    def stages(self, job: Job) -> list[Stage]:
        return [OffPolicyStage(job, ValueSACLearner, sample_policy)]


def sac_v_actor_loss(
    critics: Critics, obs: Tensor, action: Tensor, log_prob: Tensor, alpha: Tensor
) -> Tensor:
    return (alpha * log_prob - critics.first(obs, action)).mean()


class ValueSACLearner(SoftLearner):
    def __init__(self, settings: ValueSAC, kit: Kit) -> None:
        super().__init__(settings, kit)
        self.state_value = kit.critics(1, of_actions=False)
        self.target_value = target_of(self.state_value)
        self.value_optimizer = kit.optimizer(self.state_value.parameters(), settings.critic_lr)

    def update(self, batch: Batch) -> Metrics:
        action, log_prob = self.actor.sample(batch.obs, batch.noise())
        alpha = self.update_temperature(log_prob)
        with torch.no_grad():
            next_value = self.target_value.first(batch.next_obs)
            q_target = soft_bootstrap(self.actor, batch, next_value, alpha, self.settings.gamma)
            v_target = soft_value(self.critics(batch.obs, action), log_prob, alpha)

        q_loss = critic_loss(self.critics(batch.obs, batch.action), q_target, batch)
        self.critic_optimizer.minimize(q_loss)
        v_loss = critic_loss(self.state_value(batch.obs), v_target, batch)
        self.value_optimizer.minimize(v_loss)
        actor_loss = sac_v_actor_loss(self.critics, batch.obs, action, log_prob, alpha)
        self.actor_optimizer.minimize(
            with_cloning(actor_loss, action, batch, self.value, self.settings)
        )

        move_towards(self.target_value, self.state_value, self.settings.tau)
        losses = {"loss/critic": q_loss, "loss/value": v_loss, "loss/actor": actor_loss}
        return losses | {"alpha": alpha, "entropy": -log_prob.detach().mean()}
