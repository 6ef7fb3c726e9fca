"""The stage that fits a neural process to a survey, and its loss."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.meta.random_collection import (
    RandomCollectionStage,
    by_task,
    sticky_random_action,
)
from mpirl.engine.stage import Fork
from mpirl.engine.supervised import FittingStage
from mpirl.envs.process_state import restore_callers_state
from mpirl.nets.models.neural_process import NeuralProcess
from mpirl.nets.models.task_belief import kl_from_prior
from mpirl.optim import MpiOptimizer
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng

TARGETS = 32  # of a task, in an update
TESTED_TASKS = 100
FIRST_RATE = 3e-3  # it falls to 0, since few tasks in an update make for a noisy gradient


def process_loss(errors: Tensor, mean: Tensor, variance: Tensor, weight: Tensor) -> Tensor:
    """The weighted mean over the tasks of half the squared errors plus the KL.

    `errors` is [tasks, rows, outcomes].
    """
    return (weight * (errors.square().sum(dim=(1, 2)) / 2 + kl_from_prior(mean, variance))).mean()


class ProcessObjective:
    """A context is a stretch of one episode, as it will be in use, of any length from 0."""

    def __init__(self, process: NeuralProcess, survey: RandomCollectionStage) -> None:
        self._process, self._survey, self._job = process, survey, survey.job
        settings: Any = survey.job.settings
        weights = [survey.family.weight(index, settings.workers) for index in self._job.hosted]
        by_task = np.array(weights, np.float32).repeat(settings.tasks_each)
        self._settings, self._task_weights = settings, self._job.tensor(by_task)

    def loss(self) -> Tensor:
        settings, drawn = self._settings, []
        for worker in self._survey.workers:
            buffers, rng = worker.experience.buffers, worker.rng
            for task in rng.choice(buffers.tasks, settings.tasks_each):
                context, length = buffers.stretch(task, settings.context_size, rng)
                noise = rng.standard_normal(settings.latent_size, np.float32)
                used = np.arange(settings.context_size) < rng.integers(length + 1)
                drawn.append((context, buffers.sample(task, TARGETS, rng), used, noise))
        contexts, targets, masks, noises = map(list, zip(*drawn, strict=True))
        mask = self._job.tensor(np.array(masks, np.float32)[..., None])
        mean, variance = self._process.infer(self._standardized(contexts), mask)
        z = mean + variance.sqrt() * self._job.tensor(np.stack(noises))
        errors = self._process.errors(z, self._standardized(targets))
        return process_loss(errors / settings.decoder_std, mean, variance, self._task_weights)

    def test(self) -> dict[str, Tensor]:
        """On held-out tasks, the squared error of a standardized reward, with context and without.

        Every rank does all of it.
        """
        numbers = range(min(len(self._survey.family.test), TESTED_TASKS))
        contexts, targets = (
            self._standardized([self._walk(n, part) for n in numbers]) for part in (0, 1)
        )
        scores = {}
        for name, used in (("reward_error", 1.0), ("blind_reward_error", 0.0)):
            z, _ = self._process.infer(contexts, torch.full_like(contexts[..., :1], used))
            scores[name] = self._process.errors(z, targets)[..., -1].square().mean()
        return scores

    def _standardized(self, of_tasks: list[Rows]) -> Tensor:
        return self._process.standardized(by_task(of_tasks).to(self._job.device))

    def _walk(self, number: int, part: int) -> Rows:
        task = self._survey.family.test[number]
        env, size = self._job.env, self._settings.context_size
        rng = seeded_rng(self._settings.seed, SeedDomain.HELD_OUT, number, part)
        buffer, action, over = (
            ReplayBuffer(size, self._survey.widths),
            env.actions.random(rng),
            True,
        )
        for _ in range(size):
            if over:
                env.reset(episode_seed(rng), {"task": task})
            step = env.step((action := sticky_random_action(action, rng)).astype(np.float32))
            buffer.add(**step._asdict())
            over = step.ends_episode
        restore_callers_state()
        return buffer.take(np.arange(size))


class ProcessStage(FittingStage):
    def __init__(
        self,
        survey: RandomCollectionStage,
        process: NeuralProcess,
        optimizer: MpiOptimizer,
        updates: int,
    ) -> None:
        job, self._survey = replace(survey.job, name="process"), survey
        super().__init__(job, process, optimizer, ProcessObjective(process, survey), updates)

    def cycle(self, limit: int) -> None:
        self.optimizer.lr = FIRST_RATE * (1 - self.done / self.budget)
        super().cycle(limit)

    def warm_start(self, fork: Fork) -> list[str]:
        """A process that was finished stays frozen, or the latents in SAC's buffers go stale."""
        notes = super().warm_start(fork)
        is_other = fork.changes("env", "env_kwargs", "aggregation", "process_updates")
        if not notes and not is_other and fork.state["done"] == self.budget:
            self.done, self._survey.done = self.budget, self._survey.budget
        return notes
