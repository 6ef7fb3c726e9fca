"""Builds networks and optimizers that fit the environment, the settings and the ranks."""

import math
from collections.abc import Iterable
from copy import copy
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mpirl.engine.global_rngs import seeded_global_rngs
from mpirl.engine.inputs import agent_views, make_encoder, make_normalizer
from mpirl.engine.job import Job
from mpirl.envs.actions import ActionChoice
from mpirl.errors import UsageError
from mpirl.nets.actor_critic import Actor, Critics, GaussianActor
from mpirl.nets.assembly import assemble_actor
from mpirl.nets.choices import DiscreteActor
from mpirl.nets.encoders import EncodedNetwork, Encoder
from mpirl.nets.factories import CustomNetwork, NetworkFactory
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import Normalizer
from mpirl.nets.q_network import QNetwork
from mpirl.nets.stochastic import Categorical, Gaussian, StochasticActor
from mpirl.optim import MpiOptimizer
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.settings.networks import (
    BATCH_NORM,
    ENCODING_NAMES,
    LAYER_NORM,
    MLP_NAMES,
    ArchitectureSettings,
    NetworkSettings,
    NetworkSource,
)
from mpirl.settings.on_policy import OnPolicySettings

A = TypeVar("A", bound=Actor)


def choice_options(job: Job) -> dict[str, Any]:
    """Return the options that fit a `DiscreteActor` to a task's action parts and its mask."""
    actions, mask, options = job.env.actions, job.env.layout.mask, dict[str, Any]()
    if isinstance(actions, ActionChoice) and actions.shape:
        options["counts"] = list(actions.counts)
    return options if mask is None else options | {"mask_start": mask.start}


class Kit:
    """A factory of the actors, critics and optimizers of a learner, sized for the environment.

    All ranks draw the first weights from the same generator, so they start alike. Actors and
    critics get the network that the settings name. In its place, a learner may pass as `network` a
    `factory(inputs, outputs)` that returns a torch module from [B, inputs] to [B, outputs].
    """

    def __init__(self, job: Job) -> None:
        """Set up the factory of networks and optimizers for a run's environment and settings."""
        self.job, self.device = job, job.device
        self.action_size = job.env.actions.size
        self.rng = seeded_rng(job.settings.seed, SeedDomain.SHARED)
        self._settings = job.settings_as(NetworkSettings)
        self._hidden = self._settings.hidden_sizes
        self._of_critics: set[Tensor] = set()  # the weights of critics behind an encoder
        self._used_settings: set[str] = set()  # the names of those that have chosen a network

    @cached_property
    def normalizer(self) -> Normalizer:
        """The module that turns the environment's observations into the networks' inputs."""
        return make_normalizer(self.job)

    @cached_property
    def encoder(self) -> Encoder | None:
        """The module in front of the actors' and critics' networks, if observations need one."""
        return make_encoder(self.job, self.normalizer, self.rng)

    @cached_property
    def obs_size(self) -> int:
        """The number of values in a normalized observation."""
        return self.normalizer.size

    def resized(self, obs_size: int, action_size: int) -> "Kit":
        """Return a copy of this network factory for other observation and action sizes.

        The copy shares this one's `rng`, and has no encoder.
        """
        kit = copy(self)
        kit.normalizer, kit.obs_size, kit.action_size = self.normalizer, obs_size, action_size
        kit.encoder = None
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
        """Make PPO's actor: a categorical distribution, or for continuous actions a Gaussian.

        For a PettingZoo team, one network acts for every agent.
        """
        kind = Categorical if self.job.is_discrete else Gaussian
        views = agent_views(self.job)
        if len({*map(len, views)}) > 1:
            sizes = dict(zip(self.job.env.actions.agents, map(len, views), strict=True))
            raise UsageError(
                f"agents that share weights need observations of the same size, not {sizes}: "
                "pad them, or use maddpg"
            )
        if views and self.encoder is not None:
            raise UsageError("a team's agents have no encoder and no memory: give --encoder=flat")
        actor = self.actor_of(kind, network=network, shared_by=views)
        if isinstance(actor, Gaussian) and isinstance(self._settings, OnPolicySettings):
            actor.log_std.detach().fill_(math.log(self._settings.initial_std))
        return actor

    def q_network(self, *, dueling: bool = False, network: NetworkSource | None = None) -> QNetwork:
        """Make DQN's network, which gives a value for each discrete action."""
        self.job.require_actions(discrete=True)
        return self.actor_of(QNetwork, network=network, dueling=dueling)

    def actor_of(self, kind: type[A], *, network: NetworkSource | None = None, **options: Any) -> A:
        """Make an actor of a given class, which is `Actor` or a subclass of it."""
        factory = self._factory(network, "actor_network")
        hidden = self._hidden if factory is None else []
        if issubclass(kind, DiscreteActor):
            options |= choice_options(self.job)
        options |= {
            "encoder": self.encoder,
            "make_network": factory and partial(self._build, factory),
        }
        sizes = [self.obs_size, *hidden, self.action_size]
        return assemble_actor(kind, sizes, self.rng, **options).to(self.device)

    def critics(
        self,
        count: int,
        *,
        of_actions: bool = True,
        outputs: int | None = None,
        network: NetworkSource | None = None,
        own_encoder: bool = False,
    ) -> Critics:
        """Make `count` critics Q(obs, action), or without `of_actions` value functions V(obs).

        Their values have the shape [count, B], or with `outputs` [count, B, outputs]. They share
        the actor's encoder, unless they are to have their `own_encoder`. Off-policy, their loss
        alone trains it.
        """
        encoder = make_encoder(self.job, self.normalizer, self.rng) if own_encoder else self.encoder
        features = encoder.size if encoder else self.obs_size
        inputs = features + self.action_size if of_actions else features
        factory = self._factory(network, "critic_network")
        hidden = self._hidden if factory is None else []
        critics = Critics([inputs, *hidden], count, self.rng, outputs)
        if factory is not None:
            critics.use_network(self._build(factory, inputs, outputs or 1, count))
        if encoder is not None:
            encoder.learns_from_critics = not isinstance(self._settings, OnPolicySettings)
            self._of_critics.update(critics.parameters())
            critics.add_module("mlp", EncodedNetwork(critics.mlp, encoder, is_actor=False))
        return critics.to(self.device)

    def network(self, inputs: int, outputs: int) -> MLP:
        """Make a plain MLP with the hidden layers that the settings ask for."""
        return MLP([inputs, *self._hidden, outputs], rng=self.rng).to(self.device)

    def optimizer(
        self, parameters: Iterable[Tensor], lr: float, *, decay: bool = True, **options: Any
    ) -> MpiOptimizer:
        """Make an Adam that averages over all workers. With `decay`, --weight_decay applies."""
        weights, encoder = list(parameters), vars(self).get("encoder")
        if encoder and encoder.learns_from_critics and not self._of_critics & {*weights}:
            # An actor lists the encoder's weights too, although it passes them no gradient.
            borrowed = {*encoder.parameters()}
            weights = [each for each in weights if each not in borrowed] or weights
        return MpiOptimizer(
            weights,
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
        if "encoder" not in vars(self) and self.encoder is not None:
            raise UsageError(
                f"the learner of {self._settings.alg} builds its networks itself, so they get no "
                "encoder for images and no memory: give --encoder=flat, or use the kit's networks"
            )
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
        if source in ENCODING_NAMES and source != getattr(settings, "network", None):
            raise UsageError(
                f"{source} is for the actor and the critics alike: give it as --network"
            )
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

    def _build(
        self, factory: NetworkFactory, inputs: int, outputs: int, members: int = 1
    ) -> CustomNetwork:
        """Build an ensemble of custom networks, seeded from `rng`."""
        with seeded_global_rngs(self.job, int(self.rng.integers(2**63))):
            return factory.build(inputs, outputs, members)
