"""Proximal policy optimization (Schulman et al. 2017), with baselines' clipped value loss."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl import extend
from mpirl.extend import Condition, NonNegative, Positive, PositiveCount, setting

# The log keys of baselines' ppo2, and mpirl's keys whose values they repeat.
BASELINES_KEYS = {
    "eprewmean": "train/recent_return",
    "eplenmean": "train/recent_length",
    "fps": "total/steps_per_second",
    "misc/serial_timesteps": "train/worker_steps",
    "misc/nupdates": "total/updates",
    "misc/total_timesteps": "total/steps",
    "misc/explained_variance": "train/explained_variance",
    "misc/time_elapsed": "total/seconds",
}


@dataclass(frozen=True, kw_only=True)
class PPO(extend.CuriositySettings, extend.MemorySettings, extend.OnPolicySettings):
    """Proximal policy optimization. baselines calls it ppo2, and that name works too."""

    initial_std = 0.5  # with 1, a third of the actions are clipped (Andrychowicz et al. 2021)

    # Each setting is a flag. `only_with` names what it needs in order to have an effect.
    noptepochs: PositiveCount = setting(10, "Passes of gradient steps over each rollout.")
    nminibatches: PositiveCount | None = setting(
        None, "Minibatches in each pass over a rollout. Unless given, minibatch_size decides."
    )
    minibatch_size: PositiveCount = setting(
        64,
        "Samples in the minibatch of each gradient update, over all workers.",
        only_with=Condition("no nminibatches", lambda s: s.nminibatches is None),
    )
    lr: Positive = setting(3e-4, "The learning rate of the policy and the value network.")
    lr_schedule = "linear"
    cliprange: Positive = setting(
        0.2,
        "PPO's epsilon: the clip on the probability ratio, and on the change of a value.",
        # In the first update on a rollout, the ratio is 1 and no value has changed.
        only_with=Condition(
            "several updates on a rollout", lambda s: (s.noptepochs, s.nminibatches) != (1, 1)
        ),
    )
    vf_coef: NonNegative = setting(0.5, "Weight of the value loss, beside the policy's loss.")
    max_grad_norm: Positive | None = setting(
        0.5, "Largest norm of the gradient, after it is averaged over the ranks."
    )

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        if self.nminibatches and self.nminibatches > self.nsteps:
            raise extend.UsageError(
                f"nminibatches={self.nminibatches} is more than the {self.nsteps} steps "
                "of a worker's rollout: lower it, or raise nsteps"
            )
        pretraining, bonuses = self.curiosity_parts(job)  # both are empty without --curiosity
        return [*pretraining, extend.OnPolicyStage(job, PPOLearner, bonuses)]


def ppo_losses(
    log_prob: Tensor, value: Tensor, batch: extend.RolloutBatch, cliprange: float
) -> extend.Metrics:
    """Return the clipped surrogate loss (equation 7), the value loss, and two diagnostics."""
    log_ratio = log_prob - batch.log_prob
    ratio = log_ratio.exp()
    clipped_ratio = ratio.clamp(1 - cliprange, 1 + cliprange)
    gain = torch.minimum(ratio * batch.advantage, clipped_ratio * batch.advantage)
    clipped_value = batch.value + (value - batch.value).clamp(-cliprange, cliprange)
    error = torch.maximum((value - batch.target).square(), (clipped_value - batch.target).square())
    return {
        "loss/policy_loss": -gain.mean(),
        "loss/value_loss": 0.5 * error.mean(),
        "loss/approxkl": 0.5 * log_ratio.detach().square().mean(),
        "loss/clipfrac": ((ratio.detach() - 1).abs() > cliprange).float().mean(),
    }


class PPOLearner(extend.OnPolicyLearner):
    """A stochastic policy and a value network, which share one optimizer."""

    log_aliases = BASELINES_KEYS

    def __init__(self, settings: PPO, kit: extend.Kit) -> None:
        self.settings = settings
        self.actor = kit.stochastic_actor()
        self.critic = kit.critics(1, of_actions=False)
        weights = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = kit.optimizer(
            weights, settings.lr, eps=1e-5, max_grad_norm=settings.max_grad_norm
        )

    def improve(self, rollout: extend.Rollout, take_update: extend.TakeUpdate) -> None:
        """Take an update on each minibatch, in several passes over the rollout."""
        settings = self.settings
        count = settings.nminibatches or settings.minibatch_count(settings.minibatch_size)
        for _ in range(settings.noptepochs):
            for batch in rollout.minibatches(count):
                take_update(batch)

    @extend.captured  # recorded and replayed for speed, with the same result
    def update(self, batch: extend.RolloutBatch) -> extend.Metrics:
        """Step both networks on the sum of the losses, less the entropy bonus (equation 9)."""
        settings, actor = self.settings, self.actor
        head = actor.head(batch.obs)  # the parameters of the action distribution
        value = self.critic.first(batch.obs)
        losses = ppo_losses(actor.log_prob(head, batch.action), value, batch, settings.cliprange)
        entropy = actor.entropy(head if settings.ent_coef else head.detach()).mean()
        loss = losses["loss/policy_loss"] + settings.vf_coef * losses["loss/value_loss"]
        self.optimizer.minimize(loss - settings.ent_coef * entropy)
        return losses | {"loss/policy_entropy": entropy}
