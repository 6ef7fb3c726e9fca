"""Proximal policy optimization (Schulman et al. 2017), with baselines' clipped value loss."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Kit, Metrics
from mpirl.algorithms.on_policy.curious import CuriositySettings
from mpirl.algorithms.on_policy.stage import OnPolicyStage, Rollout, RolloutLearner
from mpirl.algorithms.stage import Stage
from mpirl.errors import UsageError
from mpirl.mpi.progress import heartbeat
from mpirl.nets.kernels.tape import Tapes
from mpirl.rollout.exploration import Streams
from mpirl.settings import Condition, NonNegative, Positive, PositiveCount, setting

MINIBATCH = 64  # samples, over all workers, unless their count is given
# Until the first update on a rollout, the ratio is 1 and no value has changed.
_REUSED = Condition(
    "several updates on a rollout", lambda s: (s.noptepochs, s.nminibatches) != (1, 1)
)


@dataclass(frozen=True, kw_only=True)
class PPO(CuriositySettings):
    """Proximal policy optimization. It answers to ppo2 too."""

    noptepochs: PositiveCount = setting(10, "Passes over a rollout.")
    nminibatches: PositiveCount | None = setting(
        None, f"Minibatches in a pass. Unless given: as many as hold {MINIBATCH} samples each."
    )
    lr: Positive = setting(3e-4, "The learning rate.")
    lr_schedule: Literal["linear", "constant"] = setting(
        "linear", "linear falls to 0 over the budget."
    )
    cliprange: Positive = setting(
        0.2, "Clip on the probability ratio, and on a value's change.", only_with=_REUSED
    )
    vf_coef: NonNegative = setting(0.5, "Weight of the value loss.")
    max_grad_norm: Positive | None = setting(0.5, "Largest norm of the gradient after its average.")

    def stages(self, job: Job) -> list[Stage]:
        earlier, shapers = self.curiosity_parts(job)
        return [*earlier, OnPolicyStage(job, PPOLearner, shapers)]


def ppo_losses(log_prob: Tensor, value: Tensor, batch: Rollout, cliprange: float) -> Metrics:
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


class PPOLearner(RolloutLearner):
    recent_episodes = 100
    aliases: ClassVar[dict[str, str]] = {
        "eprewmean": "train/recent_return",
        "eplenmean": "train/recent_length",
        "fps": "total/steps_per_second",
        "misc/serial_timesteps": "train/worker_steps",
        "misc/nupdates": "total/updates",
        "misc/total_timesteps": "total/steps",
        "misc/explained_variance": "train/explained_variance",
        "misc/time_elapsed": "total/seconds",
    }

    def __init__(self, job: Job, kit: Kit) -> None:
        super().__init__(job, kit)
        assert isinstance(job.settings, PPO)
        self.settings = settings = job.settings
        if settings.nminibatches and settings.nminibatches > settings.nsteps:
            raise UsageError(
                f"nminibatches={settings.nminibatches} is more than the {settings.nsteps} steps "
                "of a worker's rollout: lower it, or raise nsteps"
            )
        weights = [*self.actor.parameters(), *self.critic.parameters()]
        self.optimizer = kit.optimizer(
            weights, settings.lr, eps=1e-5, max_grad_norm=settings.max_grad_norm
        )
        self._tapes = Tapes()

    def improve(self, rollout: Rollout, streams: Streams, progress: float) -> dict[str, float]:
        settings, history = self.settings, []
        self.optimizer.lr = settings.lr * (1 - progress * (settings.lr_schedule == "linear"))
        count = settings.nminibatches or settings.minibatch_count(MINIBATCH)
        for _ in range(settings.noptepochs):
            for batch in rollout.minibatches(count, streams):
                losses = self._tapes.call(True, self._update, *vars(batch).values())
                history.append([loss.item() for loss in losses.values()])
                heartbeat()
        return dict(zip(losses, np.mean(history, axis=0).tolist(), strict=True))

    def _update(self, *columns: Tensor) -> Metrics:
        settings, actor, batch = self.settings, self.actor, Rollout(*columns)
        head, value = actor.head(batch.obs), self.critic.first(batch.obs)
        losses = ppo_losses(actor.log_prob(head, batch.action), value, batch, settings.cliprange)
        entropy = actor.entropy(head if settings.ent_coef else head.detach()).mean()
        loss = losses["loss/policy_loss"] + settings.vf_coef * losses["loss/value_loss"]
        self.optimizer.minimize(loss - settings.ent_coef * entropy)
        return losses | {"loss/policy_entropy": entropy}
