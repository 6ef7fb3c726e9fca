"""The loss and the training stage that fit a neural process to random episodes, so that it learns
to infer the task in meta-RL.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.meta.random_collection import (
    RandomCollectionStage,
    process_rows,
    sticky_random_action,
)
from mpirl.algorithms.meta.tasks import TaskSettings
from mpirl.engine.stage import Fork
from mpirl.engine.supervised import FittingStage
from mpirl.nets.models.neural_process import NeuralProcess
from mpirl.nets.models.task_belief import kl_from_prior
from mpirl.optim import MpiOptimizer
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.rollout.episodes import Episode, EpisodeCap
from mpirl.rollout.seeding import SeedDomain, episode_seed, seeded_rng

TARGETS_PER_TASK = 32  # transitions whose outcomes an update predicts
MAX_TESTED_TASKS = 100
INITIAL_LR = 3e-3  # it falls to 0, since few tasks in an update make for a noisy gradient


def process_loss(errors: Tensor, mean: Tensor, variance: Tensor, weight: Tensor) -> Tensor:
    """Return a neural process's negative evidence lower bound: half the squared prediction errors,
    plus the KL divergence of the latent vector from its prior.

    `errors` is [tasks, rows, values]. The result is the mean over the tasks, each times `weight`.
    """
    return (weight * (errors.square().sum(dim=(1, 2)) / 2 + kl_from_prior(mean, variance))).mean()


class ProcessObjective:
    """The loss of a neural process on the collected episodes, and its errors on held-out tasks.

    A context is a segment of one episode, of any length from 0, as it will be when a policy acts.
    """

    def __init__(
        self, process: NeuralProcess, collection: RandomCollectionStage, decoder_std: float
    ) -> None:
        self._process, self._collection, self._decoder_std = process, collection, decoder_std
        self._job = job = collection.job
        self._settings = settings = job.settings_as(TaskSettings)
        weights = [collection.family.weight(index, settings.workers) for index in job.hosted]
        task_weights = np.array(weights, np.float32).repeat(settings.tasks_per_worker)
        self._task_weights = job.tensor(task_weights)

    def loss(self) -> Tensor:
        settings = self._settings
        contexts, targets, masks, noises = [], [], [], []
        for worker in self._collection.workers:
            buffers, rng = worker.experience.buffers, worker.rng
            for task in rng.choice(buffers.tasks, settings.tasks_per_worker):
                context, length = buffers.sample_segment(task, settings.context_size, rng)
                contexts.append(context)
                noises.append(rng.standard_normal(settings.latent_size, np.float32))
                masks.append(np.arange(settings.context_size) < rng.integers(length + 1))
                targets.append(buffers.sample(task, TARGETS_PER_TASK, rng))
        mask = self._job.tensor(np.array(masks, np.float32)[..., None])
        mean, variance = self._process.infer(self._standardized(contexts), mask)
        z = mean + variance.sqrt() * self._job.tensor(np.stack(noises))
        errors = self._process.errors(z, self._standardized(targets))
        return process_loss(errors / self._decoder_std, mean, variance, self._task_weights)

    def test(self) -> dict[str, Tensor]:
        """Return the neural process's squared error in predicting standardized rewards on held-out
        tasks, both with and without context transitions of the task.

        Every rank computes all of it.
        """
        numbers = range(min(len(self._collection.family.test), MAX_TESTED_TASKS))
        contexts = self._standardized([self._held_out_steps(number, 0) for number in numbers])
        targets = self._standardized([self._held_out_steps(number, 1) for number in numbers])
        scores = {}
        for name, mask_value in (("reward_error", 1.0), ("blind_reward_error", 0.0)):
            z, _ = self._process.infer(contexts, torch.full_like(contexts[..., :1], mask_value))
            scores[name] = self._process.errors(z, targets)[..., -1].square().mean()
        return scores

    def _standardized(self, of_tasks: list[Rows]) -> Tensor:
        return self._process.standardized(process_rows(of_tasks).to(self._job.device))

    def _held_out_steps(self, number: int, draw: int) -> Rows:
        """Take `context_size` random steps on a held-out task. Each `draw` gives other steps."""
        env, size = self._job.env, self._settings.context_size
        options = {"task": self._collection.family.test[number]}
        rng = seeded_rng(self._settings.seed, SeedDomain.HELD_OUT, number, draw)
        buffer = ReplayBuffer(size, self._collection.widths)
        action = env.random_action(rng)

        def act(_: np.ndarray) -> np.ndarray:
            nonlocal action
            action = sticky_random_action(action, rng)
            return action.astype(np.float32)

        while buffer.added < size:
            cap = EpisodeCap(env.env, size - buffer.added)
            for step in Episode(env, episode_seed(rng), options, cap).play(act):
                buffer.add(**step._asdict())
        return buffer.take(np.arange(size))


class ProcessStage(FittingStage):
    """The stage that fits the neural process, at a learning rate that falls linearly to 0."""

    def __init__(
        self,
        collection: RandomCollectionStage,
        process: NeuralProcess,
        optimizer: MpiOptimizer,
        updates: int,
        decoder_std: float,
    ) -> None:
        job = replace(collection.job, name="process")
        objective = ProcessObjective(process, collection, decoder_std)
        super().__init__(job, process, optimizer, objective, updates)
        self._collection = collection

    @property
    def is_finished(self) -> bool:
        """Whether the neural process has had all of its training updates, and so is frozen."""
        return self.done >= self.budget

    def cycle(self, limit: int) -> None:
        self.optimizer.lr = INITIAL_LR * (1 - self.done / self.budget)
        super().cycle(limit)

    def warm_start(self, fork: Fork) -> list[str]:
        """Start from another run's neural process, and skip data collection and training if it was
        fully trained.

        Further updates would change the meaning of the latent task vectors in SAC's replay buffer.
        """
        notes = super().warm_start(fork)
        is_other = fork.changes("env", "env_kwargs", "aggregation", "process_updates")
        if not notes and not is_other and fork.state["done"] == self.budget:
            self.done = self.budget
            self._collection.skip()
        return notes
