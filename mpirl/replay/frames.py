"""The replay buffer for image observations stores each frame once, as uint8."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpirl.errors import UsageError
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.storage.state import State, to_stored

_IMAGES = "obs", "next_obs"


class FrameBuffer(ReplayBuffer):
    """A replay buffer for observations that are stacks of the last `depth` image frames.

    The frames lie in a ring of their own. A step adds one frame to it, and an episode's start adds
    `depth`. A transition is dropped when its oldest frame is overwritten.
    """

    def __init__(self, capacity: int, widths: Mapping[str, int], depth: int = 1) -> None:
        super().__init__(capacity, {k: v for k, v in widths.items() if k not in _IMAGES})
        self.widths = dict(widths)
        self.depth = depth
        self._frames = np.zeros((capacity + depth, widths["obs"] // depth), dtype=np.uint8)
        self._first_frame = np.zeros(capacity, dtype=np.int64)  # of each transition
        self._frames_added = self._first_whole = 0

    @staticmethod
    def row_bytes(widths: Mapping[str, int], depth: int = 1) -> int:
        """Return the memory that one transition takes, with its one new frame."""
        others = {k: v for k, v in widths.items() if k not in _IMAGES}
        return ReplayBuffer.row_bytes(others) + 8 + widths["obs"] // depth

    @property
    def oldest(self) -> int:
        """The id of the oldest transition whose frames are all still stored."""
        return max(super().oldest, self._first_whole)

    def add(self, **values: Any) -> None:
        """Append one transition, and store only those of its frames that are new."""
        before, after = (values[name].reshape(self.depth, -1) for name in _IMAGES)
        if not np.array_equal(before[1:], after[:-1]):
            raise UsageError(f"an observation is not a stack of the last {self.depth} frames")
        begins_episode = self.added == self._episode_start
        new_frames = [*before, after[-1]] if begins_episode else [after[-1]]
        for frame in new_frames:
            self._frames[self._frames_added % len(self._frames)] = frame
            self._frames_added += 1
        self._first_frame[self.added % self.capacity] = self._frames_added - self.depth - 1
        super().add(**values)
        overwritten = self._frames_added - len(self._frames)
        while self._first_frame[self.oldest % self.capacity] < overwritten:
            self._first_whole = self.oldest + 1

    def extend(self, rows: Rows, last: np.ndarray) -> None:
        """Append many transitions, one by one. `last` marks those that end an episode."""
        for index, ends in enumerate(last):
            self.add(**{name: column[index] for name, column in rows.items()})
            if ends:
                self.end_episode()

    def take(self, transition_ids: np.ndarray) -> Rows:
        """Return copies of these transitions, with their frames stacked again as float32."""
        span = self._first_frame[transition_ids % self.capacity, None] + np.arange(self.depth + 1)
        frames = self._frames[span % len(self._frames)]
        stacks = (part.astype(np.float32) for part in (frames[:, :-1], frames[:, 1:]))
        shape = len(transition_ids), self.widths["obs"]
        images = {name: stack.reshape(shape) for name, stack in zip(_IMAGES, stacks, strict=True)}
        return self.take_table(transition_ids) | images

    def state_dict(self) -> State:
        """Return the stored transitions and their frames, for a checkpoint."""
        return super().state_dict() | {
            "depth": self.depth,
            "frames": to_stored(self._frames[: self._frames_added]),
            "first_frame": to_stored(self._first_frame[: self.added]),
            "frames_added": self._frames_added,
            "first_whole": self._first_whole,
        }

    def load_state_dict(self, state: State) -> None:
        """Restore the buffer's transitions and image frames from a checkpoint."""
        super().load_state_dict(state)
        self._frames_added = state["frames_added"]
        self._first_whole = state["first_whole"]
        self._frames[: self._frames_added] = state["frames"].numpy()
        self._first_frame[: self.added] = state["first_frame"].numpy()
