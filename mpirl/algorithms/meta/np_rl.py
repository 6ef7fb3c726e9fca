"""Soft actor-critic that sees the posterior of a pre-trained, frozen neural process."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Any

from annotated_types import Interval

from mpirl.algorithms.meta.process import FIRST_RATE, TARGETS, TESTED_TASKS, ProcessStage
from mpirl.algorithms.meta.random_collection import RandomCollectionStage
from mpirl.algorithms.meta.tasks import NOT_FOR_TASKS, Many, TaskSettings, family_of
from mpirl.algorithms.sac import SAC, SACLearner
from mpirl.engine.batch_memory import reserve_batches
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.off_policy.stage import OffPolicyStage
from mpirl.engine.stage import Fork, Stage
from mpirl.envs.stepping import Options
from mpirl.nets.models.neural_process import Aggregation, NeuralProcess
from mpirl.rollout.exploration import sample_policy
from mpirl.rollout.worker import Worker
from mpirl.settings import Positive, PositiveCount, Width, setting


@dataclass(frozen=True, kw_only=True)
class NeuralProcessRL(TaskSettings, SAC, without=NOT_FOR_TASKS):
    """SAC on a task family, behind a neural process that infers the task within each episode."""

    env = "mpirl/PointGoal-v0"
    n_test_rollouts = 20
    context_size: Many = 200  # it should cover an episode
    survey_steps: PositiveCount = setting(
        100_000, "Random steps that the process learns from.", total="total_survey_steps"
    )
    process_updates: PositiveCount = setting(10_000, "Updates of the process.")
    process_hidden: Width = setting(64, "Width of its layers, and of the aggregate.")
    aggregation: Aggregation = setting("mean", "Of the encodings; tanh is that of their sum.")
    decoder_std: Positive = setting(0.1, "Deviation of a standardized outcome, in the likelihood.")
    latent_samples: Annotated[int, Interval(ge=0, le=1000)] = setting(
        0, "Show SAC so many samples of z; 0 shows its mean and variance."
    )

    def stages(self, job: Job) -> list[Stage]:
        family, env = family_of(job), job.env
        kit, hidden = Kit(job), [self.process_hidden] * 2
        form = self.latent_size, self.aggregation, self.latent_samples
        process = NeuralProcess(kit.obs_size, kit.action_size, hidden, *form, kit.rng).to(
            job.device
        )
        # A test infers z for all of its tasks at once.
        tested_each = math.ceil(min(len(family.test), TESTED_TASKS) / len(job.hosted))
        rows = max(self.tasks_each, tested_each) * (self.context_size + TARGETS)
        reserve_batches(job, rows, process.encoder, "--meta_batch or --context_size")
        survey = RandomCollectionStage(job.for_stage("survey", self, env), family, process)
        optimizer = kit.optimizer(process.parameters(), FIRST_RATE)
        fitting = ProcessStage(survey, process, optimizer, self.process_updates)
        augmented = replace(job, envs=job.envs.augmented(process))
        return [survey, fitting, ManyTaskStage(augmented, family.training, fitting)]


class ManyTaskStage(OffPolicyStage):
    """Each episode has a new task."""

    def __init__(self, job: Job, tasks: list[int], fitting: ProcessStage) -> None:
        super().__init__(job, SACLearner, sample_policy)
        self._tasks, self._fitting = tasks, fitting

    def why_not_inherit_buffers(self, fork: Fork) -> str | None:
        is_refitted = self._fitting.done < self._fitting.budget
        return super().why_not_inherit_buffers(fork) or (
            "the process changes" if is_refitted else None
        )

    def episode_options(self, worker: Worker[Any]) -> Options:
        return {"task": self._tasks[worker.rng.integers(len(self._tasks))]}
