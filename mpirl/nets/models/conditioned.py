"""Networks whose z is part of them, so that they can be used as if they had none."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.nets.actor_critic import GaussianActor
from mpirl.nets.mlp import MLP


class ConditionedMLP(MLP):
    """It takes the weights of `mlp`, and puts `z` in at the place `at` of the inputs."""

    z: Tensor

    def __init__(self, mlp: MLP, at: int, latent_size: int) -> None:
        super().__init__(mlp.sizes, len(mlp.flat))
        self.flat, self._at = mlp.flat, at
        self.register_buffer("z", mlp.flat.new_zeros(latent_size))

    def forward(self, x: Tensor, members: int | None = None) -> Tensor:
        parts = x[:, : self._at], self.z.expand(x.shape[0], -1), x[:, self._at :]
        return super().forward(torch.cat(parts, dim=1), members)


class ConditionedActor(GaussianActor):
    """The last `latent_size` of its inputs are z."""

    kind = "tanh_gaussian_given_z"

    def __init__(
        self, sizes: Sequence[int], rng: np.random.Generator | None = None, *, latent_size: int
    ) -> None:
        super().__init__(sizes, rng)
        self.latent_size = latent_size
        self.mlp = ConditionedMLP(self.mlp, sizes[0] - latent_size, latent_size)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"latent_size": self.latent_size}
