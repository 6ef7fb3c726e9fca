"""An algorithm of your own: a deterministic take on REDQ (Chen et al. 2021).

An ensemble of critics learns towards the lesser of two of its members, and the actor climbs their
mean. Ranks, hindsight, flags, logs and checkpoints come from mpirl. In this folder:

    mpirun -np 2 python -m mpirl.run --alg=redq:REDQ --critics=5
"""

from dataclasses import dataclass

import torch

from mpirl import extend


@dataclass(frozen=True, kw_only=True)
class REDQ(extend.OffPolicySettings):
    """An ensemble of critics, with a deterministic actor."""

    # New settings become flags.
    critics: int = extend.setting(4, "Size of the ensemble.")
    noise_eps: float = extend.setting(0.1, "Deviation of the noise on actions.")

    # Other defaults for shared settings. Counts are totals for the whole job.
    hidden = 64
    num_timesteps = 20_000

    def stages(self, job: extend.Job) -> list[extend.OffPolicyStage]:
        return [extend.OffPolicyStage(job, REDQLearner, extend.GaussianNoise(self.noise_eps))]


class REDQLearner(extend.Learner):
    def __init__(self, settings: REDQ, kit: extend.Kit) -> None:
        self.settings = settings
        self.actor, self.critics = kit.actor(), kit.critics(settings.critics)
        self.target_critics = extend.target_of(self.critics)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critics.parameters(), settings.critic_lr)

    def update(self, batch: extend.Batch) -> dict[str, torch.Tensor]:
        # The pair follows from the update's number, so every rank picks the same.
        pair = [(batch.number + i) % self.settings.critics for i in range(2)]
        with torch.no_grad():
            next_values = self.target_critics(batch.next_obs, self.actor(batch.next_obs))
            target = batch.bootstrap(next_values[pair].amin(dim=0), self.settings.gamma)

        critic_loss = (self.critics(batch.obs, batch.action) - target).square().mean()
        self.critic_optimizer.minimize(critic_loss)

        actor_loss = -self.critics(batch.obs, self.actor(batch.obs)).mean()
        self.actor_optimizer.minimize(actor_loss)

        extend.move_towards(self.target_critics, self.critics, self.settings.tau)
        return {"loss/critic": critic_loss, "loss/actor": actor_loss}
