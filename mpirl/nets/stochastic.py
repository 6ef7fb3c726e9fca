"""The actors of on-policy algorithms, each of which gives a distribution over actions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor
from mpirl.nets.choices import DiscreteActor
from mpirl.nets.factories import CustomNetwork
from mpirl.nets.mlp import MLP
from mpirl.nets.normalized_mlp import NormalizedMLP

LAST_LAYER_SCALE = 0.01  # so that a new policy is nearly the same in every state
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


def _shrink_last_layer(network: MLP | NormalizedMLP) -> None:
    for weights in network.layers()[-1]:
        weights.detach().mul_(LAST_LAYER_SCALE)


class StochasticActor(Actor, ABC):
    """An actor that gives a distribution over actions. Called, it returns the likeliest action.

    Acting uses `outputs`, `noise` and `draw`. Learning uses `head`, which returns the parameters
    of the distribution, and passes these to `log_prob`, `entropy` and `kl`.
    """

    def __init__(
        self, sizes: Sequence[int], rng: np.random.Generator | None = None, **options: Any
    ) -> None:
        super().__init__(sizes, rng, **options)
        _shrink_last_layer(self.mlp)

    def use_network(self, network: CustomNetwork | MLP) -> None:
        super().use_network(network)
        if isinstance(network, MLP | NormalizedMLP):  # a user's is left alone
            _shrink_last_layer(network)

    def outputs(self, obs: Tensor) -> Tensor:
        """Return the network's outputs [B, actions]: a Gaussian's means, or the logits."""
        return self.mlp(obs).squeeze(0)

    @abstractmethod
    def head(self, obs: Tensor) -> Tensor:
        """Return the parameters [B, ...] of the action distribution for each observation."""

    @abstractmethod
    def noise(self, rng: np.random.Generator, steps: int) -> np.ndarray:
        """Draw in advance the random numbers [steps, actions] from which actions are sampled."""

    @abstractmethod
    def draw(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return sampled actions, from the network's `outputs` and a row of `noise` for each."""

    @abstractmethod
    def log_prob(self, head: Tensor, action: Tensor) -> Tensor:
        """Return the log-probability [B] of each action under the distributions `head`."""

    @abstractmethod
    def entropy(self, head: Tensor) -> Tensor:
        """Return the entropy [B] of each action distribution, given its parameters `head`."""

    @abstractmethod
    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """Return KL(old || new) [B] between action distributions, given their parameters."""


class Gaussian(StochasticActor):
    """A Gaussian actor whose mean is the network's output and whose std is the same in all states.

    Its samples are not clipped. Its head holds the means and then the log standard deviations.
    """

    kind = "gaussian"

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__(sizes, rng)
        self.log_std = nn.Parameter(torch.zeros(sizes[-1]))

    def forward(self, obs: Tensor) -> Tensor:
        return self.outputs(obs).clamp(-1.0, 1.0)

    def head(self, obs: Tensor) -> Tensor:
        mean = self.outputs(obs)
        return torch.cat([mean, self.log_std.expand_as(mean)], dim=-1)

    def noise(self, rng: np.random.Generator, steps: int) -> np.ndarray:
        std = self.log_std.detach().exp().cpu().numpy()
        return std * rng.standard_normal((steps, len(std)), np.float32)

    def draw(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return outputs + noise

    def log_prob(self, head: Tensor, action: Tensor) -> Tensor:
        mean, log_std = head.chunk(2, dim=-1)
        squares = ((action - mean) * (-log_std).exp()).square()
        return (-0.5 * squares - log_std - _LOG_SQRT_2PI).sum(dim=-1)

    def entropy(self, head: Tensor) -> Tensor:
        _, log_std = head.chunk(2, dim=-1)
        return (log_std + (_LOG_SQRT_2PI + 0.5)).sum(dim=-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        old_mean, old_log_std = old.chunk(2, dim=-1)
        mean, log_std = new.chunk(2, dim=-1)
        spread = ((2 * old_log_std).exp() + (old_mean - mean).square()) * (-2 * log_std).exp()
        return (log_std - old_log_std + 0.5 * (spread - 1)).sum(dim=-1)


class Categorical(StochasticActor, DiscreteActor):
    """An actor for discrete actions, which are one-hot. Its head holds their log-probabilities.

    The parts of an action are independent. A forbidden choice has the probability 0.
    """

    kind = "categorical"

    def forward(self, obs: Tensor) -> Tensor:
        return self.best(self.outputs(obs))

    def outputs(self, obs: Tensor) -> Tensor:
        return self.masked(super().outputs(obs), obs)

    def head(self, obs: Tensor) -> Tensor:
        logits = self.outputs(obs)
        if len(self.counts) == 1:
            return logits.log_softmax(dim=-1)
        return torch.cat([part.log_softmax(dim=-1) for part in logits.split(self.counts, -1)], -1)

    def noise(self, rng: np.random.Generator, steps: int) -> np.ndarray:
        return rng.gumbel(size=(steps, self.sizes[-1]))

    def draw(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        # The largest of the logits plus Gumbel noise is a sample of their softmax.
        scores, start = outputs + noise, 0
        chosen = np.empty(scores.shape, bool)
        for count in self.counts:
            part = slice(start, start := start + count)
            chosen[:, part] = scores[:, part].argmax(axis=-1, keepdims=True) == np.arange(count)
        return chosen

    def log_prob(self, head: Tensor, action: Tensor) -> Tensor:
        return (head * action).sum(dim=-1)

    def entropy(self, head: Tensor) -> Tensor:
        return -(head.exp() * head).sum(dim=-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return (old.exp() * (old - new)).sum(dim=-1)
