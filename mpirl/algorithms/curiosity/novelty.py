"""Random network distillation (Burda et al. 2019), and a filter of rewards that is built on it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.mpi.world import World
from mpirl.nets.mlp import MLP
from mpirl.storage.state import Stateful


class Novelty(nn.Module):
    """Measures how unfamiliar an input is, by a predictor's error in imitating a fixed random
    network. The error is small only near inputs that the predictor was trained on.
    """

    def __init__(self, sizes: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__()
        self.fixed = MLP(sizes, rng=rng).requires_grad_(False)
        self.predictor = MLP(sizes, rng=rng)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the predictor's mean squared error on each input, shape [B]."""
        return (self.predictor(inputs) - self.fixed(inputs)).squeeze(0).square().mean(dim=-1)


class Gate(Stateful):
    """A filter that rejects the rewards of states whose novelty is above a threshold.

    A rejected reward becomes the mean of all accepted so far, or 0 until two have been accepted.
    """

    saved = ("_total", "_count")

    def __init__(self, threshold: float, world: World) -> None:
        self._threshold, self._world = threshold, world
        self._total, self._count = 0.0, 0.0

    def __call__(self, reward: Tensor, novelty: Tensor) -> tuple[Tensor, float]:
        """Return the filtered rewards, and the fraction that was rejected. Collective."""
        accepted = novelty <= self._threshold
        mine = [reward[accepted].double().sum().item(), accepted.sum().item(), reward.numel()]
        total, count, offered = self._world.allreduce(np.array(mine, dtype=float)).tolist()
        self._total += total
        self._count += count
        mean_accepted = self._total / self._count if self._count >= 2 else 0.0
        return torch.where(accepted, reward, mean_accepted), 1 - count / offered
