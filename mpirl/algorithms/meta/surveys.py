"""What a neural process learns from: random episodes of the training tasks; and its loss."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.job import Job
from mpirl.algorithms.meta.tasks import TaskData
from mpirl.algorithms.stage import Stage, parts_of
from mpirl.envs.stepping import Options, Step
from mpirl.envs.tasks.family import Family
from mpirl.nets.neural_process import NeuralProcess, row_of
from mpirl.nets.recall import Transition
from mpirl.nets.task_belief import kl_from_prior
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.samplers import UniformSampler
from mpirl.replay.sizing import require_memory
from mpirl.replay.tasks import TaskBuffers, joined
from mpirl.rollout.streams import Purpose, episode_seed, stream
from mpirl.rollout.worker import Worker
from mpirl.state import Stateful

STEPS_PER_CYCLE = 500
TURN_CHANCE = 0.25
TARGETS = 32  # of a task, in an update
ROWS_FOR_MOMENTS = 256  # of each task
TESTED_TASKS = 100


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
        require_memory(self.worker_bytes, settings.workers, job.world, "survey_steps")
        self.workers = job.make_workers(self._make_memory)
        for worker in self.workers:
            worker.choose_options = self._options

    def cycle(self, limit: int) -> None:
        with self.job.timing("env"):
            for _ in range(min(limit, STEPS_PER_CYCLE)):
                for worker in self.workers:
                    worker.memory.action = wander(worker.memory.action, worker.rng)
                    worker.step(worker.memory.action)
                self.done += 1
        self.steps = self.done * self.job.settings.workers
        if self.done == self.budget:
            drawn = [
                worker.memory.buffers.sample(task, ROWS_FOR_MOMENTS, worker.rng)
                for worker in self.workers
                for task in worker.memory.buffers.tasks
            ]
            self._process.moments.add(_rows(drawn).flatten(0, 1).numpy(), self.job.world)

    def _make_memory(self, index: int) -> SurveyMemory:
        tasks = self.family.share(index, self.job.settings.workers)
        capacity = -(-self.budget // len(tasks)) + self.job.tester.max_steps
        buffers = TaskBuffers(capacity, self.widths, self.data.buffers(tasks))
        return SurveyMemory(tasks, buffers, self.widths["action"])

    @staticmethod
    def _options(worker: Worker[SurveyMemory]) -> Options:
        return {"task": worker.memory.task}


def _rows(of_tasks: list[Rows]) -> Tensor:
    """[tasks, rows, width]."""
    rows, names = joined(of_tasks), ("obs", "action", "reward", "next_obs", "terminated")
    step = Transition(*(torch.from_numpy(rows[name]) for name in names))
    return row_of(step).unflatten(0, (len(of_tasks), -1))


def process_loss(errors: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """The mean over the tasks of half the squared errors [tasks, rows, outcomes], plus the KL."""
    return (errors.square().sum(dim=(1, 2)) / 2 + kl_from_prior(mean, variance)).mean()


class ProcessLesson:
    """A context is a stretch of one episode, as it will be in use, of any length from 0."""

    def __init__(self, process: NeuralProcess, survey: SurveyStage) -> None:
        self._process, self._survey, self._job = process, survey, survey.job
        self._settings: Any = survey.job.settings

    def loss(self) -> Tensor:
        settings, drawn = self._settings, []
        for worker in self._survey.workers:
            buffers, rng = worker.memory.buffers, worker.rng
            for task in rng.choice(buffers.tasks, settings.meta_batch // settings.workers):
                context, length = buffers.stretch(task, settings.context_size, rng)
                noise = rng.standard_normal(settings.latent_size, np.float32)
                used = np.arange(settings.context_size) < rng.integers(length + 1)
                drawn.append((context, buffers.sample(task, TARGETS, rng), used, noise))
        contexts, targets, masks, noises = map(list, zip(*drawn, strict=True))
        mask = self._job.tensor(np.array(masks, np.float32)[..., None])
        mean, variance = self._process.infer(self._standardized(contexts), mask)
        z = mean + variance.sqrt() * self._job.tensor(np.stack(noises))
        errors = self._process.errors(z, self._standardized(targets))
        return process_loss(errors / settings.decoder_std, mean, variance)

    def test(self) -> dict[str, Tensor]:
        """On held-out tasks, the squared error of a standardized reward, with context and without.

        Every rank does all of it.
        """
        tasks = self._survey.family.test[:TESTED_TASKS]
        contexts, targets = (
            self._standardized([self._walk(t, part) for t in tasks]) for part in (0, 1)
        )
        scores = {}
        for name, used in (("reward_error", 1.0), ("blind_reward_error", 0.0)):
            z, _ = self._process.infer(contexts, torch.full_like(contexts[..., :1], used))
            scores[name] = self._process.errors(z, targets)[..., -1].square().mean()
        return scores

    def _standardized(self, of_tasks: list[Rows]) -> Tensor:
        return self._process.standardized(_rows(of_tasks).to(self._job.device))

    def _walk(self, task: int, part: int) -> Rows:
        env, size = self._job.env, self._settings.context_size
        rng = stream(self._settings.seed, Purpose.HELD_OUT, task, part)
        buffer, action, over = (
            ReplayBuffer(size, self._survey.widths),
            env.actions.random(rng),
            True,
        )
        for _ in range(size):
            if over:
                env.reset(episode_seed(rng), {"task": task})
            step = env.step((action := wander(action, rng)).astype(np.float32))
            buffer.add(**step._asdict())
            over = step.ends_episode
        return buffer.take(np.arange(size))
