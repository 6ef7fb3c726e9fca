"""DQN's network, which gives a value for each discrete action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor
from mpirl.nets.conv import ImageEncoder


def one_hot_of_best(scores: Tensor) -> Tensor:
    """Return one-hot rows [B, choices] that mark the highest of each row's `scores`."""
    choices = torch.arange(scores.shape[-1], device=scores.device)
    return (scores.argmax(dim=-1, keepdim=True) == choices).float()


class QNetwork(Actor):
    """A network of the values of discrete actions. Called, it returns the best action, one-hot.

    With `dueling`, it computes Q = V + A - mean A from a state value V and advantages A (Wang et
    al. 2016). With the shape of an `image`, a convolutional encoder comes before the MLP.
    """

    kind = "q"

    def __init__(
        self,
        sizes: Sequence[int],
        rng: np.random.Generator | None = None,
        *,
        dueling: bool,
        image: Sequence[int] | None = None,
    ) -> None:
        encoder = ImageEncoder(image, rng) if image else None
        inputs, *hidden, actions = sizes
        features = inputs if encoder is None else encoder.size
        outputs = actions + 1 if dueling else actions
        super().__init__([features, *hidden, outputs], rng)
        self.sizes = list(sizes)
        self.dueling = dueling
        self.image = list(image) if image else None
        self.encoder = encoder or nn.Identity()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"dueling": self.dueling, "image": self.image}

    def values(self, obs: Tensor) -> Tensor:
        """Return the value of each action, shape [B, actions]."""
        outputs = self.mlp(self.encoder(obs)).squeeze(0)
        if not self.dueling:
            return outputs
        value, advantages = outputs.split([1, self.sizes[-1]], dim=-1)
        return value + advantages - advantages.sum(dim=-1, keepdim=True) / self.sizes[-1]

    def forward(self, obs: Tensor) -> Tensor:
        return one_hot_of_best(self.values(obs))
