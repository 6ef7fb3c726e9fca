"""Defines a worker's replay memory: its buffer, any demonstrations, and how both are sampled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpirl.envs.stepping import Step
from mpirl.envs.vector import RowSteps
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.lookahead import look_ahead, third_state
from mpirl.replay.mirrors import Reflection, reflect
from mpirl.replay.priorities import Priorities
from mpirl.replay.samplers import UniformSampler
from mpirl.replay.shifts import RandomShift
from mpirl.replay.transfer import merge_buffer, restored
from mpirl.storage.state import Declaration, State, Stateful

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2  # its multiples spread most evenly over [0, 1)


def demo_rows(mean: float, worker: int, updates: range) -> np.ndarray:
    """Return the number of demonstrations in a worker's minibatch for each of the `updates`.

    Where `mean` is not a whole number, the workers take turns to round it up. So every worker has
    that mean in the long run, and every whole batch is within one row of the fraction asked for.
    """
    mean = round(mean, 9)  # a fraction such as 3/47 times its batch may miss the whole number
    turn = np.array(updates) * _GOLDEN_RATIO % 1
    before = np.floor(turn + worker * mean)
    return (np.floor(turn + (worker + 1) * mean) - before).astype(np.int64)


@dataclass
class Replay(Stateful):
    """A worker's replay memory, which stores its steps and draws its minibatches."""

    buffer: ReplayBuffer
    sampler: UniformSampler
    reflections: Sequence[Reflection] = ()
    n_step: int = 1
    demos: ReplayBuffer | None = None  # read by all workers of a rank, and never changed
    priorities: Priorities | None = None
    saves_buffer: bool = True  # false for one that each launch fills from a dataset
    shifts: Sequence[RandomShift] = ()

    def declared_state(self) -> Declaration:
        """Name the attributes that a checkpoint holds."""
        declared = ("buffer", "sampler") if self.saves_buffer else ("sampler",)
        return (*declared, "priorities") if self.priorities else declared

    def inherit(self, old_replays: Sequence[State]) -> str | None:
        """Copy the transitions of another run's replay buffers into this one, for a warm start.

        Return a message for the user if some could not be kept, and otherwise None.
        """
        offered = 0
        for old in old_replays:
            if old.get("buffer", {}).get("widths") != self.buffer.widths:
                return "not kept, since their columns changed: the buffers"
            other = restored(old["buffer"])
            merge_buffer(self.buffer, other)
            offered += len(other)
        if offered > len(self.buffer):
            return "not kept, since buffer_size is too small: the oldest transitions"
        return None

    def add(self, step: Step) -> None:
        """Store one step of the environment in the replay buffer."""
        self.buffer.add(**self.sampler.columns(step))

    def add_steps(self, steps: RowSteps) -> None:
        """Store the transitions among a vector environment's steps in this worker's row."""
        for step in steps.transitions():
            self.add(step)
            if step.ends_episode:
                self.end_episode()

    def end_episode(self) -> None:
        """Mark the end of an episode in the replay buffer, so the next step begins a new one."""
        self.buffer.end_episode()

    def minibatches(
        self, count: int, size: int, rng: np.random.Generator, demo_counts: np.ndarray | int = 0
    ) -> Rows:
        """Draw `count` minibatches of `size` transitions, as columns [count, size, ...].

        Each minibatch ends with its entry of `demo_counts` demonstrations. Priorities decide that
        number themselves; then `count` is 1, and the column `probability` holds N P(i).
        """
        drawn = []
        if self.priorities:
            own_ids, demo_ids, probability = self.priorities.draw(size, rng)
            demo_counts = len(demo_ids)
        elif not self.buffer:
            demo_counts = size
        is_demo = np.arange(size) >= size - np.broadcast_to(demo_counts, count)[:, None]
        for buffer, is_from_buffer in ((self.buffer, ~is_demo), (self.demos, is_demo)):
            if not is_from_buffer.any():
                continue
            assert buffer is not None
            sampler = self._sampler_of(buffer)
            if self.priorities:
                transition_ids = demo_ids if buffer is self.demos else own_ids
                rows = sampler.read(buffer, transition_ids, rng)
            else:
                rows = sampler.sample(buffer, int(is_from_buffer.sum()), rng)
            drawn.append((buffer, rows))
        batches = _interleaved([self._complete(*part, rng) for part in drawn], is_demo)
        if self.demos:
            batches["demo"] = is_demo[..., None].astype(np.float32)
        if self.priorities:
            batches["probability"] = probability.reshape(1, size, 1)
        return batches

    def latest(self, count: int, rng: np.random.Generator) -> Rows:
        """Return the buffer's newest `count` transitions, mirrored and relabelled like samples."""
        buffer = self.buffer
        first = max(buffer.added - count, buffer.oldest)
        return self.read(buffer, np.arange(first, buffer.added), rng)

    def read(
        self, buffer: ReplayBuffer, transition_ids: np.ndarray, rng: np.random.Generator
    ) -> Rows:
        """Return these transitions as updates will see them: mirrored, with hindsight goals."""
        return reflect(
            self._sampler_of(buffer).read(buffer, transition_ids, rng), self.reflections, rng
        )

    def _sampler_of(self, buffer: ReplayBuffer) -> UniformSampler:
        return self.sampler.for_demonstrations() if buffer is self.demos else self.sampler

    def _complete(self, buffer: ReplayBuffer, rows: Rows, rng: np.random.Generator) -> Rows:
        """Add later steps to sampled transitions, as for n-step returns, and augment them."""
        if self.n_step > 1:
            rows |= look_ahead(buffer, self.sampler, rows, self.n_step)
        if self.sampler.contents.successor:
            rows["third_obs"] = third_state(buffer, self.sampler, rows)
        for shift in self.shifts:
            shift.apply(rows, rng)
        return reflect(rows, self.reflections, rng)


def _interleaved(parts: Sequence[Rows], is_demo: np.ndarray) -> Rows:
    """Merge replay samples and demonstrations into minibatches, as the mask `is_demo` says."""
    if len(parts) == 1:
        return {name: v.reshape(*is_demo.shape, *v.shape[1:]) for name, v in parts[0].items()}
    own, demos = parts
    batches = {}
    for name, column in own.items():
        batches[name] = np.empty((*is_demo.shape, *column.shape[1:]), column.dtype)
        batches[name][~is_demo] = column
        batches[name][is_demo] = demos[name]
    return batches
