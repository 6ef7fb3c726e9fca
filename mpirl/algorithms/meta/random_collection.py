"""Collects the random episodes on training tasks that a neural process is fitted to."""

import math

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.meta.task_buffers import TaskBuffers, concatenate_rows
from mpirl.algorithms.meta.tasks import TaskData, TaskSettings
from mpirl.engine.job import Job
from mpirl.engine.stage import Stage, early_epoch_length
from mpirl.engine.workers import make_collector
from mpirl.envs.layers import declared_time_limit
from mpirl.envs.stepping import Options, Step
from mpirl.envs.tasks.family import Family
from mpirl.memory import reserve
from mpirl.nets.models.neural_process import NeuralProcess, row_of
from mpirl.nets.policy_state import Transition
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.rollout.collector import Collector
from mpirl.rollout.worker import Worker
from mpirl.storage.state import Stateful

STEPS_PER_CYCLE = 500
NEW_ACTION_PROBABILITY = 0.25
ROWS_FOR_MOMENTS = 256  # transitions of each task, from which the process standardizes its rows


def sticky_random_action(action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the previous action again, or now and then a new random one.

    Like a trained policy's actions, these last for some steps and often lie at a bound.
    """
    if rng.random() < NEW_ACTION_PROBABILITY:
        return rng.uniform(-2, 2, len(action)).clip(-1, 1)
    return action


class RandomTaskEpisodes(Stateful):
    """One worker's collector of random-action episodes, which cycles through its training tasks and
    stores the steps of each in a buffer.
    """

    saved = ("buffers", "episodes", "action")

    def __init__(self, tasks: list[int], buffers: TaskBuffers, action_size: int) -> None:
        self._tasks, self.buffers = tasks, buffers
        self.episodes = 0  # that have ended
        self.action = np.zeros(action_size)  # the latest

    def next_action(self, rng: np.random.Generator) -> np.ndarray:
        """Choose the worker's next random action."""
        self.action = sticky_random_action(self.action, rng)
        return self.action

    @property
    def task(self) -> int:
        """The index of the meta-RL task on which the present episode is played."""
        return self._tasks[self.episodes % len(self._tasks)]

    def add(self, step: Step) -> None:
        """Store a step in the buffer of the present task."""
        self.buffers[self.task].add(**step._asdict())

    def end_episode(self) -> None:
        """Mark the end of the episode, and move on to the next task."""
        if self.task in self.buffers.own:
            self.buffers[self.task].end_episode()
        self.episodes += 1


class RandomCollectionStage(Stage):
    """The stage that collects random-action episodes on the training tasks, as data for a neural
    process. Its budget counts the steps of one worker.

    At its end, it gives the neural process the statistics by which to standardize the data.
    """

    saved = (*Stage.saved, "data")
    workers: list[Worker[RandomTaskEpisodes]]
    collector: Collector[RandomTaskEpisodes]

    def __init__(self, job: Job, family: Family, process: NeuralProcess, steps: int) -> None:
        settings = job.settings_as(TaskSettings)
        super().__init__(job, steps, early_epoch_length(steps))
        self.family, self._process = family, process
        self.data = TaskData(job, family, settings.task_data)
        self.widths = UniformSampler().widths(job.env.layout.size, job.env.actions.size)
        self.worker_bytes = self.budget * ReplayBuffer.row_bytes(self.widths)
        reserve(self.worker_bytes, "the buffers", "lower --survey_steps", workers=settings.workers)
        self.collector = make_collector(job, self._make_experience, self._options)
        self.workers = self.collector.workers

    def cycle(self, limit: int) -> None:
        count = min(limit, STEPS_PER_CYCLE)
        with self.job.stopwatch.timing("env"):
            gained = self.collector.collect(count, lambda _: self._next_actions())
        self.count_steps(count, gained)
        if self.done == self.budget:
            drawn = [
                worker.experience.buffers.sample(task, ROWS_FOR_MOMENTS, worker.rng)
                for worker in self.workers
                for task in worker.experience.buffers.tasks
            ]
            self._process.moments.add(process_rows(drawn).flatten(0, 1).numpy(), self.job.world)

    def skip(self) -> None:
        """Mark data collection as done, for a run that inherits a trained neural process."""
        self.done = self.budget

    def _next_actions(self) -> list[np.ndarray]:
        return [worker.experience.next_action(worker.rng) for worker in self.workers]

    def _make_experience(self, index: int) -> RandomTaskEpisodes:
        tasks = self.family.share(index, self.job.settings.workers)
        # Tasks change only between episodes, so one may get an episode more than its part.
        capacity = math.ceil(self.budget / len(tasks)) + (
            declared_time_limit(self.job.env.env) or 0
        )
        buffers = TaskBuffers(capacity, self.widths, self.data.buffers(tasks))
        return RandomTaskEpisodes(tasks, buffers, self.widths["action"])

    @staticmethod
    def _options(worker: Worker[RandomTaskEpisodes]) -> Options:
        return {"task": worker.experience.task}


def process_rows(of_tasks: list[Rows]) -> Tensor:
    """Turn equally many transitions of each task into a neural process's rows [tasks, N, width]."""
    rows = {name: torch.from_numpy(column) for name, column in concatenate_rows(of_tasks).items()}
    return row_of(Transition.of(rows)).unflatten(0, (len(of_tasks), -1))
