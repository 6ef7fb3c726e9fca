"""Collects the steps of a rank's workers from the rows of one vector environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpirl.envs.process_state import restore_callers_state
from mpirl.envs.vector import FlatVectorEnv, RowSteps, VectorStep
from mpirl.mpi.world import World
from mpirl.rollout.collector import Collector
from mpirl.rollout.exploration import Rngs
from mpirl.rollout.seeding import episode_seed
from mpirl.rollout.worker import MAX_REPLAYED_STEPS, E, Worker


class VectorCollector(Collector[E]):
    """Steps all workers of a rank in one call, and hands each its steps at the end of a cycle.

    A worker's own `env` is never stepped. It holds the row's observation between cycles.
    """

    may_spend_steps_on_resets = True

    def __init__(self, workers: Sequence[Worker[E]], env: FlatVectorEnv, world: World) -> None:
        super().__init__(workers)
        self._env, self._world = env, world
        self._steps: list[VectorStep] = []  # of the cycle in progress
        self._continues = np.zeros(len(workers), bool)

    def start(self, folder: Path) -> list[int]:
        workers = self.workers
        for worker in workers:
            worker.log.open(worker.monitor_path(folder), shared_with=workers[0].log)
        is_resumed = workers[0].episode_seed is not None
        rebuilt = self._replay() if is_resumed and self._env.takes_seeds else [False] * len(workers)
        fresh = {row: worker for row, worker in enumerate(workers) if not rebuilt[row]}
        seeds = {row: worker.forget_episode() for row, worker in fresh.items()}
        if len(seeds) == len(workers):
            self._env.reset(list(seeds.values()))
        elif seeds:
            self._env.reset_rows(seeds)
        restore_callers_state()
        self._continues = super().continues_episode()
        self._show_observations()
        return [worker.index for worker in fresh.values() if is_resumed]

    def obs(self) -> np.ndarray:
        return self._env.obs

    def continues_episode(self) -> np.ndarray:
        return self._continues

    def random_actions(self, rngs: Rngs) -> np.ndarray:
        self._show_observations()  # for their masks
        return super().random_actions(rngs)

    def in_all(self, gained: np.ndarray, workers: int) -> int:
        return int(self._world.allreduce(np.array([gained.sum()])).item())

    def _prepare(self) -> None:
        """Do nothing, since tests have a simulator of their own."""

    def _step(self, actions: Any) -> None:
        step = self._env.step(np.array(actions, np.float32))
        self._steps.append(step)
        ended = step.terminated | step.truncated
        self._continues = step.is_real & ~ended
        if self._env.resets_rows and ended.any():
            rows = np.flatnonzero(ended).tolist()
            seeds = {row: episode_seed(self.workers[row].rng) for row in rows}
            for row, seed in seeds.items():
                self.workers[row].episode_seed = seed
            self._env.reset_rows(seeds)

    def _finish(self, steps: int) -> np.ndarray:
        taken, self._steps = self._steps, []
        for worker, own in zip(self.workers, RowSteps.by_row(taken), strict=True):
            worker.add_steps(own, may_replay=self._env.takes_seeds)
        self._show_observations()
        return np.sum([step.is_real for step in taken], axis=0)

    def _show_observations(self) -> None:
        for worker, obs in zip(self.workers, self._env.obs, strict=True):
            worker.env.obs = obs

    def _replay(self) -> list[bool]:
        """Play each row's episode in progress again, and tell for each whether it came out alike.

        All rows step together, so a shorter episode begins later, and its row idles until then.
        """
        env, workers, rng = self._env, self.workers, np.random.default_rng(0)
        actions = [worker.episode_actions() for worker in workers]
        lengths = np.array([len(own) for own in actions])
        seeds = [worker.episode_seed or 0 for worker in workers]
        expected, returns = super().obs(), np.zeros(len(workers))
        is_alike = np.array([worker.log.length for worker in workers]) == lengths
        env.reset(seeds)
        for left in range(min(lengths.max(), MAX_REPLAYED_STEPS), 0, -1):
            self._show_observations()
            chosen = [worker.env.random_action(rng) for worker in workers]
            for row in np.flatnonzero(is_alike & (lengths >= left)):
                is_alike[row] = workers[row].env.allows(actions[row][-left])
                chosen[row] = actions[row][-left] if is_alike[row] else chosen[row]
            step, is_replayed = env.step(np.array(chosen, np.float32)), lengths >= left
            ended = step.terminated | step.truncated
            returns += step.reward * is_replayed
            is_alike &= ~(ended & is_replayed)
            if restarting := np.flatnonzero(ended | (lengths == left - 1)).tolist():
                env.reset_rows({row: seeds[row] for row in restarting})
        is_alike &= np.isclose(returns, [worker.log.episode_return for worker in workers], 1e-9, 0)
        return (is_alike & (env.obs == expected).all(axis=1)).tolist()
