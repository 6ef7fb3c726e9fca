"""A preallocated ring of transitions that knows its episodes."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from mpirl.storage.state import State, to_stored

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
        return self.added - self.oldest

    @property
    def oldest(self) -> int:
        return max(self.added - self.capacity, 0)

    def add(self, **values: Any) -> None:
        row = self.added % self.capacity
        for name, column in self._columns.items():
            self._table[row, column] = values[name]
        self._episodes[row] = self._episode_start, _OPEN
        self.added += 1

    def extend(self, rows: Rows, last: np.ndarray) -> None:
        """Add many at once. `last` marks those that end an episode."""
        numbers = self.added + np.arange(len(last))
        bounds = np.concatenate([[self._episode_start], numbers[last] + 1, [_OPEN]])
        in_progress = np.arange(max(self._episode_start, self.oldest), self.added)
        self._episodes[in_progress % self.capacity, 1] = bounds[1]
        kept = slice(-self.capacity, None)
        places, episode = numbers[kept] % self.capacity, (last.cumsum() - last)[kept]
        self._table[places] = np.hstack([rows[name][kept] for name in self._columns])
        self._episodes[places] = np.stack([bounds[episode], bounds[episode + 1]], axis=1)
        self._episode_start, self.added = int(bounds[-2]), self.added + len(last)

    def end_episode(self) -> None:
        kept = np.arange(max(self._episode_start, self.oldest), self.added)
        self._episodes[kept % self.capacity, 1] = self.added
        self._episode_start = self.added

    def take(self, numbers: np.ndarray) -> Rows:
        """Copies of these transitions."""
        return self.take_table(numbers)

    def take_table(self, numbers: np.ndarray) -> Rows:
        """Without the columns that a subclass stores elsewhere."""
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
            "table": to_stored(self._table[: self.added]),
            "episodes": to_stored(self._episodes[: self.added]),
            "episode_start": self._episode_start,
            "added": self.added,
        }

    def load_state_dict(self, state: State) -> None:
        self.added, self._episode_start = state["added"], state["episode_start"]
        self._table[: self.added] = state["table"].numpy()
        self._episodes[: self.added] = state["episodes"].numpy()
