"""What a neural process learns from: random episodes of the training tasks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.job import Job
from mpirl.algorithms.meta.tasks import TaskData
from mpirl.algorithms.stage import Stage, parts_of
from mpirl.envs.layers import declared_time_limit
from mpirl.envs.stepping import Options, Step
from mpirl.envs.tasks.family import Family
from mpirl.memory import reserve
from mpirl.nets.neural_process import NeuralProcess, row_of
from mpirl.nets.recall import Transition
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.replay.tasks import TaskBuffers, joined
from mpirl.rollout.collector import collect
from mpirl.rollout.worker import Worker
from mpirl.state import Stateful

STEPS_PER_CYCLE = 500
TURN_CHANCE = 0.25
ROWS_FOR_MOMENTS = 256  # of each task


def wander(action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """As a policy's would, an action stands for some steps, and often lies at a bound."""
    return rng.uniform(-2, 2, len(action)).clip(-1, 1) if rng.random() < TURN_CHANCE else action


class SurveyMemory(Stateful):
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


class SurveyStage(Stage):
    """Its unit is one step of every worker. At its end, the process takes the data's scale."""

    saved = (*Stage.saved, "data")
    workers: list[Worker[SurveyMemory]]

    def __init__(self, job: Job, family: Family, process: NeuralProcess) -> None:
        settings: Any = job.settings
        super().__init__(job, settings.survey_steps, parts_of(settings.survey_steps))
        self.family, self._process = family, process
        self.data = TaskData(job, family, settings.task_data)
        self.widths = UniformSampler().widths(job.env.layout.size, job.env.actions.size)
        self.worker_bytes = self.budget * ReplayBuffer.row_bytes(self.widths)
        reserve(self.worker_bytes, "the buffers", "lower --survey_steps", workers=settings.workers)
        self.workers = job.make_workers(self._make_memory)
        for worker in self.workers:
            worker.choose_options = self._options

    def cycle(self, limit: int) -> None:
        count = min(limit, STEPS_PER_CYCLE)
        with self.job.timing("env"):
            collect(self.workers, count, lambda _: self._next_actions())
        self.done += count
        self.steps = self.done * self.job.settings.workers
        if self.done == self.budget:
            drawn = [
                worker.memory.buffers.sample(task, ROWS_FOR_MOMENTS, worker.rng)
                for worker in self.workers
                for task in worker.memory.buffers.tasks
            ]
            self._process.moments.add(by_task(drawn).flatten(0, 1).numpy(), self.job.world)

    def _next_actions(self) -> list[np.ndarray]:
        for worker in self.workers:
            worker.memory.action = wander(worker.memory.action, worker.rng)
        return [worker.memory.action for worker in self.workers]

    def _make_memory(self, index: int) -> SurveyMemory:
        tasks = self.family.share(index, self.job.settings.workers)
        capacity = -(-self.budget // len(tasks)) + (declared_time_limit(self.job.env.env) or 0)
        buffers = TaskBuffers(capacity, self.widths, self.data.buffers(tasks))
        return SurveyMemory(tasks, buffers, self.widths["action"])

    @staticmethod
    def _options(worker: Worker[SurveyMemory]) -> Options:
        return {"task": worker.memory.task}


def by_task(of_tasks: list[Rows]) -> Tensor:
    """A process's rows, [tasks, rows, width]."""
    rows = {name: torch.from_numpy(column) for name, column in joined(of_tasks).items()}
    return row_of(Transition.of(rows)).unflatten(0, (len(of_tasks), -1))
