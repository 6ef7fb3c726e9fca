"""A dataset as examples for supervised learning: split by episode, and sharded over the workers."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from annotated_types import Interval
from torch import Tensor

from mpirl.datasets.episodes import NEXT_MISSING, VALUES_AT_ONCE
from mpirl.engine.job import Job
from mpirl.engine.stored_data import StoredData
from mpirl.errors import UsageError
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.rollout.worker import WorkerState
from mpirl.settings import BatchSize, Positive, Settings, setting

Columns = dict[str, Tensor]
MOST_SAMPLED = 2**16  # rows, for statistics and for a test


@dataclass(frozen=True, kw_only=True)
class SupervisedSettings(Settings):
    """Settings of the algorithms that fit a network to a dataset. Their steps are updates."""

    num_timesteps = 10_000
    epoch_steps = 1000
    dataset: str | None = setting(None, "The episode file to learn from.", path=True)
    validation_share: Annotated[float, Interval(gt=0, lt=1)] = setting(
        0.1, "Share of the episodes that is held out, for the errors under test/."
    )
    batch_size: BatchSize = setting(256, "Samples in each update.", total="total_batch_size")
    lr: Positive = setting(1e-3, "The learning rate.")


class SupervisedDataset:
    def __init__(
        self, job: Job, path: str | None, held_out: float, *, rewards: bool, outcomes: bool = True
    ) -> None:
        """`rewards` and `outcomes` say whether a step's reward and next observation are read."""
        if path is None:
            raise UsageError(f"{job.settings.alg} needs --dataset; mpirl collect records one")
        self._job, seed, workers = job, job.settings.seed, job.settings.workers
        self.data = StoredData(job, path, needs_rewards=rewards)
        count = len(self.data.episodes.ends)
        if count < 2:
            raise UsageError(f"{path} has one episode, and a second is needed to hold out")
        order = seeded_rng(seed, SeedDomain.HELD_OUT).permutation(count)
        is_held_out = order < np.clip(round(held_out * count), 1, count - 1)
        is_usable = self.data.episodes.infos.get(NEXT_MISSING, 0) == 0 if outcomes else True
        self.held_out_steps, self.training_steps = (
            np.flatnonzero(part[self.data.episodes.episode_of] & is_usable)
            for part in (is_held_out, ~is_held_out)
        )
        self.workers, self._shards = list[WorkerState[None]](), []
        for index in job.hosted:
            share = self.data.share(index, workers, len(self.training_steps))
            self._shards.append(self.training_steps[share.start : share.stop])
            self.workers.append(
                WorkerState(index, None, seeded_rng(seed, SeedDomain.WORKER, index))
            )

    def batch(self, size: int) -> Columns:
        """`size` rows of each hosted worker."""
        pairs = zip(self.workers, self._shards, strict=True)
        return self._read(
            np.concatenate([worker.rng.choice(shard, size) for worker, shard in pairs])
        )

    def spread_over(self, steps: np.ndarray) -> Columns:
        """The same rows on every rank."""
        most = min(MOST_SAMPLED, VALUES_AT_ONCE // self.data.episodes.layout.size)
        return self._read(steps[np.linspace(0, len(steps) - 1, min(most, len(steps))).astype(int)])

    def _read(self, steps: np.ndarray) -> Columns:
        rows = self.data.episodes.transitions(steps)
        return {name: self._job.tensor(column) for name, column in rows.items()}
