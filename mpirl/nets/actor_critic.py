"""Actors, critics and their targets. Actions lie in [-1, 1]."""

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from mpirl.accel.backend import current_backend
from mpirl.accel.squash import Squash
from mpirl.nets.mlp import MLP

Network = TypeVar("Network", bound=nn.Module)
LOG_STD_RANGE = (-20.0, 2.0)


class Actor(nn.Module):
    """A deterministic policy, tanh of an MLP. `sizes` run from the inputs to the actions."""

    kind: ClassVar[str] = "tanh"
    outputs_per_action: ClassVar[int] = 1

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__()
        self.sizes = list(sizes)
        self.mlp = MLP([*sizes[:-1], sizes[-1] * self.outputs_per_action], rng=rng)

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "sizes": self.sizes}

    def forward(self, obs: Tensor) -> Tensor:
        """[B, inputs] to [B, actions]."""
        return self.mlp(obs).squeeze(0).tanh()


class GaussianActor(Actor):
    """A Gaussian squashed by tanh. Called, it gives the action of its mean."""

    kind = "tanh_gaussian"
    outputs_per_action = 2

    def forward(self, obs: Tensor) -> Tensor:
        return self.mlp(obs).squeeze(0).chunk(2, dim=-1)[0].tanh()

    def sample(self, obs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [B, actions] and their log-probabilities [B], from standard normal `noise`."""
        return squashed(self.mlp(obs), noise)


def squashed(head: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """`tanh_gaussian` of a network's output [1, B, means and log deviations]."""
    if current_backend().isa and not noise.requires_grad:
        return Squash.apply(head, noise, LOG_STD_RANGE)
    mean, log_std = head.squeeze(0).chunk(2, dim=-1)
    return tanh_gaussian(mean, log_std.clamp(*LOG_STD_RANGE), noise)


def tanh_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterized sample and its log-probability (Haarnoja et al. 2018, appendix C)."""
    unsquashed = torch.addcmul(mean, log_std.exp(), noise)
    log_normal = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
    # log(1 - tanh(u)^2), in a form that stays exact where tanh rounds to 1.
    log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
    return unsquashed.tanh(), (log_normal - log_slope).sum(dim=-1)


class Critics(nn.Module):
    """A stack of scalar functions of the same inputs: Q(obs, action), or V(obs)."""

    def __init__(
        self, sizes: Sequence[int], count: int, rng: np.random.Generator | None = None
    ) -> None:
        super().__init__()
        self.mlp = MLP([*sizes, 1], members=count, rng=rng)

    def forward(self, *inputs: Tensor) -> Tensor:
        """Shape [count, B]."""
        return self.mlp(torch.cat(inputs, dim=-1)).squeeze(-1)

    def first(self, *inputs: Tensor) -> Tensor:
        """The first critic alone, at the cost of one. Shape [B]."""
        return self.mlp(torch.cat(inputs, dim=-1), members=1).view(-1)


def target_of(network: Network) -> Network:
    """A copy that takes no gradients."""
    return copy.deepcopy(network).requires_grad_(False)


@torch.no_grad()
def move_towards(target: nn.Module, online: nn.Module, tau: float) -> None:
    """Move `target` the share `tau` of the way to `online`."""
    for kept, learned in zip(target.parameters(), online.parameters(), strict=True):
        kept.lerp_(learned, tau)
