"""Off-policy updates with no environment steps between them: offline training and pre-training."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mpirl.engine.job import Job
from mpirl.engine.off_policy.learner import MakeLearner
from mpirl.engine.off_policy.replay_stage import ReplayStage
from mpirl.engine.stage import UPDATES_PER_CYCLE, Stage, early_epoch_length
from mpirl.engine.stored_data import StoredData
from mpirl.envs.stepping import Step
from mpirl.rollout.episodes import Scores
from mpirl.rollout.seeding import SeedDomain, seeded_rng
from mpirl.rollout.worker import WorkerState


class OfflineStage(ReplayStage):
    """The training stage of offline RL, which learns from a dataset sharded over the workers.

    An update stands in for a step of one worker, so `--total_timesteps` counts updates.
    """

    saved = (*ReplayStage.saved, "data")

    def __init__(self, job: Job, make_learner: MakeLearner, dataset: str) -> None:
        self.data = StoredData(job, dataset)
        super().__init__(job, make_learner)
        self.sparse &= self.data.sparse

    def make_workers(self) -> list[WorkerState[Any]]:
        return [
            WorkerState(index, replay, seeded_rng(self.settings.seed, SeedDomain.WORKER, index))
            for index, replay in zip(self.job.hosted, self.make_experiences(), strict=True)
        ]

    def make_experiences(self) -> Sequence[Any]:
        """Make the replay buffer of each worker on this rank, filled with its part of the data."""
        shares = (self.data.share(index, self.settings.workers) for index in self.job.hosted)
        return [self.replays.of_dataset(self.data, share) for share in shares]

    def observe_dataset(self) -> None:
        """Compute the normalization statistics from the workers' data. Collective."""
        buffers = [worker.experience.buffer for worker in self.workers]
        self.observe_stored([(buffer, range(len(buffer))) for buffer in buffers])

    def cycle(self, limit: int) -> None:
        if self.done == 0:
            self.observe_dataset()
        with self.job.stopwatch.timing("learn"):
            self.done += min(limit, math.ceil(UPDATES_PER_CYCLE / self.settings.workers))
            self.learn_until(self.done * self.settings.workers)


class PretrainingStage(Stage):
    """A stage that pre-trains a learner on demonstrations, before any environment step.

    Its budget counts updates. The later stage saves all that is learned.
    """

    def __init__(self, later: ReplayStage, name: str, updates: int) -> None:
        super().__init__(replace(later.job, name=name), updates, early_epoch_length(updates))
        self._later, self.policy = later, later.policy

    def cycle(self, limit: int) -> None:
        with self.job.stopwatch.timing("learn"):
            self.done += min(limit, UPDATES_PER_CYCLE)
            numbers = range(self.updates + 1, self.done + 1)
            self._later.learn(numbers, self.job.prefix, anneal=False)
            self.updates = self.done

    def score(self, steps: list[Step]) -> Scores:
        return self._later.score(steps)
