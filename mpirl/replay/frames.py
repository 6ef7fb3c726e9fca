"""The replay buffer for observations with images stores each frame once, as uint8."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpirl.errors import UsageError
from mpirl.replay.buffer import ReplayBuffer, Rows
from mpirl.storage.state import State, to_stored

_OBSERVATIONS = "obs", "next_obs"
Spans = Sequence[Sequence[int]]  # where each image starts and stops in a flat observation


def _table_widths(widths: Mapping[str, int], images: Spans) -> dict[str, int]:
    pixels = sum(stop - start for start, stop in images)
    return {name: width - pixels * (name in _OBSERVATIONS) for name, width in widths.items()}


class FrameBuffer(ReplayBuffer):
    """A replay buffer for observations whose `images` are stacks of the last `depth` frames.

    The frames lie in a ring of their own, and all else in the table. A step adds one frame of each
    image, and an episode's start adds `depth`. A transition is dropped when its oldest frame is
    overwritten.
    """

    def __init__(self, capacity: int, widths: Mapping[str, int], images: Spans, depth: int) -> None:
        super().__init__(capacity, _table_widths(widths, images))
        self.widths = dict(widths)
        self.depth = depth
        self._images = [slice(*span) for span in images]
        is_pixel = np.zeros(widths["obs"], bool)
        for image in self._images:
            is_pixel[image] = True
        self._others = np.flatnonzero(~is_pixel)
        self._frames = np.zeros((capacity + depth, is_pixel.sum() // depth), dtype=np.uint8)
        self._first_frame = np.zeros(capacity, dtype=np.int64)  # of each transition
        self._frames_added = self._first_whole = 0

    @staticmethod
    def row_bytes(widths: Mapping[str, int], images: Spans = (), depth: int = 1) -> int:
        """Return the memory that one transition takes, with its one new frame."""
        in_table = _table_widths(widths, images)
        return ReplayBuffer.row_bytes(in_table) + 8 + (widths["obs"] - in_table["obs"]) // depth

    @property
    def oldest(self) -> int:
        """The id of the oldest transition whose frames are all still stored."""
        return max(super().oldest, self._first_whole)

    def add(self, **values: Any) -> None:
        """Append one transition, and store only those of its frames that are new."""
        before, after = (self._frames_of(values[name]) for name in _OBSERVATIONS)
        if not np.array_equal(before[1:], after[:-1]):
            raise UsageError(f"an observation is not a stack of the last {self.depth} frames")
        begins_episode = self.added == self._episode_start
        for frame in [*before, after[-1]] if begins_episode else [after[-1]]:
            stored = self._frames[self._frames_added % len(self._frames)]
            stored[:] = frame
            if not np.array_equal(stored, frame):
                raise UsageError(
                    "an image holds other values than the integers from 0 to 255 that its space "
                    "declares: give the space a dtype and bounds that fit"
                )
            self._frames_added += 1
        self._first_frame[self.added % self.capacity] = self._frames_added - self.depth - 1
        super().add(**values | {name: values[name][self._others] for name in _OBSERVATIONS})
        overwritten = self._frames_added - len(self._frames)
        while self._first_frame[self.oldest % self.capacity] < overwritten:
            self._first_whole = self.oldest + 1

    def _frames_of(self, obs: np.ndarray) -> np.ndarray:
        """Return a flat observation's frames [depth, pixels], each with that of every image."""
        return np.hstack([obs[image].reshape(self.depth, -1) for image in self._images])

    def extend(self, rows: Rows, last: np.ndarray) -> None:
        """Append many transitions, one by one. `last` marks those that end an episode."""
        for index, ends in enumerate(last):
            self.add(**{name: column[index] for name, column in rows.items()})
            if ends:
                self.end_episode()

    def take(self, transition_ids: np.ndarray) -> Rows:
        """Return copies of these transitions, with whole observations in float32."""
        rows, count = super().take(transition_ids), len(transition_ids)
        span = self._first_frame[transition_ids % self.capacity, None] + np.arange(self.depth + 1)
        frames = self._frames[span % len(self._frames)]
        for name, stack in zip(_OBSERVATIONS, (frames[:, :-1], frames[:, 1:]), strict=True):
            whole, start = np.empty((count, self.widths[name]), np.float32), 0
            whole[:, self._others] = rows[name]
            for image in self._images:
                size = image.stop - image.start
                stop = start + size // self.depth
                whole[:, image], start = stack[..., start:stop].reshape(count, size), stop
            rows[name] = whole
        return rows

    def take_part(self, transition_ids: np.ndarray, name: str, part: slice) -> np.ndarray:
        """Return a slice of the values in the column `name`, for each of these transitions."""
        if name not in _OBSERVATIONS:
            return super().take_part(transition_ids, name, part)
        start, stop, _ = part.indices(self.widths[name])
        first, end = np.searchsorted(self._others, [start, stop])
        if end - first == stop - start:  # it holds no pixels, as a goal does not
            return super().take_part(transition_ids, name, slice(first, end))
        return self.take(transition_ids)[name][:, part]

    def state_dict(self) -> State:
        """Return the stored transitions and their frames, for a checkpoint."""
        return super().state_dict() | {
            "depth": self.depth,
            "images": [[image.start, image.stop] for image in self._images],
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
