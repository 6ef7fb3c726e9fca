"""Truncated quantile critics (Kuznetsov et al. 2020), as a subclass of SAC.

Each critic predicts quantiles of the return. The target pools those of all critics and drops the
highest, which holds overestimation down. In this folder:

    mpirl train --alg=tqc:TQC --env=Pendulum-v1
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl import extend
from mpirl.algorithms.sac import SAC, SACLearner


@dataclass(frozen=True, kw_only=True)
class TQC(SAC, without=("n_step",)):  # its target lacks the entropy of the steps between
    """SAC with an ensemble of quantile critics, whose highest quantiles are dropped."""

    critics: extend.PositiveCount = extend.setting(2, "Number of critics.")
    quantiles: extend.PositiveCount = extend.setting(25, "Quantiles that each critic predicts.")
    dropped: extend.Count = extend.setting(2, "Highest quantiles left out of targets, per critic.")

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        if self.quantiles - self.dropped < 2:
            raise extend.UsageError("quantiles must exceed dropped by 2 or more")
        return [extend.OffPolicyStage(job, TQCLearner, extend.sample_policy)]


def truncated(quantiles: Tensor, dropped: int) -> Tensor:
    """Pool [critics, B, quantiles] into sorted atoms [B, kept], without `dropped` per critic."""
    atoms = quantiles.transpose(0, 1).flatten(1).sort(dim=1).values
    return atoms[:, : atoms.shape[1] - dropped * len(quantiles)]


def quantile_huber_loss(quantiles: Tensor, atoms: Tensor) -> Tensor:
    """Return the mean loss [critics, B] of [critics, B, quantiles] against atoms [B, kept]."""
    count = quantiles.shape[-1]
    levels = (torch.arange(count, device=quantiles.device)[:, None] + 0.5) / count
    predicted, target = torch.broadcast_tensors(quantiles[..., None], atoms[:, None, :])
    huber = torch.nn.functional.huber_loss(predicted, target, reduction="none")
    return (torch.where(target < predicted, 1 - levels, levels) * huber).mean(dim=(2, 3))


class TQCLearner(SACLearner):
    """SAC's actor and temperature, with quantile critics."""

    def __init__(self, settings: TQC, kit: extend.Kit) -> None:
        super().__init__(settings, kit)
        self.critics = kit.critics(settings.critics, outputs=settings.quantiles)
        self.target_critics = extend.target_of(self.critics)
        self.critic_optimizer = kit.optimizer(self.critics.parameters(), settings.critic_lr)

    @extend.captured
    def update(self, batch: extend.Batch) -> extend.Metrics:
        settings = self.settings
        action, log_prob = self.actor.sample(batch.obs, batch.noise())
        alpha = self.update_temperature(log_prob)

        with torch.no_grad():
            next_action, next_log_prob = self.actor.sample(batch.next_obs, batch.noise())
            atoms = truncated(self.target_critics(batch.next_obs, next_action), settings.dropped)
            target = batch.bootstrap(atoms - alpha * next_log_prob[:, None], settings.gamma)
        losses = quantile_huber_loss(self.critics(batch.obs, batch.action), target)
        critic_loss = batch.mean_loss(losses, torch.abs)  # a row's loss is its priority
        self.critic_optimizer.minimize(critic_loss)

        actor_loss = (alpha * log_prob - self.value(batch.obs, action)).mean()
        with_demonstrations = extend.with_cloning(actor_loss, action, batch, self.value, settings)
        self.actor_optimizer.minimize(with_demonstrations)

        extend.move_towards(self.target_critics, self.critics, settings.tau)
        return {"loss/critic": critic_loss, "loss/actor": actor_loss, "alpha": alpha}

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics(obs, action).mean(dim=(0, 2))
