"""A buffer for images, which stores each frame once, as uint8."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpirl.errors import UsageError
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.storage.state import State, to_stored

_IMAGES = "obs", "next_obs"


class FrameBuffer(ReplayBuffer):
    """An observation is a stack of the last `depth` frames. A step adds one frame to a ring, and
    an episode's start `depth`. A transition goes when its oldest frame is overwritten.
    """

    def __init__(self, capacity: int, widths: Mapping[str, int], depth: int = 1) -> None:
        super().__init__(capacity, {k: v for k, v in widths.items() if k not in _IMAGES})
        self.widths, self.depth = dict(widths), depth
        self._frames = np.zeros((capacity + depth, widths["obs"] // depth), dtype=np.uint8)
        self._first_frame = np.zeros(capacity, dtype=np.int64)  # of each transition
        self._frames_added = self._first_whole = 0

    @staticmethod
    def row_bytes(widths: Mapping[str, int], depth: int = 1) -> int:
        others = {k: v for k, v in widths.items() if k not in _IMAGES}
        return ReplayBuffer.row_bytes(others) + 8 + widths["obs"] // depth

    @property
    def oldest(self) -> int:
        return max(super().oldest, self._first_whole)

    def add(self, **values: Any) -> None:
        before, after = (values[name].reshape(self.depth, -1) for name in _IMAGES)
        if not np.array_equal(before[1:], after[:-1]):
            raise UsageError(f"an observation is no stack of the last {self.depth} frames")
        for frame in (*(before if self.added == self._episode_start else ()), after[-1]):
            self._frames[self._frames_added % len(self._frames)] = frame
            self._frames_added += 1
        self._first_frame[self.added % self.capacity] = self._frames_added - self.depth - 1
        super().add(**values)
        gone = self._frames_added - len(self._frames)
        while self._first_frame[self.oldest % self.capacity] < gone:
            self._first_whole = self.oldest + 1

    def extend(self, rows: Rows, last: np.ndarray) -> None:
        for number, ends in enumerate(last):
            self.add(**{name: column[number] for name, column in rows.items()})
            if ends:
                self.end_episode()

    def take(self, numbers: np.ndarray) -> Rows:
        span = self._first_frame[numbers % self.capacity, None] + np.arange(self.depth + 1)
        frames = self._frames[span % len(self._frames)]
        stacks = (part.astype(np.float32) for part in (frames[:, :-1], frames[:, 1:]))
        shape = len(numbers), self.widths["obs"]
        images = {name: stack.reshape(shape) for name, stack in zip(_IMAGES, stacks, strict=True)}
        return self.take_table(numbers) | images

    def state_dict(self) -> State:
        return super().state_dict() | {
            "depth": self.depth,
            "frames": to_stored(self._frames[: self._frames_added]),
            "first_frame": to_stored(self._first_frame[: self.added]),
            "frames_added": self._frames_added,
            "first_whole": self._first_whole,
        }

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._frames_added, self._first_whole = state["frames_added"], state["first_whole"]
        self._frames[: self._frames_added] = state["frames"].numpy()
        self._first_frame[: self.added] = state["first_frame"].numpy()
