"""Twin delayed DDPG (Fujimoto et al. 2018, Algorithm 1).

A critic's errors make the actor seek actions whose value is overestimated. TD3 counters that in
three ways: it bootstraps from the lesser of two critics, it adds noise to the target action so that
a narrow peak of Q counts for little, and it updates the actor less often than the critics.

`OffPolicyStage` runs the loop around `TD3Learner.update`:

    take `cycle_steps` steps with the noisy actor (uniformly random ones for `start_steps`)
    store them in the replay buffer
    for each update that is due: sample a batch, and call `update(batch)`

The file ends with TD3+BC (Fujimoto and Gu 2021), which learns from a dataset instead.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from mpirl import extend
from mpirl.extend import STEPPING, Condition, NonNegative, PositiveCount, Share, setting

# The flags for demonstrations need a run that takes steps: offline, bc_alpha weighs the imitation.
ONLY_ONLINE = dict.fromkeys(("bc_loss", "q_filter", "prm_loss_weight", "aux_loss_weight"), STEPPING)


@dataclass(frozen=True, kw_only=True)
class TD3(extend.CloningSettings, extend.OffPolicySettings, only_with=ONLY_ONLINE):
    """Twin delayed DDPG. Noise is measured within [-1, 1], whatever the action's bounds.

    Settings that all off-policy algorithms have, such as gamma, tau and the learning rates, are
    inherited. `--help` lists them.
    """

    normalize_rewards = True

    # Each setting is a flag. `only_with` names what it needs in order to have an effect.
    noise_eps: NonNegative = setting(
        0.1,
        "Standard deviation of the exploration noise on actions, which lie in [-1, 1].",
        only_with=(STEPPING, Condition("random_eps below 1", lambda s: s.random_eps < 1)),
    )
    random_eps: Share = setting(
        0.0, "Probability of a uniformly random action in training.", only_with=STEPPING
    )
    target_noise: NonNegative = setting(
        0.2,
        "Standard deviation of the noise that smooths the target policy's action.",
        only_with=Condition("noise_clip above 0", lambda s: s.noise_clip > 0),
    )
    noise_clip: NonNegative = setting(
        0.5,
        "Largest size of the noise that smooths the target policy's action.",
        only_with=Condition("target_noise above 0", lambda s: s.target_noise > 0),
    )
    policy_delay: PositiveCount = setting(
        2, "Updates of the critics for each update of the actor and the target networks."
    )
    dataset: str | None = setting(
        None,
        "An episode file to learn from offline, as TD3+BC. Budgets in steps then count updates.",
        path=True,
    )
    bc_alpha: NonNegative = setting(
        2.5,
        "Weight of the normalized Q-value in TD3+BC's actor loss, beside the cloning error.",
        only_with=Condition("dataset", lambda s: s.dataset is not None),
    )

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        if self.dataset is not None:
            return [extend.OfflineStage(job, TD3BCLearner, self.dataset)]
        exploration = extend.GaussianNoise(self.noise_eps, self.random_eps)
        return [extend.OffPolicyStage(job, TD3Learner, exploration)]


@torch.no_grad()
def td3_target(
    actor: extend.Actor, critics: extend.Critics, batch: extend.Batch, settings: TD3
) -> Tensor:
    """Return the smoothed, clipped double-Q target of the target networks, shape [B]."""
    noise = (settings.target_noise * batch.noise()).clamp(-settings.noise_clip, settings.noise_clip)
    next_action = (actor(batch.next_obs) + noise).clamp(-1.0, 1.0)
    next_value = critics(batch.next_obs, next_action).amin(dim=0)
    return batch.bootstrap(next_value, settings.gamma)  # r + gamma (1 - terminated) next_value


def td3_actor_loss(critics: extend.Critics, obs: Tensor, action: Tensor) -> Tensor:
    """Return minus the first critic's mean value of the actor's actions."""
    return -critics.first(obs, action).mean()


class TD3Learner(extend.Learner):
    """An actor and two critics, each with a target network.

    The `kit` builds networks that fit the environment, and optimizers that average over the ranks.
    """

    def __init__(self, settings: TD3, kit: extend.Kit) -> None:
        self.settings = settings
        self.actor = kit.actor()
        self.critics = kit.critics(2)
        self.target_actor = extend.target_of(self.actor)
        self.target_critics = extend.target_of(self.critics)
        self.actor_optimizer = kit.optimizer(self.actor.parameters(), settings.actor_lr)
        self.critic_optimizer = kit.optimizer(self.critics.parameters(), settings.critic_lr)

    @extend.captured  # recorded and replayed for speed, with the same result
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Step the critics, and at every `policy_delay`-th update the actor and the targets."""
        settings = self.settings
        target = td3_target(self.target_actor, self.target_critics, batch, settings)
        values = self.critics(batch.obs, batch.action)  # [2, B]
        critic_loss = batch.mean_loss(values - target) / 2  # the mean of both critics' MSE
        self.critic_optimizer.minimize(critic_loss)
        metrics = {"loss/critic": critic_loss}

        if batch.every(settings.policy_delay):
            actor_loss = self.actor_loss(batch)
            self.actor_optimizer.minimize(actor_loss)
            extend.move_towards(self.target_actor, self.actor, settings.tau)
            extend.move_towards(self.target_critics, self.critics, settings.tau)
            metrics["loss/actor"] = actor_loss
        return metrics

    def actor_loss(self, batch: extend.Batch) -> Tensor:
        """Return the policy's loss, plus a cloning loss if the batch holds demonstrations."""
        action = self.actor(batch.obs)
        loss = td3_actor_loss(self.critics, batch.obs, action)
        return extend.with_cloning(loss, action, batch, self.value, self.settings)

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.critics.first(obs, action)


def td3_bc_loss(value: Tensor, action: Tensor, batch: extend.Batch, weight: float) -> Tensor:
    """Return the cloning error minus the weighted value (Fujimoto and Gu 2021, equation 3)."""
    return (action - batch.action).square().mean() - weight * value.mean()


def largest_weight(cloning_error: float, squared_slope: float, action_size: int) -> float:
    """Return the weight on Q at which the actor strays from the data as far as those vary.

    A critic knows an action's effect only as far as the data's actions vary in a state. On
    noise-free data its slope dQ/da is arbitrary, and the paper's weight would follow it.

    The loss is least at a distance of weight * action_size * slope / 2 from the data's mean action.
    This weight makes its square half of the mean squared `cloning_error`, whose other half is
    then the data's own variance.
    """
    return 2 / action_size * math.sqrt(cloning_error / 2 / max(squared_slope, 1e-30))


class TD3BCLearner(TD3Learner):
    """TD3 whose actor also imitates the actions of a dataset."""

    # Hindsight replaces goals. An action is worth imitating only for a goal that it led towards.
    sample_contents = extend.SampleContents(served_goal=True)

    def __init__(self, settings: TD3, kit: extend.Kit) -> None:
        super().__init__(settings, kit)
        self.mean_over_ranks = kit.mean_over_ranks

    def actor_loss(self, batch: extend.Batch) -> Tensor:
        obs = batch.obs if batch.served_obs is None else batch.served_obs
        action = self.actor(obs)
        value = self.value(obs, action)
        (slope,) = torch.autograd.grad(value.sum(), action, retain_graph=True)
        mean_size, mean_slope, error = (
            self.mean_over_ranks(each.mean().item())
            for each in (value.abs(), slope.square(), (action - batch.action).square())
        )
        weight = min(
            self.settings.bc_alpha / max(mean_size, 1e-8),
            largest_weight(error, mean_slope, action.shape[1]),
        )
        return td3_bc_loss(value, action, batch, weight)
