"""What an off-policy algorithm writes: networks from a `Kit`, and an update from a `Batch`."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.job import Job
from mpirl.nets.actor_critic import Actor, Critics, GaussianActor
from mpirl.nets.kernels.tape import taped
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import Normalizer
from mpirl.nets.recall import Recall
from mpirl.optim import MpiOptimizer
from mpirl.rollout.exploration import Streams
from mpirl.rollout.streams import Purpose, stream
from mpirl.settings.networks import NetworkSettings
from mpirl.state import Stateful, is_state

Metrics = dict[str, Tensor]
A = TypeVar("A", bound=Actor)


@dataclass(frozen=True)
class Batch:
    """The minibatches of a rank's workers, stacked. Observations are normalized."""

    obs: Tensor  # [B, inputs]
    action: Tensor  # [B, actions], in [-1, 1]
    reward: Tensor  # [B], or [rewards, B] where each reward has a critic
    next_obs: Tensor  # [B, inputs]
    terminated: Tensor  # [B], bool; false at a time limit, which does not end the task
    number: int = 1  # of this update, from 1, equal on all ranks
    reward_unit: float = 1.0  # what scaling made of a reward of 1
    sparse: bool = False  # whether every reward so far, on any rank, was -1 or 0
    streams: Streams = ()
    demo: Tensor | None = None  # [B], 1 for a demonstration and else 0
    weight: Tensor | None = None  # [B], which undoes the bias of prioritized replay
    discount: Tensor | None = None  # [B], gamma^(k-1) where `reward` sums k steps
    between_obs: Tensor | None = None  # [B, n - 1, inputs], the states that those steps pass
    between_discount: Tensor | None = None  # [B, n - 1]: gamma^i for the i-th, and 0 from the k-th
    shown_obs: Tensor | None = None  # `obs`, with a goal that `action` was for or led up to
    ahead: "Batch | None" = None  # its n-step form, for a learner that takes both
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # from `Learner.prepare`
    errors: list[Tensor] = field(default_factory=list)  # the first sets the priorities

    def mean(self, losses: Tensor) -> Tensor:
        """The weighted mean over the rows of [B], or the sum of such means over [critics, B]."""
        return (losses if self.weight is None else losses * self.weight).sum() / len(self.obs)

    def mean_loss(self, error: Tensor, loss: Callable[[Tensor], Tensor] = torch.square) -> Tensor:
        """That `mean` of the `loss` of TD errors, which become the rows' priorities."""
        if self.weight is not None:
            sizes = error.detach().abs().view(-1, len(self.obs))
            self.errors.append(sizes.sum(dim=0) / len(sizes))
        return self.mean(loss(error))

    def noise(self, like: Tensor | None = None) -> Tensor:
        """Fresh standard normal noise, by default shaped like `action`, from each row's worker."""
        noise = np.empty((self.action if like is None else like).shape, np.float32)
        for rng, rows in zip(self.streams, np.split(noise, len(self.streams)), strict=True):
            taped(rng.standard_normal, None, np.float32, rows)
        return torch.from_numpy(noise).to(self.action.device)

    def bootstrap(self, next_value: Tensor, gamma: float) -> Tensor:
        """The target r + gamma (1 - terminated) next_value, shaped like `reward`."""
        if next_value.shape != self.reward.shape:
            raise ValueError(f"next_value has shape {tuple(next_value.shape)}, not [B]")
        if self.discount is not None:
            next_value = next_value * self.discount
        return self.reward.add(next_value.masked_fill(self.terminated, 0.0), alpha=gamma)


class Kit:
    """Makes networks and optimizers that fit the environment, the settings and the ranks."""

    normalizer: Normalizer  # of an off-policy learner's observations

    def __init__(self, job: Job, settings: NetworkSettings, obs_size: int) -> None:
        self._job, self._settings, self.device = job, settings, job.device
        self.obs_size, self.action_size = obs_size, job.env.actions.size
        self._hidden = [settings.hidden] * settings.layers
        self.rng = stream(job.settings.seed, Purpose.SHARED)  # so all ranks start alike

    def resized(self, obs_size: int, action_size: int) -> "Kit":
        """For networks of other inputs and actions. It draws from the same stream."""
        kit = copy(self)
        kit.obs_size, kit.action_size = obs_size, action_size
        return kit

    def actor(self) -> Actor:
        self._job.require_actions(discrete=False)
        return self.actor_of(Actor)

    def gaussian_actor(self) -> GaussianActor:
        self._job.require_actions(discrete=False)
        return self.actor_of(GaussianActor)

    def actor_of(self, kind: type[A], **options: Any) -> A:
        sizes = [self.obs_size, *self._hidden, self.action_size]
        return kind(sizes, self.rng, **options).to(self.device)

    def critics(self, count: int, *, of_actions: bool = True) -> Critics:
        inputs = self.obs_size + (self.action_size if of_actions else 0)
        return Critics([inputs, *self._hidden], count, self.rng).to(self.device)

    def network(self, inputs: int, outputs: int) -> MLP:
        return MLP([inputs, *self._hidden, outputs], rng=self.rng).to(self.device)

    def optimizer(
        self, parameters: Iterable[Tensor], lr: float, *, decay: bool = True, **options: Any
    ) -> MpiOptimizer:
        return MpiOptimizer(
            parameters,
            lr,
            grad_clip=self._settings.grad_clip or math.inf,  # so that the norm is always logged
            weight=len(self._job.hosted),
            weight_decay=self._settings.weight_decay if decay else 0.0,
            comm=self._job.world,
            **options,
        )


class Learner(Stateful, ABC):
    """Checkpoints hold each attribute that is a number, an array, or networks and optimizers."""

    actor: Actor
    takes_both_returns: ClassVar[bool] = False  # 1-step batches, with the n-step ones as `ahead`
    takes_three_states = False  # then `prepare` gets `third_obs`, the state after `next_obs`
    takes_states_between: ClassVar[bool] = False  # then n-step batches have `between_obs`
    imitates_every_row: ClassVar[bool] = False  # then hindsight batches have `shown_obs`
    kept_info: tuple[str, ...] = ()  # numbers in `info` that `prepare` gets

    @abstractmethod
    def update(self, batch: Batch) -> Metrics:
        """Take one step, and return scalars to log. Collective: all ranks must step alike."""

    def observe(self, obs: np.ndarray) -> None:
        """Learn statistics of its own from raw new observations. Collective."""

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The `extras` of many batches, from the sampled columns. All are [batches, B, width]."""
        return {}

    def branch(self, batch: Batch) -> Hashable:
        """A value that is equal for updates that run the same operations, so that a tape can
        replay them. None, for an update that reads a tensor's value or keeps state in Python.
        """
        return None

    def value(self, obs: Tensor, action: Tensor) -> Tensor | None:
        """Q(obs, action), shape [B], which is logged as `test/mean_Q`."""
        return None

    def recall(self) -> Recall | None:
        """What the policy remembers between steps."""
        return None

    def tested_actor(self) -> Actor:
        """The actor that is evaluated and saved."""
        return self.actor

    def saved_names(self) -> tuple[str, ...]:
        return tuple(name for name, part in vars(self).items() if is_state(part))


def critic_loss(values: Tensor, target: Tensor, batch: Batch) -> Tensor:
    """Half the mean squared error of each critic, summed. `values` is [critics, B]."""
    return batch.mean_loss(values - target) / 2
