"""The replay buffer is a preallocated ring of transitions that knows their episodes."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from mpirl.storage.state import State, to_stored

Rows = dict[str, np.ndarray]  # column name -> [rows, width]
_OPEN = np.iinfo(np.int64).max  # the end of the episode in progress


class ReplayBuffer:
    """A ring buffer that keeps the newest `capacity` transitions, as columns of float32.

    `widths` gives the number of values in each column. A transition's id is the number of
    transitions that were added before it, so the stored ids are `range(oldest, added)`. All columns
    of a transition lie side by side, so that a sample is one gather.
    """

    def __init__(self, capacity: int, widths: Mapping[str, int]) -> None:
        self.capacity = capacity
        self.widths = dict(widths)
        ends = accumulate(widths.values())
        self._columns = {
            name: slice(end - width, end)
            for (name, width), end in zip(widths.items(), ends, strict=True)
        }
        self._table = np.zeros((capacity, sum(widths.values())), dtype=np.float32)
        self._episodes = np.zeros((capacity, 2), dtype=np.int64)  # first id, one past the last
        self._episode_start = 0
        self.added = 0

    @staticmethod
    def row_bytes(widths: Mapping[str, int]) -> int:
        """Return the memory that one transition takes in a buffer with these columns."""
        return 4 * sum(widths.values()) + 16  # float32 values, and two int64 for the episode

    def __len__(self) -> int:
        return self.added - self.oldest

    @property
    def oldest(self) -> int:
        """The id of the oldest transition that is still stored."""
        return max(self.added - self.capacity, 0)

    def add(self, **values: Any) -> None:
        """Append one transition, given as a value for each column. Other keywords are ignored."""
        row = self.added % self.capacity
        for name, column in self._columns.items():
            self._table[row, column] = values[name]
        self._episodes[row] = self._episode_start, _OPEN
        self.added += 1

    def extend(self, rows: Rows, last: np.ndarray) -> None:
        """Append many transitions at once. `last` marks those that end an episode."""
        transition_ids = self.added + np.arange(len(last))
        bounds = np.concatenate([[self._episode_start], transition_ids[last] + 1, [_OPEN]])
        in_progress = np.arange(max(self._episode_start, self.oldest), self.added)
        self._episodes[in_progress % self.capacity, 1] = bounds[1]
        kept = slice(-self.capacity, None)
        indices = transition_ids[kept] % self.capacity
        episode = (last.cumsum() - last)[kept]  # for each new row, how many episodes end before it
        self._table[indices] = np.hstack([rows[name][kept] for name in self._columns])
        self._episodes[indices] = np.stack([bounds[episode], bounds[episode + 1]], axis=1)
        self._episode_start = int(bounds[-2])
        self.added += len(last)

    def end_episode(self) -> None:
        """Close the episode in progress, so that the next transition begins a new one."""
        kept = np.arange(max(self._episode_start, self.oldest), self.added)
        self._episodes[kept % self.capacity, 1] = self.added
        self._episode_start = self.added

    def take(self, transition_ids: np.ndarray) -> Rows:
        """Return copies of the transitions with these ids, each column [count, width]."""
        table = self._table.take(transition_ids % self.capacity, axis=0)
        return {name: table[:, column] for name, column in self._columns.items()}

    def take_part(self, transition_ids: np.ndarray, name: str, part: slice) -> np.ndarray:
        """Return a slice of the values in the column `name`, for each of these transitions."""
        return self._table[:, self._columns[name]][transition_ids % self.capacity, part]

    def episode_range(self, transition_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the range of ids that each transition's episode spans, as far as it is stored.

        The first array holds the first ids, and the second the ids one past the last.
        """
        start, end = self._episodes[transition_ids % self.capacity].T
        return np.maximum(start, self.oldest), np.minimum(end, self.added)

    def state_dict(self) -> State:
        """Return the stored transitions and the bounds of their episodes, for a checkpoint."""
        return {
            "widths": self.widths,
            "table": to_stored(self._table[: self.added]),
            "episodes": to_stored(self._episodes[: self.added]),
            "episode_start": self._episode_start,
            "added": self.added,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore the buffer's transitions and episodes from a checkpoint."""
        self.added = state["added"]
        self._episode_start = state["episode_start"]
        self._table[: self.added] = state["table"].numpy()
        self._episodes[: self.added] = state["episodes"].numpy()
