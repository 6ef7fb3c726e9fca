"""Networks that hold a fixed latent vector z as a part of their input.

With them, SAC fine-tunes a PEARL agent on one task as if the networks had no z.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.nets.actor_critic import Critics, GaussianActor
from mpirl.nets.mlp import MLP


class ConditionedMLP(MLP):
    """An MLP that inserts a stored latent vector `z` into each input, and shares `mlp`'s weights.

    `z_index` is the index in the input at which z begins.
    """

    z: Tensor

    def __init__(self, mlp: MLP, z_index: int, latent_size: int) -> None:
        super().__init__(mlp.sizes, len(mlp.flat))
        self.flat = mlp.flat
        self._z_index = z_index
        self.register_buffer("z", mlp.flat.new_zeros(latent_size))

    def forward(self, *inputs: Tensor, members: int | None = None) -> Tensor:
        x = torch.cat(inputs, dim=1)
        parts = x[:, : self._z_index], self.z.expand(x.shape[0], -1), x[:, self._z_index :]
        return super().forward(*parts, members=members)


class ConditionedActor(GaussianActor):
    """A Gaussian actor that appends a stored latent task vector z to each observation."""

    kind = "tanh_gaussian_given_z"

    def __init__(
        self, sizes: Sequence[int], rng: np.random.Generator | None = None, *, latent_size: int
    ) -> None:
        super().__init__(sizes, rng)
        self.latent_size = latent_size
        self.mlp = ConditionedMLP(self.mlp, sizes[0] - latent_size, latent_size)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"latent_size": self.latent_size}


class ConditionedCritics(Critics):
    """Critics that insert a stored latent task vector z between the observation and the action."""

    def __init__(
        self,
        sizes: Sequence[int],
        count: int,
        rng: np.random.Generator,
        *,
        obs_size: int,
        latent_size: int,
    ) -> None:
        super().__init__(sizes, count, rng)
        self.mlp = ConditionedMLP(self.mlp, obs_size, latent_size)
