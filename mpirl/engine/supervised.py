"""Stages that take no environment steps: they fit a network to an objective by gradient descent."""

import math
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from mpirl import logger
from mpirl.accel.backend import computing_with
from mpirl.engine.job import Job
from mpirl.engine.stage import UPDATES_PER_CYCLE, Stage, early_epoch_length, learned
from mpirl.engine.supervised_data import SupervisedDataset
from mpirl.mpi.progress import heartbeat
from mpirl.optim import MpiOptimizer
from mpirl.policy.policy import Policy
from mpirl.rollout.episodes import Scores


class Objective(Protocol):
    """The interface of a supervised task: a training loss, and scores on held-out examples.

    Both are means over the rows of this rank's workers. Every worker has equally many rows.
    """

    def loss(self) -> Tensor:
        """Draw a fresh training batch, and return the loss on it."""

    def test(self) -> Mapping[str, Tensor]:
        """Return scores on held-out examples, without drawing from the workers' generators."""


class FittingStage(Stage):
    """A stage that minimizes an objective's loss, and logs its held-out scores under `test/`.

    One unit of its budget is `updates_per_unit` updates. If the objective draws from a `dataset`,
    checkpoints hold that dataset's checksum and its workers' generators.
    """

    saved = (*Stage.saved, learned("network"), learned("optimizer"), "data")
    updates_per_unit = 1

    def __init__(
        self,
        job: Job,
        network: nn.Module,
        optimizer: MpiOptimizer,
        objective: Objective,
        updates: int,
        dataset: SupervisedDataset | None = None,
    ) -> None:
        super().__init__(job, updates, early_epoch_length(updates))
        self.network, self.optimizer, self.objective = network, optimizer, objective
        self.data = dataset.data if dataset else None
        self.workers = dataset.workers if dataset else ()

    def optimizers(self) -> Mapping[str, MpiOptimizer]:
        return {"optimizer": self.optimizer}

    def cycle(self, limit: int) -> None:
        job = self.job
        with job.stopwatch.timing("learn"), computing_with(job.backend):
            self.done += min(limit, math.ceil(UPDATES_PER_CYCLE / self.updates_per_unit))
            while self.updates < self.done * self.updates_per_unit:
                loss = self.objective.loss()
                self.optimizer.minimize(loss)
                logger.logkv_mean(f"{job.prefix}loss/fit", loss.item(), len(job.hosted))
                self.updates += 1
                heartbeat()

    @torch.no_grad()
    def evaluate(self) -> Scores:
        scores = self.objective.test()
        means = self.job.mean_over_workers(np.array([score.item() for score in scores.values()]))
        return super().evaluate() | dict(zip(scores, means.tolist(), strict=True))


class DatasetStage(FittingStage):
    """A supervised training stage that makes up a whole run, such as behaviour cloning.

    Budgets in steps count its updates, so a unit of `num_timesteps` is one update for each worker.
    """

    def __init__(
        self,
        job: Job,
        network: nn.Module,
        optimizer: MpiOptimizer,
        objective: Objective,
        dataset: SupervisedDataset,
        policy: Policy | None = None,
    ) -> None:
        settings = job.settings
        super().__init__(job, network, optimizer, objective, settings.num_timesteps, dataset)
        self.updates_per_unit = settings.workers
        self.epoch_length = settings.epoch_steps
        self.policy = policy
