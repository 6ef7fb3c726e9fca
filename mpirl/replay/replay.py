"""One worker's memory: a buffer and perhaps demonstrations, read through a sampler."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpirl.envs.stepping import Step
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.lookahead import look_ahead, third_state
from mpirl.replay.mirrors import Reflection, reflect
from mpirl.replay.priorities import Priorities
from mpirl.replay.samplers import UniformSampler
from mpirl.state import Stateful


@dataclass
class Replay(Stateful):
    buffer: ReplayBuffer
    sampler: UniformSampler
    reflections: Sequence[Reflection] = ()
    n_step: int = 1
    demos: ReplayBuffer | None = None  # read by all workers of a rank, and never changed
    demo_rows: int = 0  # in a minibatch, unless priorities decide
    priorities: Priorities | None = None

    def saved_names(self) -> tuple[str, ...]:
        return ("buffer", "sampler", "priorities") if self.priorities else ("buffer", "sampler")

    def add(self, step: Step) -> None:
        self.buffer.add(**self.sampler.columns(step))

    def end_episode(self) -> None:
        self.buffer.end_episode()

    def minibatches(self, count: int, size: int, rng: np.random.Generator) -> Rows:
        """Columns [count, size, width]. With priorities, `count` is 1 and `chance` holds N P(i)."""
        sources = self.buffer, self.demos
        if self.priorities:
            *numbers, chance = self.priorities.draw(size, rng)
            pairs = zip(sources, numbers, strict=True)
            drawn = [(b, self.sampler.read(b, n, rng)) for b, n in pairs if b and len(n)]
        else:
            shown = self.demo_rows if self.buffer else size
            shares = zip(sources, (size - shown, shown), strict=True)
            drawn = [(b, self.sampler.sample(b, count * n, rng)) for b, n in shares if b and n]
        parts = []
        for buffer, rows in drawn:
            rows = self._complete(buffer, rows, rng)
            if self.demos:
                rows["demo"] = np.full_like(rows["reward"], buffer is self.demos)
            parts.append(
                {k: v.reshape(count, len(v) // count, v.shape[1]) for k, v in rows.items()}
            )
        if parts[1:]:
            parts = [{name: np.hstack([part[name] for part in parts]) for name in parts[0]}]
        return parts[0] | ({"chance": chance.reshape(1, size, 1)} if self.priorities else {})

    def latest(self, count: int, rng: np.random.Generator) -> Rows:
        buffer = self.buffer
        return self.read(
            buffer, np.arange(max(buffer.added - count, buffer.oldest), buffer.added), rng
        )

    def read(self, buffer: ReplayBuffer, numbers: np.ndarray, rng: np.random.Generator) -> Rows:
        """These transitions as updates will see them: mirrored, and with hindsight goals."""
        return reflect(self.sampler.read(buffer, numbers, rng), self.reflections, rng)

    def _complete(self, buffer: ReplayBuffer, rows: Rows, rng: np.random.Generator) -> Rows:
        if self.n_step > 1:
            rows |= look_ahead(buffer, self.sampler, rows, self.n_step)
        if self.sampler.three_states:
            rows["third_obs"] = third_state(buffer, self.sampler, rows)
        return reflect(rows, self.reflections, rng)
