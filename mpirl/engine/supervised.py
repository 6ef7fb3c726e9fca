"""A stage that takes no steps: it fits a network to examples, and tests it on held-out ones."""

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
    """Both methods give means over the rows of this rank's workers, each of which has as many."""

    def loss(self) -> Tensor:
        """On a fresh batch."""

    def test(self) -> Mapping[str, Tensor]:
        """On held-out examples. It leaves the workers' streams as they are."""


class FittingStage(Stage):
    """Its unit is `stride` updates."""

    saved = (*Stage.saved, learned("network"), learned("optimizer"), "data")
    stride = 1

    def __init__(
        self,
        job: Job,
        network: nn.Module,
        optimizer: MpiOptimizer,
        objective: Objective,
        updates: int,
        examples: SupervisedDataset | None = None,
    ) -> None:
        super().__init__(job, updates, early_epoch_length(updates))
        self.network, self.optimizer, self.objective = network, optimizer, objective
        self.data = examples.data if examples else None
        self.workers = examples.workers if examples else ()

    def optimizers(self) -> Mapping[str, MpiOptimizer]:
        return {"optimizer": self.optimizer}

    def cycle(self, limit: int) -> None:
        job = self.job
        with job.stopwatch.timing("learn"), computing_with(job.backend):
            self.done += min(limit, -(-UPDATES_PER_CYCLE // self.stride))
            while self.updates < self.done * self.stride:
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
    """A run's last stage, on a dataset. An update stands in for a step of one worker."""

    def __init__(
        self,
        job: Job,
        network: nn.Module,
        optimizer: MpiOptimizer,
        objective: Objective,
        examples: SupervisedDataset,
        policy: Policy | None = None,
    ) -> None:
        settings = job.settings
        super().__init__(job, network, optimizer, objective, settings.num_timesteps, examples)
        self.stride, self.epoch_length = settings.workers, settings.epoch_steps
        self.policy = policy
