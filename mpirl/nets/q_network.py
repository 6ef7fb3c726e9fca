"""The values of discrete actions. As an actor, it takes the best, one-hot."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor
from mpirl.nets.conv import ImageEncoder


def one_hot_of_best(scores: Tensor) -> Tensor:
    choices = torch.arange(scores.shape[-1], device=scores.device)
    return (scores.argmax(dim=-1, keepdim=True) == choices).float()


class QNetwork(Actor):
    """With `dueling`, Q = V + A - mean A (Wang et al. 2016). With `image`, an encoder is first."""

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
        super().__init__([encoder.size if encoder else inputs, *hidden, actions + dueling], rng)
        self.sizes, self.dueling, self.image = list(sizes), dueling, image and list(image)
        self.encoder = encoder or nn.Identity()

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"dueling": self.dueling, "image": self.image}

    def values(self, obs: Tensor) -> Tensor:
        """Shape [B, actions]."""
        outputs = self.mlp(self.encoder(obs)).squeeze(0)
        if not self.dueling:
            return outputs
        value, advantages = outputs.split([1, self.sizes[-1]], dim=-1)
        return value + advantages - advantages.sum(dim=-1, keepdim=True) / self.sizes[-1]

    def forward(self, obs: Tensor) -> Tensor:
        return one_hot_of_best(self.values(obs))
