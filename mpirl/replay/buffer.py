"""A preallocated ring of transitions that knows its episodes."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from mpirl.state import State, capture

Rows = dict[str, np.ndarray]  # column name -> [rows, width]
_OPEN = np.iinfo(np.int64).max  # the end of the episode in progress


class ReplayBuffer:
    """Transitions are numbered from 0 in the order added; the last `capacity` are kept.

    All columns of a transition lie side by side, so that a sample is one gather.
    """

    def __init__(self, capacity: int, widths: Mapping[str, int]) -> None:
        self.capacity, self.widths = capacity, dict(widths)
        ends = accumulate(widths.values())
        self._columns = {
            name: slice(end - width, end)
            for (name, width), end in zip(widths.items(), ends, strict=True)
        }
        self._table = np.zeros((capacity, sum(widths.values())), dtype=np.float32)
        self._episodes = np.zeros((capacity, 2), dtype=np.int64)  # first number, one past the last
        self._episode_start = 0
        self.added = 0

    @staticmethod
    def row_bytes(widths: Mapping[str, int]) -> int:
        return 4 * sum(widths.values()) + 16

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    @property
    def oldest(self) -> int:
        return self.added - len(self)

    def add(self, **values: Any) -> None:
        row = self.added % self.capacity
        for name, column in self._columns.items():
            self._table[row, column] = values[name]
        self._episodes[row] = self._episode_start, _OPEN
        self.added += 1

    def end_episode(self) -> None:
        kept = np.arange(max(self._episode_start, self.oldest), self.added)
        self._episodes[kept % self.capacity, 1] = self.added
        self._episode_start = self.added

    def take(self, numbers: np.ndarray) -> Rows:
        """Copies of these transitions."""
        table = self._table.take(numbers % self.capacity, axis=0)
        return {name: table[:, column] for name, column in self._columns.items()}

    def take_part(self, numbers: np.ndarray, name: str, part: slice) -> np.ndarray:
        return self._table[:, self._columns[name]][numbers % self.capacity, part]

    def episode_range(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of each transition's episode, as far as it is stored: the first number, and the end."""
        start, end = self._episodes[numbers % self.capacity].T
        return np.maximum(start, self.oldest), np.minimum(end, self.added)

    def state_dict(self) -> State:
        return {
            "widths": self.widths,
            "table": capture(self._table[: len(self)]),
            "episodes": capture(self._episodes[: len(self)]),
            "episode_start": self._episode_start,
            "added": self.added,
        }

    def load_state_dict(self, state: State) -> None:
        self.added, self._episode_start = state["added"], state["episode_start"]
        self._table[: len(self)] = state["table"].numpy()
        self._episodes[: len(self)] = state["episodes"].numpy()

    def absorb(self, state: State) -> int:
        """Append the newest transitions of another buffer's state, and return how many."""
        self.end_episode()
        stored, added = len(state["table"]), state["added"]
        count = min(stored, self.capacity)
        first, renumbering = added - count, self.added - (added - count)
        for numbers in np.array_split(np.arange(first, added), count // 2**16 + 1):
            source, target = numbers % max(stored, 1), (numbers + renumbering) % self.capacity
            self._table[target] = state["table"].numpy()[source]
            episodes = state["episodes"].numpy()[source]
            self._episodes[target] = episodes.clip(first, added) + renumbering
        self._episode_start = self.added = self.added + count
        return count
