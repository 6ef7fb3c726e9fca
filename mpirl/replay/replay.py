"""One worker's memory: a buffer, read through a sampler."""

from collections.abc import Sequence

import numpy as np

from mpirl.envs.stepping import Step
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.mirrors import Reflection, reflect
from mpirl.replay.samplers import UniformSampler
from mpirl.state import Stateful


class Replay(Stateful):
    saved = ("buffer", "sampler")

    def __init__(
        self, buffer: ReplayBuffer, sampler: UniformSampler, reflections: Sequence[Reflection] = ()
    ) -> None:
        self.buffer, self.sampler, self.reflections = buffer, sampler, reflections

    def add(self, step: Step) -> None:
        self.buffer.add(**self.sampler.columns(step))

    def end_episode(self) -> None:
        self.buffer.end_episode()

    def sample(self, count: int, rng: np.random.Generator) -> Rows:
        return reflect(self.sampler.sample(self.buffer, count, rng), self.reflections, rng)

    def latest(self, count: int, rng: np.random.Generator) -> Rows:
        """The newest transitions as updates will see them, with hindsight goals."""
        buffer = self.buffer
        numbers = np.arange(max(buffer.added - count, buffer.oldest), buffer.added)
        return reflect(self.sampler.read(buffer, numbers, rng), self.reflections, rng)
