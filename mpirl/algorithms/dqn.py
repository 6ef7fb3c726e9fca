"""Deep Q-networks (Mnih et al. 2015), also from demonstrations (Hester et al. 2018)."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Batch, Kit, Learner, Metrics
from mpirl.algorithms.off_policy import OffPolicyStage
from mpirl.algorithms.offline.stages import UpdateStage
from mpirl.algorithms.stage import Stage
from mpirl.envs.images import image_shape
from mpirl.errors import UsageError
from mpirl.nets.actor_critic import move_towards, target_of
from mpirl.nets.q_network import QNetwork
from mpirl.rollout.exploration import EpsilonGreedy
from mpirl.settings import (
    Condition,
    Count,
    NonNegative,
    Positive,
    PositiveCount,
    PositiveShare,
    Share,
    setting,
)
from mpirl.settings.conditions import EnvCondition
from mpirl.settings.replay import ReplaySettings

# The convolutional encoder scales pixels by itself.
_NO_PIXELS = EnvCondition(
    "network=mlp, or observations that are no image",
    lambda job: job.settings.network == "mlp" or image_shape(job.env.layout) is None,
)
_STANDARDIZING = dict.fromkeys(("normalize_observations", "norm_eps", "norm_clip"), _NO_PIXELS)
_LAGGING = Condition("a target network that lags", lambda s: s.target_interval > 1 or s.tau < 1)


@dataclass(frozen=True, kw_only=True)
class DQN(ReplaySettings, only_with=_STANDARDIZING):
    """Double, dueling Q-learning, for discrete actions."""

    env = "CartPole-v1"
    batch_size = 64
    buffer_size = 100_000
    hidden = 128
    updates_per_step = 0.5
    critic_lr: Positive = 5e-4
    tau: PositiveShare = 1.0
    target_interval: PositiveCount = setting(200, "Updates between moves of the target.")
    double_q: bool = setting(
        True, "The online network picks the action that the target rates.", only_with=_LAGGING
    )
    dueling: bool = setting(True, "Learn the state's value and the actions' advantages.")
    network: Literal["auto", "mlp", "cnn"] = setting(
        "auto", "auto: cnn if an observation is one uint8 image, or a stack of them."
    )
    exploration_steps: Count = setting(
        10_000,
        "Steps in which epsilon falls from 1.",
        total="total_exploration_steps",
        only_with=Condition("exploration_final_eps below 1", lambda s: s.exploration_final_eps < 1),
    )
    exploration_final_eps: Share = setting(0.02, "Chance of a uniform action after those.")

    def stages(self, job: Job) -> list[Stage]:
        def epsilon() -> float:
            left = max(1 - (stage.done + 1) / max(self.exploration_steps, 1), 0)
            return self.exploration_final_eps + (1 - self.exploration_final_eps) * left

        job.require_actions(discrete=True)
        image = None if self.network == "mlp" else image_shape(job.env.layout)
        if self.network == "cnn" and image is None:
            raise UsageError(
                "network=cnn needs observations that are one uint8 array of 2 to 4 axes"
            )
        stage = OffPolicyStage(
            job,
            lambda settings, kit: self.learner(kit, image),
            EpsilonGreedy(epsilon),
            images=image is not None,
        )
        return [stage]

    def learner(self, kit: Kit, image: tuple[int, ...] | None) -> Learner:
        return DQNLearner(self, kit, image)


@dataclass(frozen=True, kw_only=True)
class DQfD(DQN):
    """Deep Q-learning from demonstrations, which demo_file names."""

    start_steps = 0
    exploration_steps = 0
    exploration_final_eps = 0.01
    n_step = 10
    weight_decay = 2e-5
    prioritized_replay = True
    prioritized_replay_alpha = 0.4
    prioritized_replay_beta0 = 0.6
    pretrain_updates: PositiveCount = setting(3000, "Updates on the demonstrations alone.")
    margin: NonNegative = setting(
        0.8,
        "By which a demonstrated action is to lead the others.",
        only_with=Condition("margin_weight above 0", lambda s: s.margin_weight > 0),
    )
    margin_weight: NonNegative = setting(1.0, "Weight of that loss.")
    n_step_weight: NonNegative = setting(
        1.0,
        "Weight of the n-step loss, beside the 1-step one.",
        only_with=Condition("n_step above 1", lambda s: s.n_step > 1),
    )

    def stages(self, job: Job) -> list[Stage]:
        if self.demo_file is None:
            raise UsageError("dqfd needs --demo_file; mpirl collect records one")
        (acting,) = super().stages(job)
        assert isinstance(acting, OffPolicyStage)
        return [UpdateStage.before(acting, "pretrain", self.pretrain_updates), acting]

    def learner(self, kit: Kit, image: tuple[int, ...] | None) -> Learner:
        return DQfDLearner(self, kit, image)


def huber(error: Tensor) -> Tensor:
    size = error.abs()
    inner = size.clamp(max=1.0)
    return inner * (size - 0.5 * inner)


@torch.no_grad()
def dqn_target(online: QNetwork, target: QNetwork, batch: Batch, settings: DQN) -> Tensor:
    values = target.values(batch.next_obs)
    best = (values * online(batch.next_obs)).sum(dim=-1) if settings.double_q else values.amax(-1)
    return batch.bootstrap(best, settings.gamma)


def margin_loss(values: Tensor, action: Tensor, margin: float) -> Tensor:
    """max_a [Q(s, a) + margin (a is not the expert's)] - Q(s, a_E), shape [B]."""
    return (values + margin * (1 - action)).amax(dim=-1) - (values * action).sum(dim=-1)


class DQNLearner(Learner):
    actor: QNetwork

    def __init__(self, settings: DQN, kit: Kit, image: tuple[int, ...] | None) -> None:
        self.settings = settings
        self.actor = kit.actor_of(QNetwork, dueling=settings.dueling, image=image)
        self.target = target_of(self.actor)
        self.optimizer = kit.optimizer(self.actor.parameters(), settings.critic_lr)

    def update(self, batch: Batch) -> Metrics:
        losses = self.losses(self.actor.values(batch.obs), batch)
        first, *others = losses.values()
        self.optimizer.minimize(sum(others, first))
        if self._target_is_due(batch):
            move_towards(self.target, self.actor, self.settings.tau)
        return losses

    def losses(self, values: Tensor, batch: Batch) -> Metrics:
        return {"loss/critic": self.td_loss(values, batch)}

    def td_loss(self, values: Tensor, batch: Batch) -> Tensor:
        target = dqn_target(self.actor, self.target, batch, self.settings)
        return batch.mean_loss((values * batch.action).sum(dim=-1) - target, huber)

    def branch(self, batch: Batch) -> bool | None:
        """A tape cannot repeat a convolution's backward pass."""
        return None if self.actor.image else self._target_is_due(batch)

    def value(self, obs: Tensor, action: Tensor) -> Tensor:
        return (self.actor.values(obs) * action).sum(dim=-1)

    def _target_is_due(self, batch: Batch) -> bool:
        return batch.number % self.settings.target_interval == 0


class DQfDLearner(DQNLearner):
    settings: DQfD
    takes_both_returns = True

    def losses(self, values: Tensor, batch: Batch) -> Metrics:
        settings, losses = self.settings, super().losses(values, batch)
        if batch.ahead is not None:
            losses["loss/n_step"] = settings.n_step_weight * self.td_loss(values, batch.ahead)
        assert batch.demo is not None
        shortfall = batch.demo * margin_loss(values, batch.action, settings.margin)
        return losses | {"loss/margin": settings.margin_weight * batch.mean(shortfall)}
