"""Builds networks and optimizers that fit the environment, the settings and the ranks."""

import math
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mpirl.engine.job import Job
from mpirl.errors import UsageError
from mpirl.nets.actor_critic import Actor, Critics, GaussianActor
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.nets.q_network import QNetwork
from mpirl.nets.stochastic import Categorical, Gaussian, StochasticActor
from mpirl.optim import MpiOptimizer
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.settings.networks import NetworkSettings

A = TypeVar("A", bound=Actor)


def make_normalizer(job: Job, *, standardize: bool = True) -> Normalizer:
    """Make the normalizer that the settings describe, for the job's observations."""
    rules, layout = InputRules.of(job.settings), job.env.layout
    if (rules.relative_goals or not rules.observe_achieved_goal) and not layout.goal_size:
        raise UsageError("relative_goals and observe_achieved_goal need an environment with goals")
    if not standardize:
        rules = replace(rules, normalize_observations=False)
    return Normalizer(layout, rules).to(job.device)


class Kit:
    """What a learner builds its networks and optimizers with.

    All ranks draw the first weights from the same generator, so they start alike.
    """

    def __init__(self, job: Job, *, image: tuple[int, ...] | None = None) -> None:
        """With the shape of an `image`, the networks take pixels, which are not standardized."""
        self.job, self.device, self.image = job, job.device, image
        self.action_size = job.env.actions.size
        self.rng = seeded_rng(job.settings.seed, SeedDomain.SHARED)
        self._settings = job.settings_as(NetworkSettings)
        self._hidden = [self._settings.hidden] * self._settings.layers

    @cached_property
    def normalizer(self) -> Normalizer:
        """What turns the environment's observations into the networks' inputs."""
        return make_normalizer(self.job, standardize=self.image is None)

    @cached_property
    def obs_size(self) -> int:
        """The number of values in a normalized observation."""
        return self.normalizer.size

    def resized(self, obs_size: int, action_size: int) -> "Kit":
        """Return a kit for networks of other inputs and actions, which shares this one's `rng`."""
        kit = copy(self)
        kit.normalizer, kit.obs_size, kit.action_size = self.normalizer, obs_size, action_size
        return kit

    def actor(self) -> Actor:
        """Make a deterministic actor, which maps observations to actions in [-1, 1]."""
        self.job.require_actions(discrete=False)
        return self.actor_of(Actor)

    def gaussian_actor(self) -> GaussianActor:
        """Make SAC's actor: a Gaussian whose samples are squashed into [-1, 1]."""
        self.job.require_actions(discrete=False)
        return self.actor_of(GaussianActor)

    def stochastic_actor(self) -> StochasticActor:
        """Make PPO's actor: a categorical distribution, or for continuous actions a Gaussian."""
        return self.actor_of(Categorical) if self.job.is_discrete else self.actor_of(Gaussian)

    def q_network(self, *, dueling: bool = False) -> QNetwork:
        """Make DQN's network, which gives a value for each discrete action."""
        self.job.require_actions(discrete=True)
        return self.actor_of(QNetwork, dueling=dueling, image=self.image)

    def actor_of(self, kind: type[A], **options: Any) -> A:
        """Make an actor of a given class, with the sizes that the settings ask for."""
        sizes = [self.obs_size, *self._hidden, self.action_size]
        return kind(sizes, self.rng, **options).to(self.device)

    def critics(self, count: int, *, of_actions: bool = True) -> Critics:
        """Make `count` critics Q(obs, action), or without `of_actions` value functions V(obs)."""
        inputs = self.obs_size + (self.action_size if of_actions else 0)
        return Critics([inputs, *self._hidden], count, self.rng).to(self.device)

    def network(self, inputs: int, outputs: int) -> MLP:
        """Make a plain MLP with the hidden layers that the settings ask for."""
        return MLP([inputs, *self._hidden, outputs], rng=self.rng).to(self.device)

    def optimizer(
        self, parameters: Iterable[Tensor], lr: float, *, decay: bool = True, **options: Any
    ) -> MpiOptimizer:
        """Make an Adam that averages over all workers. With `decay`, --weight_decay applies."""
        return MpiOptimizer(
            parameters,
            lr,
            grad_clip=self._settings.grad_clip or math.inf,  # so that the norm is always logged
            weight=len(self.job.hosted),
            weight_decay=self._settings.weight_decay if decay else 0.0,
            decoupled_weight_decay=self._settings.decoupled_weight_decay,
            comm=self.job.world,
            **options,
        )

    def mean_over_ranks(self, value: float) -> float:
        """Turn a mean over this rank's rows of a batch into that over all rows. Collective."""
        return self.job.mean_over_workers(np.array([value])).item()
