"""Policies that are distributions. Called, each gives its most likely action.

`head` gives a distribution's parameters [B, ...], on which the other methods work.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor
from mpirl.nets.q_network import one_hot_of_best

LAST_LAYER_SCALE = 0.01  # so that a new policy is nearly the same in every state
_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class StochasticActor(Actor, ABC):
    def __init__(self, sizes: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__(sizes, rng)
        for weights in self.mlp.layers()[-1]:
            weights.detach().mul_(LAST_LAYER_SCALE)

    def outputs(self, obs: Tensor) -> Tensor:
        return self.mlp(obs).squeeze(0)

    @abstractmethod
    def head(self, obs: Tensor) -> Tensor: ...

    @abstractmethod
    def noise(self, rng: np.random.Generator, steps: int) -> np.ndarray:
        """For `draw`. Shape [steps, actions]."""

    @abstractmethod
    def draw(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Sampled actions."""

    @abstractmethod
    def log_prob(self, head: Tensor, action: Tensor) -> Tensor:
        """Shape [B], as are the next two."""

    @abstractmethod
    def entropy(self, head: Tensor) -> Tensor: ...

    @abstractmethod
    def kl(self, old: Tensor, new: Tensor) -> Tensor: ...


class Gaussian(StochasticActor):
    """A linear mean and a deviation that is the same in every state. Samples are not clipped."""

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
        return (head.chunk(2, dim=-1)[1] + (_LOG_SQRT_2PI + 0.5)).sum(dim=-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        (old_mean, old_log_std), (mean, log_std) = old.chunk(2, dim=-1), new.chunk(2, dim=-1)
        spread = ((2 * old_log_std).exp() + (old_mean - mean).square()) * (-2 * log_std).exp()
        return (log_std - old_log_std + 0.5 * (spread - 1)).sum(dim=-1)


class Categorical(StochasticActor):
    """Actions are one-hot, and the head holds their log-probabilities."""

    kind = "categorical"

    def forward(self, obs: Tensor) -> Tensor:
        return one_hot_of_best(self.outputs(obs))

    def head(self, obs: Tensor) -> Tensor:
        return self.outputs(obs).log_softmax(dim=-1)

    def noise(self, rng: np.random.Generator, steps: int) -> np.ndarray:
        return rng.gumbel(size=(steps, self.sizes[-1]))

    def draw(self, outputs: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return (outputs + noise).argmax(axis=-1, keepdims=True) == np.arange(self.sizes[-1])

    def log_prob(self, head: Tensor, action: Tensor) -> Tensor:
        return (head * action).sum(dim=-1)

    def entropy(self, head: Tensor) -> Tensor:
        return -(head.exp() * head).sum(dim=-1)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return (old.exp() * (old - new)).sum(dim=-1)
