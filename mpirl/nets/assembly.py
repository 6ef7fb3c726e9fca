"""Puts an actor together from its encoder, network and head, for a new run or a policy file."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from mpirl.nets.actor_critic import Actor
from mpirl.nets.encoders import EncodedNetwork, Encoder
from mpirl.nets.factories import CustomNetwork
from mpirl.nets.mlp import MLP
from mpirl.nets.per_agent import PerAgent

A = TypeVar("A", bound=Actor)


def assemble_actor(
    kind: type[A],
    sizes: Sequence[int],
    rng: np.random.Generator | None = None,
    *,
    make_network: Callable[[int, int], CustomNetwork] | None = None,
    encoder: Encoder | None = None,
    shared_by: Sequence[Sequence[int]] = (),
    **options: Any,
) -> A:
    """Make an actor of the class `kind`, which gets `sizes`, `rng` and the `options`.

    `make_network(inputs, outputs)` replaces its MLP, and an `encoder` goes in front of that. With
    `shared_by`, the views of a team's agents, one network acts for each of them.
    """
    inputs, *others = sizes
    actor = kind([encoder.size if encoder else inputs, *others], rng, **options)
    if shared_by:
        agents, outputs = len(shared_by), actor.mlp.sizes[-1]
        of_one = [len(shared_by[0]) + agents, *others[:-1], outputs // agents]
        actor.use_network(MLP(of_one, rng=rng))
    if make_network is not None:
        actor.use_network(make_network(actor.mlp.sizes[0], actor.mlp.sizes[-1]))
    if shared_by:
        actor.add_module("mlp", PerAgent(actor.mlp, shared_by))
    if encoder is not None:
        actor.sizes[0] = inputs
        actor.add_module("mlp", EncodedNetwork(actor.mlp, encoder, is_actor=True))
    return actor
