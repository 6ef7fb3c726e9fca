"""Carries the memory of a recurrent policy from step to step, and keeps it for the updates."""

import numpy as np
import torch
from torch import Tensor

from mpirl.engine.on_policy.store import RolloutStore
from mpirl.nets.recurrent import RecurrentEncoder
from mpirl.rollout.collector import Collector


class RolloutMemory:
    """The memories of a rank's workers before and after each step of one rollout."""

    def __init__(self, encoder: RecurrentEncoder, collector: Collector[RolloutStore]) -> None:
        self._encoder, self._collector, self._workers = encoder, collector, collector.workers
        self._after = [np.stack([worker.experience.memory for worker in self._workers])]
        self._continues: list[np.ndarray] = []

    def before_step(self) -> np.ndarray:
        """Return each worker's memory, which is zero at an episode's start. Call it once a step."""
        self._continues.append(self._collector.continues_episode()[:, None].astype(np.float32))
        return self._after[-1] * self._continues[-1]

    def after_step(self, memory: np.ndarray) -> None:
        """Note each worker's memory as it is once the policy has seen the step's observation."""
        self._after.append(memory.copy())

    def recompute(self, obs: Tensor) -> None:
        """Replace the memories by those that normalized `obs` [workers, steps, size] lead to."""
        for step, continues in enumerate(self._continues):
            memory = torch.from_numpy(self._after[step] * continues).to(obs.device)
            after = self._encoder.next_memory(self._encoder.rows(obs[:, step], memory))
            self._after[step + 1] = after.cpu().numpy()

    def finish(self, obs: Tensor, next_obs: Tensor) -> tuple[Tensor, Tensor]:
        """Leave each worker its last memory, and return the networks' inputs for all steps.

        The normalized observations are [workers * steps, size]. A next observation gets the memory
        after its step even where the episode ends, since it belongs to that episode.
        """
        for worker, memory in zip(self._workers, self._after[-1], strict=True):
            worker.experience.memory = memory.copy()
        before, after, continues = (
            torch.from_numpy(np.stack(steps, axis=1)).flatten(0, 1).to(obs.device)
            for steps in (self._after[:-1], self._after[1:], self._continues)
        )
        rows = self._encoder.rows
        return rows(obs, before * continues, continues), rows(next_obs, after)
