"""Builds networks and optimizers that fit the environment, the settings and the ranks."""

import math
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mpirl.engine.global_rngs import seeded_global_rngs
from mpirl.engine.job import Job
from mpirl.errors import UsageError
from mpirl.nets.actor_critic import Actor, Critics, GaussianActor
from mpirl.nets.factories import CustomNetwork, NetworkFactory
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import InputRules, Normalizer
from mpirl.nets.q_network import QNetwork
from mpirl.nets.stochastic import Categorical, Gaussian, StochasticActor
from mpirl.optim import MpiOptimizer
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.settings.networks import (
    BATCH_NORM,
    LAYER_NORM,
    MLP_NAMES,
    ArchitectureSettings,
    NetworkSettings,
    NetworkSource,
)

A = TypeVar("A", bound=Actor)


def make_normalizer(job: Job, *, standardize: bool = True) -> Normalizer:
    """Make the observation normalizer that the run's settings describe."""
    rules, layout = InputRules.of(job.settings), job.env.layout
    if (rules.relative_goals or not rules.observe_achieved_goal) and not layout.goal_size:
        raise UsageError("relative_goals and observe_achieved_goal need an environment with goals")
    if not standardize:
        rules = replace(rules, normalize_observations=False)
    return Normalizer(layout, rules).to(job.device)


class Kit:
    """A factory of the actors, critics and optimizers of a learner, sized for the environment.

    All ranks draw the first weights from the same generator, so they start alike. Actors and
    critics get the network that the settings name. In its place, a learner may pass as `network` a
    `factory(inputs, outputs)` that returns a torch module from [B, inputs] to [B, outputs].
    """

    def __init__(self, job: Job, *, image: tuple[int, ...] | None = None) -> None:
        """Set up the factory of networks and optimizers for a run's environment and settings.

        With the shape of an `image`, the networks take pixels, which are not standardized.
        """
        self.job, self.device, self.image = job, job.device, image
        self.action_size = job.env.actions.size
        self.rng = seeded_rng(job.settings.seed, SeedDomain.SHARED)
        self._settings = job.settings_as(NetworkSettings)
        self._hidden = self._settings.hidden_sizes
        self._used_settings: set[str] = set()  # the names of those that have chosen a network

    @cached_property
    def normalizer(self) -> Normalizer:
        """The module that turns the environment's observations into the networks' inputs."""
        return make_normalizer(self.job, standardize=self.image is None)

    @cached_property
    def obs_size(self) -> int:
        """The number of values in a normalized observation."""
        return self.normalizer.size

    def resized(self, obs_size: int, action_size: int) -> "Kit":
        """Return a copy of this network factory for other observation and action sizes.

        The copy shares this one's `rng`.
        """
        kit = copy(self)
        kit.normalizer, kit.obs_size, kit.action_size = self.normalizer, obs_size, action_size
        return kit

    def actor(self, *, network: NetworkSource | None = None) -> Actor:
        """Make a deterministic actor, which maps observations to actions in [-1, 1]."""
        self.job.require_actions(discrete=False)
        return self.actor_of(Actor, network=network)

    def gaussian_actor(self, *, network: NetworkSource | None = None) -> GaussianActor:
        """Make SAC's actor: a Gaussian whose samples are squashed into [-1, 1]."""
        self.job.require_actions(discrete=False)
        return self.actor_of(GaussianActor, network=network)

    def stochastic_actor(self, *, network: NetworkSource | None = None) -> StochasticActor:
        """Make PPO's actor: a categorical distribution, or for continuous actions a Gaussian."""
        if self.job.is_discrete:
            return self.actor_of(Categorical, network=network)
        return self.actor_of(Gaussian, network=network)

    def q_network(self, *, dueling: bool = False, network: NetworkSource | None = None) -> QNetwork:
        """Make DQN's network, which gives a value for each discrete action."""
        self.job.require_actions(discrete=True)
        return self.actor_of(QNetwork, network=network, dueling=dueling, image=self.image)

    def actor_of(self, kind: type[A], *, network: NetworkSource | None = None, **options: Any) -> A:
        """Make an actor of a given class, which is `Actor` or a subclass of it."""
        factory = self._factory(network, "actor_network")
        hidden = self._hidden if factory is None else []
        actor = kind([self.obs_size, *hidden, self.action_size], self.rng, **options)
        if factory is not None:
            actor.use_network(self._build(factory, actor.mlp))
        return actor.to(self.device)

    def critics(
        self,
        count: int,
        *,
        of_actions: bool = True,
        outputs: int | None = None,
        network: NetworkSource | None = None,
    ) -> Critics:
        """Make `count` critics Q(obs, action), or without `of_actions` value functions V(obs).

        Their values have the shape [count, B], or with `outputs` [count, B, outputs].
        """
        inputs = self.obs_size + self.action_size if of_actions else self.obs_size
        factory = self._factory(network, "critic_network")
        hidden = self._hidden if factory is None else []
        critics = Critics([inputs, *hidden], count, self.rng, outputs)
        if factory is not None:
            critics.use_network(self._build(factory, critics.mlp))
        return critics.to(self.device)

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

    def require_networks_used(self) -> None:
        """Refuse a flag such as --network if the algorithm built no network from it."""
        if not isinstance(self._settings, ArchitectureSettings):
            return
        for role in ("actor_network", "critic_network"):
            name = "network" if getattr(self._settings, role) is None else role
            if getattr(self._settings, name) not in MLP_NAMES and name not in self._used_settings:
                raise UsageError(
                    f"{name} has no effect, since the learner of {self._settings.alg} "
                    "chooses that network itself"
                )

    def _factory(self, given: NetworkSource | None, role: str) -> NetworkFactory | None:
        """Return the function that builds an actor's or a critic's network.

        That is the one which the learner has `given`, or else that of the setting `role`. None
        stands for the built-in MLP.
        """
        if callable(given):
            return NetworkFactory.unnamed(given, {})
        settings, source, kwargs = self._settings, given or "mlp", {}
        if given is None and isinstance(settings, ArchitectureSettings):
            setting = "network" if getattr(settings, role) is None else role
            self._used_settings.add(setting)
            source, kwargs = getattr(settings, setting), settings.network_kwargs
        if source == "cnn" and self.image is None:
            raise UsageError("network=cnn is for dqn, on observations that are one uint8 image")
        if source in MLP_NAMES:
            return None
        if source == BATCH_NORM and role != "critic_network":
            raise UsageError(f"{BATCH_NORM} is for critics alone: give it as --critic_network")
        if source in (LAYER_NORM, BATCH_NORM):
            return NetworkFactory.named(source, {"hidden": self._hidden} | kwargs)
        factory = NetworkFactory.named(source, kwargs)
        note = f"the network {factory.name} gets network_kwargs, and not hidden and layers"
        if note not in self.job.notes:
            self.job.notes.append(note)
        return factory

    def _build(self, factory: NetworkFactory, replaced: MLP) -> CustomNetwork:
        """Build custom networks to replace an MLP ensemble of the same shape, seeded from `rng`."""
        with seeded_global_rngs(self.job, int(self.rng.integers(2**63))):
            return factory.build(replaced.sizes[0], replaced.sizes[-1], len(replaced.flat))
