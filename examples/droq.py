"""DroQ (Hiraoka et al. 2022): SAC with dropout and LayerNorm in its critics, as a subclass.

Those let the critics take many updates for each environment step, while the actor takes one. In
this folder:

    mpirl train --alg=droq:DroQ --env=Pendulum-v1
"""

from dataclasses import dataclass

from mpirl import extend
from mpirl.algorithms.sac import SAC, SACLearner


@dataclass(frozen=True, kw_only=True)
class DroQ(SAC):
    """SAC whose regularized critics are updated more often than its actor."""

    critic_network = "layer_norm"
    network_kwargs = {"dropout": 0.01}  # noqa: RUF012
    updates_per_step = 20.0
    policy_delay: extend.PositiveCount = extend.setting(20, "Critic updates per actor update.")

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        return [extend.OffPolicyStage(job, DroQLearner, extend.sample_policy)]


class DroQLearner(SACLearner):
    """SAC's actor and temperature, with two dropout critics."""

    def __init__(self, settings: DroQ, kit: extend.Kit) -> None:
        super().__init__(settings, kit)
        self.target_critics.train()  # the targets use dropout too

    @extend.captured
    def update(self, batch: extend.Batch) -> extend.Metrics:
        settings = self.settings
        metrics = {"loss/critic": self.update_critics(batch, self.temperature())}
        extend.move_towards(self.target_critics, self.critics, settings.tau)

        if batch.every(settings.policy_delay):
            action, log_prob = self.actor.sample(batch.obs, batch.noise())
            alpha = self.update_temperature(log_prob)
            # The actor follows the critics' mean, and not their minimum.
            loss = (alpha * log_prob - self.critics(batch.obs, action).mean(dim=0)).mean()
            self.actor_optimizer.minimize(
                extend.with_cloning(loss, action, batch, self.value, settings)
            )
            metrics |= {"loss/actor": loss, "alpha": alpha}
        return metrics
