"""Random network distillation (Burda et al. 2019), and the gate that it gives a reward."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.mpi.world import World
from mpirl.nets.mlp import MLP
from mpirl.storage.state import Stateful


class Novelty(nn.Module):
    """A predictor imitates a fixed random network, and fails to where it has seen nothing."""

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__()
        self.fixed, self.predictor = MLP(sizes, rng=rng).requires_grad_(False), MLP(sizes, rng=rng)

    def forward(self, inputs: Tensor) -> Tensor:
        """The mean squared error, shape [B]."""
        return (self.predictor(inputs) - self.fixed(inputs)).squeeze(0).square().mean(dim=-1)


class Gate(Stateful):
    """Replaces rewards in novel states by the mean of the accepted ones, or 0 until two exist."""

    saved = ("_total", "_count")

    def __init__(self, threshold: float, world: World) -> None:
        self._threshold, self._world = threshold, world
        self._total, self._count = 0.0, 0.0

    def __call__(self, reward: Tensor, novelty: Tensor) -> tuple[Tensor, float]:
        """The gated rewards, and the share of them that was rejected. Collective."""
        accepted = novelty <= self._threshold
        mine = [reward[accepted].double().sum().item(), accepted.sum().item(), reward.numel()]
        total, count, offered = self._world.allreduce(np.array(mine, dtype=float)).tolist()
        self._total, self._count = self._total + total, self._count + count
        usual = self._total / self._count if self._count >= 2 else 0.0
        return torch.where(accepted, reward, usual), 1 - count / offered
