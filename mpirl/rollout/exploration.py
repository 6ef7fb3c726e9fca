"""An exploration strategy chooses the training actions of a rank's workers.

Row i of `obs` belongs to the worker whose random generator is `rngs[i]`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.nets.actor_critic import Actor
from mpirl.nets.choices import DiscreteActor
from mpirl.nets.stochastic import Categorical
from mpirl.rollout.captured_actor import CapturedActor

Rngs = Sequence[np.random.Generator]
Exploration = Callable[[Any, Tensor, Rngs], np.ndarray]  # (actor, obs, rngs) -> actions


def standard_normal(rngs: Rngs, size: int) -> np.ndarray:
    """Draw `size` standard normal values from each generator, shape [len(rngs), size]."""
    return np.array([rng.standard_normal(size, np.float32) for rng in rngs])


@dataclass(frozen=True)
class GaussianNoise:
    """Explores with Gaussian noise of standard deviation `noise_eps` on the actor's actions.

    With probability `random_eps`, it takes a uniformly random action instead.
    """

    noise_eps: float
    random_eps: float = 0.0

    def __call__(self, actor: Callable[[Tensor], Tensor], obs: Tensor, rngs: Rngs) -> np.ndarray:
        actions = actor(obs).cpu().numpy()
        actions += self.noise_eps * standard_normal(rngs, actions.shape[1])
        for action, rng in zip(actions, rngs, strict=True):
            if rng.random() < self.random_eps:
                action[:] = rng.uniform(-1, 1, len(action))
        return actions.clip(-1, 1)


def _own_actor(actor: Any) -> Any:
    return actor.actor if isinstance(actor, CapturedActor) else actor


def sample_policy(actor: Any, obs: Tensor, rngs: Rngs) -> np.ndarray:
    """Explore by sampling actions from the stochastic actor's own distribution."""
    if isinstance(own := _own_actor(actor), Categorical):
        logits = (actor if isinstance(actor, CapturedActor) else own).outputs(obs)
        return own.draw(logits.cpu().numpy(), np.vstack([own.noise(rng, 1) for rng in rngs]))
    # A module of the user's does not state its sizes, so its action has to show them.
    size = actor.sizes[-1] if isinstance(actor, Actor | CapturedActor) else actor(obs).shape[-1]
    noise = torch.from_numpy(standard_normal(rngs, size)).to(obs.device)
    return actor.sample(obs, noise)[0].cpu().numpy()


@dataclass(frozen=True)
class EpsilonGreedy:
    """Explores with a uniformly random allowed action, taken with probability `epsilon()`."""

    epsilon: Callable[[], float]

    def __call__(self, actor: Actor, obs: Tensor, rngs: Rngs) -> np.ndarray:
        actions = actor(obs).cpu().numpy()
        epsilon, own = self.epsilon(), _own_actor(actor)
        for row, (action, rng) in enumerate(zip(actions, rngs, strict=True)):
            if rng.random() < epsilon:
                choices = allowed = np.arange(len(action))
                if isinstance(own, DiscreteActor) and own.mask_start is not None:
                    allowed = choices[own.allowed(obs)[row].cpu().numpy()]
                action[:] = choices == allowed[rng.integers(len(allowed))]
        return actions


def is_built_in(exploration: Exploration) -> bool:
    """Tell whether an exploration strategy is one of these, which also take a `CapturedActor`."""
    return exploration is sample_policy or type(exploration) in (GaussianNoise, EpsilonGreedy)
