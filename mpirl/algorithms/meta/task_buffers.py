"""Keeps a separate replay buffer for each meta-RL task of a worker."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.transfer import merge_buffer, restored
from mpirl.storage.state import State


def concatenate_rows(parts: Sequence[Rows]) -> Rows:
    """Join sets of transitions that have the same columns, one after the other."""
    return {name: np.concatenate([rows[name] for rows in parts]) for name in parts[0]}


class TaskBuffers:
    """A worker's replay buffers for meta-RL, one for each task.

    `own` holds the steps that the worker takes, in buffers that are made at their first use.
    `stored` holds transitions from datasets, which are sampled too and never change.
    """

    def __init__(
        self,
        capacity: int,
        widths: Mapping[str, int],
        stored: Mapping[int, ReplayBuffer] | None = None,
    ) -> None:
        self._capacity, self._widths = capacity, dict(widths)
        self.own: dict[int, ReplayBuffer] = {}
        self.stored = dict(stored or {})

    @property
    def tasks(self) -> list[int]:
        """The tasks that have any transitions, in ascending order."""
        return sorted(self.own.keys() | self.stored.keys())

    def __getitem__(self, task: int) -> ReplayBuffer:
        """Return the buffer to which a task's new steps are added, and make it if there is none."""
        if task not in self.own:
            self.own[task] = ReplayBuffer(self._capacity, self._widths)
        return self.own[task]

    def sample(self, task: int, count: int, rng: np.random.Generator) -> Rows:
        """Draw `count` of a task's transitions, uniformly over collected and offline data."""
        sources = self._sources(task)
        indices = rng.integers(sum(map(len, sources)), size=count)
        if len(sources) == 1:
            return sources[0].take(sources[0].oldest + indices)
        own, stored = sources
        is_own = indices < len(own)
        own_rows = own.take(own.oldest + indices[is_own])
        stored_rows = stored.take(indices[~is_own] - len(own))
        return concatenate_rows([own_rows, stored_rows])

    def sample_segment(self, task: int, size: int, rng: np.random.Generator) -> tuple[Rows, int]:
        """Draw up to `size` consecutive transitions from one of a task's episodes.

        Returns `size` rows and the segment's length. A shorter segment is padded with its last row.
        """
        sources = self._sources(task)
        buffer = sources[rng.integers(len(sources))]
        (first,), (end,) = buffer.episode_range(rng.integers(buffer.oldest, buffer.added, 1))
        start = rng.integers(first, max(first, end - size) + 1)
        return buffer.take(np.minimum(start + np.arange(size), end - 1)), min(size, end - start)

    def merge(self, state: State, tasks: Collection[int]) -> bool:
        """Add a checkpoint's transitions of the given tasks to the replay buffers. Return whether
        none of the checkpoint's buffers was left out.
        """
        fitting = [t for t in state if int(t) in tasks and state[t]["widths"] == self._widths]
        for task in fitting:
            merge_buffer(self[int(task)], restored(state[task]))
        return len(fitting) == len(state)

    def state_dict(self) -> State:
        """Return the replay buffers of collected steps, without offline data, for a checkpoint."""
        return {str(task): buffer.state_dict() for task, buffer in self.own.items()}

    def load_state_dict(self, state: State) -> None:
        """Restore the tasks' replay buffers from a checkpoint."""
        self.own = {}
        for task, buffer in state.items():
            self[int(task)].load_state_dict(buffer)

    def _sources(self, task: int) -> list[ReplayBuffer]:
        return [buffers[task] for buffers in (self.own, self.stored) if task in buffers]
