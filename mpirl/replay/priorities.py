"""Prioritized replay (Schaul et al. 2016), with one mass over demonstrations and a buffer."""

from dataclasses import dataclass

import numpy as np

from mpirl.replay.buffer import ReplayBuffer
from mpirl.state import State, capture

FAN_OUT = 32  # few levels, each handled for a whole batch in one numpy call


class SumTree:
    """Each node holds the sum of its children, computed afresh, so that no error builds up."""

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # from the leaves up, each [groups, FAN_OUT]
        while not self._levels or size > 1:
            size = -(-size // FAN_OUT)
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
    """A leaf for each demonstration, then one for each row of the buffer. New ones get the
    highest priority so far.
    """

    def __init__(self, buffer: ReplayBuffer, demos: int, rule: PriorityRule) -> None:
        self._buffer, self._demos, self._rule = buffer, demos, rule
        self._tree = SumTree(demos + buffer.capacity)
        self._highest = 1.0
        self._tree.set(np.arange(demos), self._highest)
        self._known = range(0)  # the buffer's transitions that have a priority
        self._drawn = np.zeros(0, dtype=np.int64)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Numbers in the buffer, numbers of demonstrations, and N P(i) for both in that order."""
        buffer, tree = self._buffer, self._tree
        self._catch_up()
        places = tree.find((np.arange(count) + rng.random(count)) / count)
        own, shown = places[places >= self._demos], places[places < self._demos]
        self._drawn = np.concatenate([own, shown])
        numbers = buffer.oldest + (own - self._demos - buffer.oldest) % buffer.capacity
        return numbers, shown, tree.leaves[self._drawn] * (self._demos + len(buffer)) / tree.total

    def update(self, errors: np.ndarray) -> None:
        """Of the last draw."""
        bonus = np.where(self._drawn < self._demos, self._rule.demo_bonus, self._rule.bonus)
        priorities = (np.abs(errors) + bonus) ** self._rule.alpha
        self._tree.set(self._drawn, priorities)
        self._highest = max(self._highest, float(priorities.max()))

    def state_dict(self) -> State:
        return {
            "leaves": capture(self._tree.leaves[: self._demos + self._known.stop]),
            "highest": self._highest,
            "known": [self._known.start, self._known.stop],
        }

    def load_state_dict(self, state: State) -> None:
        self._tree.set(np.arange(len(state["leaves"])), state["leaves"].numpy())
        self._highest, self._known = state["highest"], range(*state["known"])

    def _catch_up(self) -> None:
        buffer, known = self._buffer, self._known
        self._known = range(buffer.oldest, buffer.added)
        if known != self._known:
            gone = np.arange(known.start, min(known.stop, buffer.oldest))
            new = np.arange(max(known.stop, buffer.oldest), buffer.added)
            for numbers, priority in ((gone, 0.0), (new, self._highest)):
                self._tree.set(self._demos + numbers % buffer.capacity, priority)
