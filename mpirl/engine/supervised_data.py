"""Turns a dataset of episodes into examples for supervised learning, and declares its settings."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from annotated_types import Interval
from torch import Tensor

from mpirl.datasets.episodes import NEXT_MISSING, VALUES_AT_ONCE
from mpirl.engine.job import Job
from mpirl.engine.stored_data import StoredData
from mpirl.errors import UsageError
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.rollout.worker import WorkerState
from mpirl.settings import BatchSize, Condition, Positive, PositiveCount, Settings, setting

TensorRows = dict[str, Tensor]  # transitions by column name, each [B, width]
_MAX_SUBSAMPLE = 2**16  # the most transitions that statistics or a test are computed from


@dataclass(frozen=True, kw_only=True)
class SupervisedSettings(Settings):
    """Settings of the algorithms that fit a network to a dataset. Their budgets count updates."""

    num_timesteps = 10_000
    epoch_steps = 1000
    dataset: str | None = setting(None, "The episode file to learn from.", path=True)
    validation_share: Annotated[float, Interval(gt=0, lt=1)] = setting(
        0.1,
        "Fraction of the dataset's episodes that is held out, for the errors logged under test/.",
    )
    training_transitions: PositiveCount | None = setting(
        None,
        "Number of the dataset's transitions to learn from, to see how much data a model needs. "
        "Unless given: all that are not held out. The held-out ones stay the same.",
    )
    training_subset: Literal["random", "first"] = setting(
        "random",
        "Which transitions training_transitions keeps: a random choice, or the dataset's first.",
        only_with=Condition("training_transitions", lambda s: s.training_transitions is not None),
    )
    batch_size: BatchSize = setting(256, "Transitions in each update.", total="total_batch_size")
    lr: Positive = setting(1e-3, "The learning rate of the network that is fitted to the dataset.")

    def chosen_amount(self, steps: np.ndarray) -> np.ndarray:
        """Return as many of the training `steps` as are asked for. More always add to fewer."""
        count = self.training_transitions or len(steps)
        if count > len(steps):
            raise UsageError(
                f"training_transitions={count} is more than the {len(steps)} that are not held out"
            )
        if self.training_subset == "first":
            return steps[:count]
        return np.sort(seeded_rng(self.seed, SeedDomain.HELD_OUT, 1).permutation(steps)[:count])


class SupervisedDataset:
    """An episode file, split by episode into training and held-out transitions.

    The training transitions are sharded over the workers. `training_steps` and `held_out_steps`
    are indices of transitions in the file.
    """

    def __init__(
        self,
        job: Job,
        path: str | None,
        held_out_fraction: float,
        *,
        needs_rewards: bool,
        needs_next_obs: bool = True,
        choose: Callable[[np.ndarray], np.ndarray] = np.asarray,
    ) -> None:
        """Load a dataset, hold out some episodes, and shard the rest over the workers.

        With `needs_next_obs`, transitions whose next observation is missing are left out. `choose`
        may keep only some of the training transitions.
        """
        if path is None:
            raise UsageError(f"{job.settings.alg} needs --dataset; mpirl collect records one")
        self._job, seed = job, job.settings.seed
        self.data = StoredData(job, path, needs_rewards=needs_rewards)
        episodes = self.data.episodes
        count = len(episodes.ends)
        if count < 2:
            raise UsageError(f"{path} has one episode, and a second is needed to hold out")

        held_out_count = np.clip(round(held_out_fraction * count), 1, count - 1)
        order = seeded_rng(seed, SeedDomain.HELD_OUT).permutation(count)
        is_held_out = (order < held_out_count)[episodes.episode_of]
        is_usable = episodes.infos.get(NEXT_MISSING, 0) == 0 if needs_next_obs else True
        self.held_out_steps = np.flatnonzero(is_held_out & is_usable)
        self.training_steps = choose(np.flatnonzero(~is_held_out & is_usable))

        self.workers: list[WorkerState[None]] = []
        self._shards = []
        for index in job.hosted:
            shard = self.data.share(index, job.settings.workers, len(self.training_steps))
            self._shards.append(self.training_steps[shard.start : shard.stop])
            rng = seeded_rng(seed, SeedDomain.WORKER, index)
            self.workers.append(WorkerState(index, None, rng))

    def batch(self, size: int) -> TensorRows:
        """Draw `size` training transitions from each hosted worker's shard, and join them."""
        pairs = zip(self.workers, self._shards, strict=True)
        drawn = [worker.rng.choice(shard, size) for worker, shard in pairs]
        return self._read(np.concatenate(drawn))

    def spread_over(self, steps: np.ndarray) -> TensorRows:
        """Return the transitions at these indices, subsampled evenly to bound memory.

        Every rank gets the same ones.
        """
        count = min(len(steps), _MAX_SUBSAMPLE, VALUES_AT_ONCE // self.data.episodes.layout.size)
        return self._read(steps[np.linspace(0, len(steps) - 1, count).astype(int)])

    def _read(self, steps: np.ndarray) -> TensorRows:
        rows = self.data.episodes.transitions(steps)
        return {name: self._job.tensor(column) for name, column in rows.items()}
