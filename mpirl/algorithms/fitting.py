"""A stage that takes no steps: it fits a network to examples, and tests it on held-out ones."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mpirl import logger
from mpirl.algorithms.job import Job
from mpirl.algorithms.stage import Stage
from mpirl.mpi.watchdog import beat
from mpirl.nets.arithmetic import computing_with
from mpirl.optim import MpiOptimizer
from mpirl.rollout.evaluation import Scores
from mpirl.state import State, adopt_if_fits

UPDATES_PER_CYCLE = 50


class Lesson(Protocol):
    """Both methods give means over the rows of this rank's workers, each of which has as many."""

    def loss(self) -> Tensor:
        """On a fresh batch."""

    def test(self) -> Mapping[str, Tensor]:
        """On held-out examples. It leaves the workers' streams as they are."""


class FittingStage(Stage):
    """Its unit is an update."""

    saved = (*Stage.saved, "network", "optimizer")

    def __init__(
        self,
        job: Job,
        network: nn.Module,
        optimizer: MpiOptimizer,
        lesson: Lesson,
        updates: int,
        epoch_length: int,
    ) -> None:
        super().__init__(job, updates, epoch_length)
        self.network, self.optimizer, self.lesson = network, optimizer, lesson

    def cycle(self, limit: int) -> None:
        job = self.job
        with job.timing("learn"), computing_with(job.arithmetic):
            for _ in range(min(limit, UPDATES_PER_CYCLE)):
                loss = self.lesson.loss()
                self.optimizer.minimize(loss)
                logger.logkv_mean(f"{job.prefix}loss", loss.item(), len(job.hosted))
                self.done = self.updates = self.done + 1
                beat()

    @torch.no_grad()
    def evaluate(self) -> Scores:
        job, scores = self.job, self.lesson.test()
        mine = np.array([score.item() for score in scores.values()]) * len(job.hosted)
        means = job.world.allreduce(mine) / job.settings.workers
        return dict(zip(scores, means.tolist(), strict=True))

    def adopt(
        self,
        shared: State,
        inherited: Callable[[int], Iterable[State]],
        changed: Collection[str],
    ) -> list[str]:
        misfits = adopt_if_fits(self, ("network", "optimizer"), shared)
        return [f"not kept, since the shapes differ: {self.job.prefix}{name}" for name in misfits]
