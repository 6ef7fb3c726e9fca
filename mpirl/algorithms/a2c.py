"""Advantage actor-critic (Mnih et al. 2016), in the synchronous form that baselines calls A2C."""

from dataclasses import dataclass

from torch import Tensor

from mpirl import extend
from mpirl.algorithms.ppo import PPOLearner
from mpirl.extend import NonNegative, Positive, setting


@dataclass(frozen=True, kw_only=True)
class A2C(extend.MemorySettings, extend.OnPolicySettings):
    """Advantage actor-critic, which takes one gradient step on each short rollout."""

    nsteps = 40
    lam = 1.0
    ent_coef: float = 0.01
    lr_schedule = "linear"
    seek_novelty = False  # so short a rollout often has equal rewards by chance

    lr: Positive = setting(7e-4, "The learning rate of the policy and the value network.")
    vf_coef: NonNegative = setting(0.5, "Weight of the value loss, beside the policy's loss.")
    max_grad_norm: Positive | None = setting(
        0.5, "Largest norm of the gradient, after it is averaged over the ranks."
    )

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        return [extend.OnPolicyStage(job, A2CLearner)]


def a2c_losses(log_prob: Tensor, value: Tensor, batch: extend.RolloutBatch) -> extend.Metrics:
    """Return the policy gradient's loss, with advantages as they are, and the value loss."""
    return {
        "loss/policy_loss": -(log_prob * (batch.target - batch.value)).mean(),
        "loss/value_loss": (value - batch.target).square().mean(),
    }


class A2CLearner(PPOLearner):
    """PPO's networks and optimizer, with one unclipped step on each rollout."""

    def improve(self, rollout: extend.Rollout, take_update: extend.TakeUpdate) -> None:
        """Take one update on the whole rollout."""
        (batch,) = rollout.minibatches(1)
        take_update(batch)

    @extend.captured
    def update(self, batch: extend.RolloutBatch) -> extend.Metrics:
        """Step both networks on the sum of the losses, less the entropy bonus."""
        settings, actor = self.settings, self.actor
        head = actor.head(batch.obs)
        losses = a2c_losses(actor.log_prob(head, batch.action), self.critic.first(batch.obs), batch)
        entropy = actor.entropy(head).mean()
        loss = losses["loss/policy_loss"] + settings.vf_coef * losses["loss/value_loss"]
        self.optimizer.minimize(loss - settings.ent_coef * entropy)
        return losses | {"loss/policy_entropy": entropy}
