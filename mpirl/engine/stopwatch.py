"""Measures where a rank's time goes, for the log's `time/` keys."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from mpirl.mpi.world import World


class Stopwatch:
    """A timer that adds up the seconds spent in each activity, such as "env" or "learn"."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._seconds = defaultdict[str, float](float)

    @contextmanager
    def timing(self, activity: str) -> Iterator[None]:
        """Book the block's time to `activity`, and its time in collectives to "wait"."""
        started, waited_before = time.perf_counter(), self._world.wait_seconds
        yield
        waited = self._world.wait_seconds - waited_before
        self._seconds[activity] += time.perf_counter() - started - waited
        self._seconds["wait"] += waited

    def take_seconds(self, activity: str) -> float:
        """Return the seconds spent in an activity since the last call, and reset its timer."""
        return self._seconds.pop(activity, 0.0)
