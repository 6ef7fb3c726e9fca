"""Trains PEARL from recorded episodes of many tasks, without a step in the environment."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mpirl.algorithms.meta.pearl_model import save_pearl_model
from mpirl.algorithms.meta.task_replay import TaskReplay
from mpirl.algorithms.meta.tasks import family_of, require_training_tasks, reserve_contexts
from mpirl.engine.job import Job
from mpirl.engine.off_policy.learner import MakeLearner
from mpirl.engine.off_policy.offline import OfflineStage

if TYPE_CHECKING:
    from mpirl.algorithms.meta.pearl import PEARL, PEARLLearner


class OfflinePEARLStage(OfflineStage):
    """The stage in which PEARL draws both its contexts and its batches from a dataset.

    The workers divide the tasks that the dataset has. Tests adapt in the environment, as ever.
    """

    settings: "PEARL"
    learner: "PEARLLearner"

    def __init__(self, job: Job, make_learner: MakeLearner, dataset: str) -> None:
        self.family = family_of(job)
        super().__init__(job, make_learner, dataset)
        reserve_contexts(job, self.settings, self.learner.belief)

    def make_experiences(self) -> list[TaskReplay]:
        require_training_tasks(self.data, self.family)
        self.family.training = np.unique(np.asarray(self.data.episodes.task_ids)).tolist()
        return [
            TaskReplay.of_worker(self.job, self.settings, self.family, index, [self.data])
            for index in self.job.hosted
        ]

    def observe_dataset(self) -> None:
        self.observe([worker.experience.spread_over_stored(worker.rng) for worker in self.workers])

    def write_files(self, folder: Path) -> None:
        save_pearl_model(folder, self.policy, self.learner.critics)
