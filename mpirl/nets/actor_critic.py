"""Actors and critics for continuous actions, which lie in [-1, 1], and target networks."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from mpirl.accel.backend import current_backend
from mpirl.accel.squash import Squash
from mpirl.nets.encoders import EncodedNetwork
from mpirl.nets.factories import CustomNetwork
from mpirl.nets.mlp import MLP
from mpirl.nets.normalized_mlp import BatchNormMLP
from mpirl.nets.per_agent import PerAgent

Network = TypeVar("Network", bound=nn.Module)
LOG_STD_RANGE = (-20.0, 2.0)  # the clip on the log standard deviation of SAC's policy


class Actor(nn.Module):
    """A deterministic actor: the tanh of an MLP's outputs. It is also the base of all other actors.

    `sizes` lists the number of inputs, the width of each hidden layer and the number of actions.
    `rng` draws the first weights; without it they are zero, to be loaded from a file.
    """

    kind: ClassVar[str] = "tanh"  # the name of the class in policy files
    outputs_per_action: ClassVar[int] = 1

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.mlp = MLP([*sizes[:-1], sizes[-1] * self.outputs_per_action], rng=rng)

    def use_network(self, network: CustomNetwork | MLP) -> None:
        """Replace the actor's built-in MLP by another network."""
        self.add_module("mlp", network)

    def describe(self) -> dict[str, Any]:
        """Return the actor's `kind` and the arguments that rebuild it, for a policy file."""
        description: dict[str, Any] = {"kind": self.kind, "sizes": self.sizes}
        network = getattr(self, "mlp", None)
        if isinstance(network, EncodedNetwork):
            description["encoder"], network = network.encoder.describe(), network.network
        if isinstance(network, PerAgent):
            description["shared_by"], network = network.views, network.network
        if isinstance(network, CustomNetwork):
            return description | {"source": network.source}
        return description

    def forward(self, obs: Tensor) -> Tensor:
        """Return the actions [B, actions] for normalized observations [B, inputs]."""
        return self.mlp(obs).squeeze(0).tanh()


class GaussianActor(Actor):
    """SAC's actor: a Gaussian whose samples are squashed by tanh.

    Its network gives a mean and a log standard deviation for each action dimension. Called, the
    actor returns the squashed mean.
    """

    kind = "tanh_gaussian"
    outputs_per_action = 2

    def forward(self, obs: Tensor) -> Tensor:
        mean, _ = self.mlp(obs).squeeze(0).chunk(2, dim=-1)
        return mean.tanh()

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Turn standard normal `noise` into actions [B, actions] and log-probabilities [B]."""
        return squashed(self.mlp(obs), noise)


def squashed(head: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Sample tanh-squashed Gaussian actions and their log-probabilities from a network's output.

    `head` holds the means and log standard deviations, [1, B, 2 actions].
    """
    if current_backend().isa and not noise.requires_grad:
        return Squash.apply(head, noise, LOG_STD_RANGE)
    mean, log_std = head.squeeze(0).chunk(2, dim=-1)
    return tanh_gaussian(mean, log_std.clamp(*LOG_STD_RANGE), noise)


def tanh_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return a reparameterized sample of a tanh-squashed Gaussian, and its log-probability.

    See Haarnoja et al. 2018, appendix C.
    """
    unsquashed = torch.addcmul(mean, log_std.exp(), noise)
    log_normal = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    # log(1 - tanh(u)^2), in a form that stays exact where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
    return unsquashed.tanh(), (log_normal - log_slope).sum(dim=-1)


class Critics(nn.Module):
    """An ensemble of `count` critics with the same inputs: each is a Q(obs, action) or a V(obs).

    `sizes` lists the number of inputs and the width of each hidden layer. A critic gives one
    value, or a vector of so many `outputs`, such as quantiles.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        count: int,
        rng: np.random.Generator | None = None,
        outputs: int | None = None,
    ) -> None:
        super().__init__()
        self.outputs = outputs
        self.mlp = MLP([*sizes, outputs or 1], members=count, rng=rng)

    def use_network(self, network: CustomNetwork) -> None:
        """Replace the critics' built-in MLP by custom networks with the same inputs and outputs."""
        self.add_module("mlp", network)

    @property
    def have_batch_norm(self) -> bool:
        """Whether in train mode the critics' values for a row depend on the batch's other rows."""
        return any(isinstance(part, BatchNormMLP | nn.BatchNorm1d) for part in self.modules())

    def forward(self, *inputs: Tensor) -> Tensor:
        """Return the values of all critics, shape [count, B] or [count, B, outputs]."""
        values = self.mlp(*inputs)
        return values if self.outputs else values.squeeze(-1)

    def first(self, *inputs: Tensor) -> Tensor:
        """Return the first critic's values, [B] or [B, outputs], without running the others."""
        values = self.mlp(*inputs, members=1)
        return values.squeeze(0) if self.outputs else values.view(-1)


def target_of(network: Network) -> Network:
    """Return a target network: a copy of `network` that takes no gradients, in eval mode."""
    return copy.deepcopy(network).requires_grad_(False).eval()


@contextmanager
def eval_mode(network: nn.Module) -> Iterator[None]:
    """Put a network in eval mode within the block: without dropout, and on running statistics."""
    in_training = [module for module in network.modules() if module.training]
    network.eval()
    try:
        yield
    finally:
        for module in in_training:
            module.training = True


@torch.no_grad()
def move_towards(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move the weights of `target` the fraction `tau` of the way to those of `online`.

    Buffers, such as running statistics, are copied: they are averages already, or counts.
    """
    for kept, learned in zip(target.parameters(), online.parameters(), strict=True):
        kept.lerp_(learned, tau)
    for kept_buffer, buffer in zip(target.buffers(), online.buffers(), strict=True):
        kept_buffer.copy_(buffer)
