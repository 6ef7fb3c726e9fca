"""How training actions are chosen. Row i of `obs` belongs to the worker with stream i."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.nets.actor_critic import Actor, GaussianActor

Rngs = Sequence[np.random.Generator]
Exploration = Callable[[Any, Tensor, Rngs], np.ndarray]  # (actor, obs, streams) -> actions


def standard_normal(rngs: Rngs, size: int) -> np.ndarray:
    return np.stack([rng.standard_normal(size, np.float32) for rng in rngs])


@dataclass(frozen=True)
class GaussianNoise:
    """Adds noise of deviation `noise_eps`; with probability `random_eps`, acts uniformly."""

    noise_eps: float
    random_eps: float = 0.0

    def __call__(self, actor: Callable[[Tensor], Tensor], obs: Tensor, rngs: Rngs) -> np.ndarray:
        actions = actor(obs).cpu().numpy()
        actions += self.noise_eps * standard_normal(rngs, actions.shape[1])
        for action, rng in zip(actions, rngs, strict=True):
            if rng.random() < self.random_eps:
                action[:] = rng.uniform(-1, 1, len(action))
        return actions.clip(-1, 1)


def sample_policy(actor: GaussianActor, obs: Tensor, rngs: Rngs) -> np.ndarray:
    """Explore with the policy's own randomness."""
    noise = torch.from_numpy(standard_normal(rngs, actor.sizes[-1])).to(obs.device)
    return actor.sample(obs, noise)[0].cpu().numpy()


@dataclass(frozen=True)
class EpsilonGreedy:
    """Takes a uniform choice with the chance that `epsilon` gives at the time."""

    epsilon: Callable[[], float]

    def __call__(self, actor: Actor, obs: Tensor, rngs: Rngs) -> np.ndarray:
        actions, epsilon = actor(obs).cpu().numpy(), self.epsilon()
        for action, rng in zip(actions, rngs, strict=True):
            if rng.random() < epsilon:
                action[:] = np.arange(len(action)) == rng.integers(len(action))
        return actions
