"""A worker's buffers for its tasks. Each comes into being with its first row."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.replay.transfer import merge_buffer, restored
from mpirl.storage.state import State


def joined(parts: Sequence[Rows]) -> Rows:
    return {name: np.concatenate([rows[name] for rows in parts]) for name in parts[0]}


class TaskBuffers:
    """The `stored` buffers come from datasets: they are drawn from too, and never change."""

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
        """Those that have rows."""
        return sorted(self.own.keys() | self.stored.keys())

    def __getitem__(self, task: int) -> ReplayBuffer:
        """To add to."""
        if task not in self.own:
            self.own[task] = ReplayBuffer(self._capacity, self._widths)
        return self.own[task]

    def sample(self, task: int, count: int, rng: np.random.Generator) -> Rows:
        sources = [part[task] for part in (self.own, self.stored) if task in part]
        places = rng.integers(sum(map(len, sources)), size=count)
        if not sources[1:]:
            return sources[0].take(sources[0].oldest + places)
        own, stored = sources
        is_own = places < len(own)
        return joined(
            [own.take(own.oldest + places[is_own]), stored.take(places[~is_own] - len(own))]
        )

    def stretch(self, task: int, most: int, rng: np.random.Generator) -> tuple[Rows, int]:
        """`most` rows, of which so many follow each other in one episode."""
        sources = [part[task] for part in (self.own, self.stored) if task in part]
        buffer = sources[rng.integers(len(sources))]
        (start,), (end,) = buffer.episode_range(rng.integers(buffer.oldest, buffer.added, 1))
        start = rng.integers(start, max(start, end - most) + 1)
        return buffer.take(np.minimum(start + np.arange(most), end - 1)), min(most, end - start)

    def merge(self, state: State, tasks: Collection[int]) -> bool:
        """Add what a checkpoint holds of these tasks. Whether that was all of it."""
        fitting = [t for t in state if int(t) in tasks and state[t]["widths"] == self._widths]
        for task in fitting:
            merge_buffer(self[int(task)], restored(state[task]))
        return len(fitting) == len(state)

    def state_dict(self) -> State:
        return {str(task): buffer.state_dict() for task, buffer in self.own.items()}

    def load_state_dict(self, state: State) -> None:
        self.own = {}
        for task, buffer in state.items():
            self[int(task)].load_state_dict(buffer)
