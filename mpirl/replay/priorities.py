"""Prioritized replay (Schaul et al. 2016), with one mass over demonstrations and a buffer."""

import math
from dataclasses import dataclass

import numpy as np

from mpirl.replay.buffer import ReplayBuffer
from mpirl.storage.state import State, to_stored

FAN_OUT = 32  # few levels, each handled for a whole batch in one numpy call
LAST_RESORT = 1e-30  # the priority of a row that is drawn only while there is no other


class SumTree:
    """Each node holds the sum of its children, computed afresh, so that no error builds up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # from the leaves up, each [groups, FAN_OUT]
        while not self._levels or size > 1:
            size = math.ceil(size / FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))
        self.leaves = self._levels[0].ravel()

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, places: np.ndarray, values: np.ndarray | float) -> None:
        self.leaves[places] = values
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            places = np.unique(places // FAN_OUT)
            above.ravel()[places] = level[places].sum(axis=1)

    def find(self, shares: np.ndarray) -> np.ndarray:
        """The leaves in which these shares of the total, each in [0, 1), fall."""
        places, rows = np.zeros(len(shares), dtype=np.int64), np.arange(len(shares))
        mass = shares * self.total
        for level in reversed(self._levels):
            children = level[places]
            running = children.cumsum(axis=1)
            mass = mass.clip(0, np.nextafter(running[:, -1], 0))  # never round into an empty leaf
            child = (running <= mass[:, None]).sum(axis=1)
            mass -= running[rows, child] - children[rows, child]
            places = places * FAN_OUT + child
        return places


@dataclass(frozen=True)
class PriorityRule:
    """p = (|error| + bonus)^alpha."""

    alpha: float
    bonus: float
    demo_bonus: float


class Priorities:
    """A worker's priorities: a leaf for each demonstration, then one for each row of the buffer.

    New rows get the highest priority so far. All `workers` hold the same demonstrations, so each
    has an equal part of their mass. With `needs_successor`, an episode's last row is not drawn.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        demos: int,
        rule: PriorityRule,
        *,
        workers: int = 1,
        needs_successor: bool = False,
    ) -> None:
        self._buffer, self._demos, self._rule = buffer, demos, rule
        self._demo_part = 1 / workers
        self._needs_successor = needs_successor
        self._tree = SumTree(demos + buffer.capacity)
        self._highest = 1.0
        self._tree.set(np.arange(demos), self._highest * self._demo_part)
        self._known = range(0)  # the buffer's transitions that have a priority
        self._drawn = np.zeros(0, dtype=np.int64)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Numbers in the buffer, numbers of demonstrations, and N P(i) for both in that order."""
        tree = self._tree
        self._catch_up()
        places = tree.find((np.arange(count) + rng.random(count)) / count)
        own, shown = places[places >= self._demos], places[places < self._demos]
        self._drawn = np.concatenate([own, shown])
        priorities = np.concatenate([tree.leaves[own], tree.leaves[shown] / self._demo_part])
        rows = self._demos * self._demo_part + len(self._buffer)
        return self._numbers(own), shown, priorities * rows / tree.total

    def update(self, errors: np.ndarray) -> None:
        """Set the priorities of the last draw from its TD errors."""
        is_demo = self._drawn < self._demos
        bonus = np.where(is_demo, self._rule.demo_bonus, self._rule.bonus)
        priorities = (np.abs(errors) + bonus) ** self._rule.alpha
        self._highest = max(self._highest, float(priorities.max()))
        priorities[is_demo] *= self._demo_part
        numbers = self._numbers(self._drawn[~is_demo])
        priorities[~is_demo] = self._if_usable(numbers, priorities[~is_demo])
        self._tree.set(self._drawn, priorities)

    def state_dict(self) -> State:
        return {
            "leaves": to_stored(self._tree.leaves[: self._demos + self._known.stop]),
            "highest": self._highest,
            "demo_part": self._demo_part,
            "known": [self._known.start, self._known.stop],
        }

    def load_state_dict(self, state: State) -> None:
        leaves = state["leaves"].numpy().copy()
        # In the first checkpoints of format 1, each worker has the demonstrations' whole mass.
        leaves[: self._demos] *= self._demo_part / state.get("demo_part", 1.0)
        self._tree.set(np.arange(len(leaves)), leaves)
        self._highest, self._known = state["highest"], range(*state["known"])

    def _catch_up(self) -> None:
        buffer, known = self._buffer, self._known
        self._known = range(buffer.oldest, buffer.added)
        if known != self._known:
            gone = np.arange(known.start, min(known.stop, buffer.oldest))
            # The newest of the known rows may have got its successor.
            first = known.stop - 1 if self._needs_successor else known.stop
            new = np.arange(max(first, buffer.oldest), buffer.added)
            for numbers, priority in ((gone, 0.0), (new, self._if_usable(new, self._highest))):
                self._tree.set(self._demos + numbers % buffer.capacity, priority)

    def _numbers(self, places: np.ndarray) -> np.ndarray:
        """The numbers in the buffer of the rows that these leaves stand for."""
        buffer = self._buffer
        return buffer.oldest + (places - self._demos - buffer.oldest) % buffer.capacity

    def _if_usable(self, numbers: np.ndarray, priority: np.ndarray | float) -> np.ndarray | float:
        if not self._needs_successor:
            return priority
        is_last = self._buffer.episode_range(numbers)[1] == numbers + 1
        return np.where(is_last, LAST_RESORT, priority)
