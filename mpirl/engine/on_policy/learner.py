"""The base class of on-policy learners, and the rollouts and batches that they learn from."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mpirl.engine.learner import BaseBatch, BaseLearner, Metrics
from mpirl.nets.stochastic import StochasticActor
from mpirl.rollout.exploration import Rngs


@dataclass(frozen=True)
class RolloutBatch(BaseBatch):
    """A batch of on-policy steps, with their old log-probabilities, values and advantages."""

    obs: Tensor  # [B, inputs], normalized, and followed by a recurrent network's memory
    action: Tensor  # [B, actions], as sampled, or one-hot
    log_prob: Tensor  # [B], of `action`
    value: Tensor  # [B]
    advantage: Tensor  # [B], by generalized advantage estimation, standardized over all workers
    target: Tensor  # [B], the lambda-return that the critic is to learn
    sequence_length: int = 1  # of the rows, for a recurrent network; see `BatchRows`


@dataclass(frozen=True)
class Rollout:
    """An on-policy rollout: the steps that a rank's workers took with the present policy."""

    columns: Mapping[str, Tensor]  # the fields of `RolloutBatch`, each [workers, steps, ...]
    rngs: Rngs  # of those workers
    sequence_length: int = 1  # the consecutive steps that stay together in a minibatch

    def as_batch(self, stride: int = 1) -> RolloutBatch:
        """Return the rollout as one batch, keeping every `stride`-th step of each worker."""
        flat = {name: column[:, ::stride].flatten(0, 1) for name, column in self.columns.items()}
        return RolloutBatch(**flat)  # type: ignore[arg-type]

    def minibatches(self, count: int) -> list[RolloutBatch]:
        """Split the rollout's steps into `count` random minibatches.

        Each worker shuffles its own steps and gives each minibatch a part, so that the minibatches
        do not depend on the number of ranks. For a recurrent network it shuffles whole sequences,
        and there are at most as many minibatches as it has of those.
        """
        workers, steps = self.columns["value"].shape
        length = min(self.sequence_length, steps)
        starts = np.arange(0, steps, length).clip(max=steps - length)  # the last two may overlap
        shuffled = starts[np.stack([rng.permutation(len(starts)) for rng in self.rngs])]
        firsts = np.array_split(shuffled.T + steps * np.arange(workers), min(count, len(starts)))
        sizes = [length * part.size for part in firsts]
        order = np.concatenate([np.add.outer(range(length), part).ravel() for part in firsts])
        indices = torch.from_numpy(order).to(self.columns["value"].device)
        pieces = [column.flatten(0, 1)[indices].split(sizes) for column in self.columns.values()]
        return [
            RolloutBatch(**dict(zip(self.columns, parts, strict=True)), sequence_length=length)
            for parts in zip(*pieces, strict=True)
        ]


TakeUpdate = Callable[[RolloutBatch], dict[str, float]]  # runs `update`, and returns its metrics


class OnPolicyLearner(BaseLearner):
    """The networks and optimizers of an on-policy algorithm, and how a rollout improves them.

    A subclass sets `actor` and `critic` in its constructor, and defines `improve` and `update`.
    """

    actor: StochasticActor
    critic: Any  # V(obs), for the advantages: from the kit, or any module that gives [B] or [B, 1]
    # Further keys for the log, such as baselines', and the keys whose values they repeat.
    log_aliases: ClassVar[Mapping[str, str]] = MappingProxyType({})
    recent_episodes: ClassVar[int] = 100  # over which `train/recent_return` averages

    @abstractmethod
    def improve(self, rollout: Rollout, take_update: TakeUpdate) -> Mapping[str, float] | None:
        """Learn from a rollout, by calling `take_update` on batches of it. Collective.

        It may return further values to log, as means over this rank's workers.
        """

    @abstractmethod
    def update(self, batch: RolloutBatch) -> Metrics:
        """Take one optimization step on a batch of the rollout, and return scalars to log.

        Collective: all ranks must step alike.
        """
