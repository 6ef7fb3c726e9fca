"""What a neural process learns from: random episodes of the training tasks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.meta.task_buffers import TaskBuffers, joined
from mpirl.algorithms.meta.tasks import TaskData
from mpirl.engine.job import Job
from mpirl.engine.stage import Stage, early_epoch_length
from mpirl.engine.workers import make_workers
from mpirl.envs.layers import declared_time_limit
from mpirl.envs.stepping import Options, Step
from mpirl.envs.tasks.family import Family
from mpirl.memory import reserve
from mpirl.nets.models.neural_process import NeuralProcess, row_of
from mpirl.nets.policy_state import Transition
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.rollout.collector import collect
from mpirl.rollout.worker import Worker
from mpirl.storage.state import Stateful

STEPS_PER_CYCLE = 500
TURN_CHANCE = 0.25
ROWS_FOR_MOMENTS = 256  # of each task


def sticky_random_action(action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As a policy's would, an action stands for some steps, and often lies at a bound."""
    return rng.uniform(-2, 2, len(action)).clip(-1, 1) if rng.random() < TURN_CHANCE else action


class RandomTaskEpisodes(Stateful):
    """Its episodes go through its tasks in turn."""

    saved = ("buffers", "episodes", "action")

    def __init__(self, tasks: list[int], buffers: TaskBuffers, action_size: int) -> None:
        self._tasks, self.buffers = tasks, buffers
        self.episodes, self.action = 0, np.zeros(action_size)

    @property
    def task(self) -> int:
        return self._tasks[self.episodes % len(self._tasks)]

    def add(self, step: Step) -> None:
        self.buffers[self.task].add(**step._asdict())

    def end_episode(self) -> None:
        if self.task in self.buffers.own:
            self.buffers[self.task].end_episode()
        self.episodes += 1


class RandomCollectionStage(Stage):
    """Its unit is one step of every worker. At its end, the process takes the data's scale."""

    saved = (*Stage.saved, "data")
    workers: list[Worker[RandomTaskEpisodes]]

    def __init__(self, job: Job, family: Family, process: NeuralProcess) -> None:
        settings: Any = job.settings
        super().__init__(job, settings.survey_steps, early_epoch_length(settings.survey_steps))
        self.family, self._process = family, process
        self.data = TaskData(job, family, settings.task_data)
        self.widths = UniformSampler().widths(job.env.layout.size, job.env.actions.size)
        self.worker_bytes = self.budget * ReplayBuffer.row_bytes(self.widths)
        reserve(self.worker_bytes, "the buffers", "lower --survey_steps", workers=settings.workers)
        self.workers = make_workers(job, self._make_experience, self._options)

    def cycle(self, limit: int) -> None:
        count = min(limit, STEPS_PER_CYCLE)
        with self.job.stopwatch.timing("env"):
            collect(self.workers, count, lambda _: self._next_actions())
        self.done += count
        self.steps = self.done * self.job.settings.workers
        if self.done == self.budget:
            drawn = [
                worker.experience.buffers.sample(task, ROWS_FOR_MOMENTS, worker.rng)
                for worker in self.workers
                for task in worker.experience.buffers.tasks
            ]
            self._process.moments.add(by_task(drawn).flatten(0, 1).numpy(), self.job.world)

    def _next_actions(self) -> list[np.ndarray]:
        for worker in self.workers:
            worker.experience.action = sticky_random_action(worker.experience.action, worker.rng)
        return [worker.experience.action for worker in self.workers]

    def _make_experience(self, index: int) -> RandomTaskEpisodes:
        tasks = self.family.share(index, self.job.settings.workers)
        capacity = -(-self.budget // len(tasks)) + (declared_time_limit(self.job.env.env) or 0)
        buffers = TaskBuffers(capacity, self.widths, self.data.buffers(tasks))
        return RandomTaskEpisodes(tasks, buffers, self.widths["action"])

    @staticmethod
    def _options(worker: Worker[RandomTaskEpisodes]) -> Options:
        return {"task": worker.experience.task}


def by_task(of_tasks: list[Rows]) -> Tensor:
    """A process's rows, [tasks, rows, width]."""
    rows = {name: torch.from_numpy(column) for name, column in joined(of_tasks).items()}
    return row_of(Transition.of(rows)).unflatten(0, (len(of_tasks), -1))
