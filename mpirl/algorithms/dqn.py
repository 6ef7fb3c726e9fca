"""Deep Q-networks (Mnih et al. 2015), with double Q-learning and a dueling head."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from mpirl import extend
from mpirl.extend import Condition, Count, PositiveCount, Share, setting


@dataclass(frozen=True, kw_only=True)
class DQN(extend.ReplaySettings, without=("actor_network", "critic_network")):
    """Double, dueling Q-learning, for discrete actions."""

    env = "CartPole-v1"
    batch_size = 64
    buffer_size = 100_000
    hidden = 128
    updates_per_step = 0.5
    critic_lr: float = 5e-4
    tau: float = 1.0
    normalize_rewards = True
    # Random actions that change in every step cancel out, and a rare reward must travel far back.
    noise_repeat = 8
    n_step = 5

    # Each setting is a flag. `only_with` names what it needs in order to have an effect.
    target_interval: PositiveCount = setting(200, "Updates between moves of the target network.")
    double_q: bool = setting(
        True,
        "Double Q-learning: the online network picks the action that the target network rates.",
        only_with=Condition(
            "a target network that lags", lambda s: s.target_interval > 1 or s.tau < 1
        ),
    )
    dueling: bool = setting(
        True, "A dueling head: learn the state's value and the actions' advantages apart."
    )
    network: str | Callable[..., nn.Module] = setting(
        "auto",
        "The Q-network: auto (an MLP), layer_norm or module:factory, each behind convolutions for "
        "any image. mlp is an MLP without them, and cnn is one with them.",
    )
    exploration_steps: Count = setting(
        10_000,
        "Steps in which epsilon, the probability of a random action, falls from 1.",
        total="total_exploration_steps",
        only_with=Condition("exploration_final_eps below 1", lambda s: s.exploration_final_eps < 1),
    )
    exploration_final_eps: Share = setting(
        0.02, "Probability of a uniformly random action once exploration_steps have passed."
    )

    @classmethod
    def encoder_for(cls, encoder: Any, network: Any) -> Any:
        return (
            "flat"
            if (encoder, network) == ("auto", "mlp")
            else super().encoder_for(encoder, network)
        )

    def stages(self, job: extend.Job) -> list[extend.Stage]:
        return [self.q_learning_stage(job, DQNLearner)]

    def q_learning_stage(
        self, job: extend.Job, learner: type["DQNLearner"]
    ) -> extend.OffPolicyStage:
        """Return the stage in which `learner` acts epsilon-greedily and learns."""

        def epsilon() -> float:
            remaining = max(1 - (stage.done + 1) / max(self.exploration_steps, 1), 0)
            return self.exploration_final_eps + (1 - self.exploration_final_eps) * remaining

        stage = extend.OffPolicyStage(job, learner, extend.EpsilonGreedy(epsilon))
        return stage


def huber(error: Tensor) -> Tensor:
    """Return half the square of errors up to 1, and beyond that a line of slope 1."""
    size = error.abs()
    inner = size.clamp(max=1.0)
    return inner * (size - 0.5 * inner)


@torch.no_grad()
def dqn_target(
    online: extend.QNetwork, target: extend.QNetwork, batch: extend.Batch, settings: DQN
) -> Tensor:
    """Return r + gamma Q'(s', a'), shape [B], for the best next action a'."""
    values = target.values(batch.next_obs)  # [B, actions]
    if settings.double_q:
        best_action = online(batch.next_obs)  # one-hot
        next_value = (values * best_action).sum(dim=-1)
    else:
        next_value = values.amax(dim=-1)
    return batch.bootstrap(next_value, settings.gamma)


class DQNLearner(extend.Learner):
    """A Q-network and its target. The network is the actor too: it takes the best action."""

    actor: extend.QNetwork

    def __init__(self, settings: DQN, kit: extend.Kit) -> None:
        self.settings = settings
        self.actor = kit.q_network(dueling=settings.dueling)
        self.target = extend.target_of(self.actor)
        self.optimizer = kit.optimizer(self.actor.parameters(), settings.critic_lr)

    @extend.captured  # recorded and replayed for speed, with the same result
    def update(self, batch: extend.Batch) -> extend.Metrics:
        """Step the Q-network, and at every `target_interval`-th update move the target."""
        loss = self.td_loss(self.actor.values(batch.obs), batch)
        self.optimizer.minimize(loss)
        self.move_target_if_due(batch)
        return {"loss/critic": loss}

    def td_loss(self, values: Tensor, batch: extend.Batch) -> Tensor:
        """Return the mean Huber loss of the taken actions among `values` [B, actions]."""
        target = dqn_target(self.actor, self.target, batch, self.settings)
        return batch.mean_loss((values * batch.action).sum(dim=-1) - target, huber)

    def move_target_if_due(self, batch: extend.Batch) -> None:
        """Move the target network the fraction `tau` of the way; at 1, that is a copy."""
        if batch.every(self.settings.target_interval):
            extend.move_towards(self.target, self.actor, self.settings.tau)

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return (self.actor.values(obs) * action).sum(dim=-1)
