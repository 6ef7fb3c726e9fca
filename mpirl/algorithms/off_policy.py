"""The cycle of every off-policy algorithm: a fixed number of steps, then the updates now due."""

import math
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Kit, Learner
from mpirl.algorithms.stage import Stage
from mpirl.algorithms.trainer import Trainer
from mpirl.envs.stepping import Options, Step
from mpirl.errors import TrainingError
from mpirl.nets.arithmetic import computing_with
from mpirl.nets.policy import Policy
from mpirl.replay.transfer import absorb, restored
from mpirl.rewards.shaping import TASK_REWARD, Rewards
from mpirl.rollout.collector import collect
from mpirl.rollout.episodes import Scores
from mpirl.rollout.exploration import Exploration, Streams
from mpirl.rollout.streams import Purpose, stream
from mpirl.rollout.worker import Worker
from mpirl.state import State


class TrainerStage(Stage):
    """A stage whose policy, and most of whose state, are those of a `Trainer`."""

    policy: Policy

    def __init__(self, job: Job, trainer: Trainer, budget: int, epoch_length: int) -> None:
        super().__init__(job, budget, epoch_length)
        self.trainer, self.settings, tested = trainer, trainer.settings, job.tester.env
        actor, recall = trainer.learner.tested_actor(), trainer.learner.recall() or job.recall
        self.policy = Policy(trainer.normalizer, actor, tested.actions, recall, tested.layout)

    def state_dict(self) -> State:
        return super().state_dict() | self.trainer.state_dict()

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.trainer.load_state_dict(state)

    def write_files(self, folder: Path) -> None:
        self.trainer.rewards.write_files(folder)

    def score(self, steps: list[Step]) -> Scores:
        return {} if self.policy.recall else self.trainer.score(steps)

    def start_from_policy(self, policy: Policy) -> None:
        super().start_from_policy(policy)
        self.trainer.start_from_policy(policy)

    def adopt(
        self, shared: State, inherited: Callable[[int], Iterable[State]], changed: Collection[str]
    ) -> list[str]:
        return self.trainer.adopt(shared, changed)

    def learn_until(self, updates: int, *, anneal: bool = True) -> None:
        """Collective."""
        try:
            self.trainer.learn(range(self.updates + 1, updates + 1), self.job.prefix, anneal=anneal)
        except TrainingError as error:
            raise TrainingError(f"{error}, at step {self.steps}") from error
        self.updates = max(self.updates, updates)


class OffPolicyStage(TrainerStage):
    """Its unit is one step of every worker. `make_learner` is called with (settings, kit)."""

    workers: list[Worker[Any]]

    def __init__(
        self,
        job: Job,
        make_learner: Callable[[Any, Kit], Learner],
        exploration: Exploration,
        *,
        rewards: Rewards = TASK_REWARD,
        images: bool = False,
    ) -> None:
        trainer = Trainer(job, make_learner, rewards, images=images)
        settings, self.exploration = trainer.settings, exploration
        super().__init__(job, trainer, settings.num_timesteps, settings.epoch_steps)
        if 0 < self.budget <= settings.start_steps:
            job.notes.append("the budget ends within start_steps, so nothing will be learned")
        self.worker_bytes = min(settings.buffer_size, self.budget) * trainer.memories.row_bytes
        self.workers = job.make_workers(self.make_memory)
        for worker in self.workers:
            worker.choose_options = self.episode_options
        trainer.readers, self.streams = self.workers, [worker.rng for worker in self.workers]

    def make_memory(self, index: int) -> Any:
        return self.trainer.memories.empty()

    def episode_options(self, worker: Worker[Any]) -> Options:
        """For the reset that begins a worker's next episode."""
        return None

    @property
    def warming_up(self) -> bool:
        return self.done < self.settings.start_steps

    def act(self, streams: Streams) -> np.ndarray:
        """An action for each worker."""
        if self.warming_up:
            return np.stack([*map(self.job.env.actions.random, streams)])
        return self.explore(self.current_obs(), streams)

    def explore(self, obs: Tensor, streams: Streams) -> np.ndarray:
        return self.exploration(self.trainer.learner.actor, self.trainer.normalizer(obs), streams)

    def current_obs(self) -> Tensor:
        return self.job.tensor(np.stack([worker.env.obs for worker in self.workers]))

    def cycle(self, limit: int) -> None:
        settings = self.settings
        count = min(settings.cycle_steps, limit)
        with self.job.timing("env"), computing_with(self.job.arithmetic.in_float32()):
            self._collect(count)
        with self.job.timing("learn"):
            self.trainer.observe([w.memory.latest(count, w.rng) for w in self.workers])
            # The small term keeps a product such as 10 * 0.3 from falling below its integer.
            due = math.floor((self.done - settings.start_steps) * settings.updates_per_step + 1e-6)
            self.learn_until(due)

    def adopt(
        self, shared: State, inherited: Callable[[int], Iterable[State]], changed: Collection[str]
    ) -> list[str]:
        notes = super().adopt(shared, inherited, changed)
        if "env" in changed or "env_kwargs" in changed:
            return [*notes, "not kept, since the environment changed: the buffers"]
        self.trainer.sparse &= shared.get("sparse", True)
        return notes + self.adopt_memories(inherited)

    def adopt_memories(self, inherited: Callable[[int], Iterable[State]]) -> list[str]:
        notes: list[str] = []
        for worker in self.workers:
            buffer, offered = worker.memory.buffer, 0
            for state in inherited(worker.index):
                old = (state.get("memory") or {}).get("buffer", {})
                if old.get("widths") != buffer.widths:
                    return ["not kept, since their columns changed: the buffers"]
                absorb(buffer, other := restored(old))
                offered += len(other)
            if offered > len(buffer):
                notes.append("not kept, since buffer_size is too small: the oldest transitions")
        return notes

    def _noise_streams(self) -> Streams:
        """Seeded anew at each step, they repeat their draws and need no place in a checkpoint."""
        seed, repeat = self.settings.seed, self.settings.noise_repeat
        if repeat == 1:
            return self.streams
        return [stream(seed, Purpose.HELD_NOISE, i, self.done // repeat) for i in self.job.hosted]

    def _collect(self, count: int) -> None:
        def next_actions(_: int) -> np.ndarray:
            actions = self.act(self._noise_streams())
            self.done += 1
            return actions

        collect(self.workers, count, next_actions)
        self.steps = self.done * self.settings.workers
