"""Prioritized replay (Schaul et al. 2016) draws transitions by the size of their TD errors.

Demonstrations and a buffer's own transitions share one distribution.
"""

import math
from dataclasses import dataclass

import numpy as np

from mpirl.replay.buffer import ReplayBuffer
from mpirl.storage.state import State, to_stored

FAN_OUT = 32  # few levels, each handled for a whole batch in one numpy call
LAST_RESORT = 1e-30  # the priority of a row that is drawn only while there is no other


class SumTree:
    """A tree of partial sums, from which leaves are drawn in proportion to their values.

    Each node holds the sum of its children, computed afresh, so that no error builds up.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []  # from the leaves up, each [groups, FAN_OUT]
        while not self._levels or size > 1:
            size = math.ceil(size / FAN_OUT)
            self._levels.append(np.zeros((size, FAN_OUT)))
        self.leaves = self._levels[0].ravel()

    @property
    def total(self) -> float:
        """The sum of all priorities in the sum tree."""
        return float(self._levels[-1].sum())

    def set(self, indices: np.ndarray, values: np.ndarray | float) -> None:
        """Give the sum tree's leaves at `indices` new values, and update the sums above them."""
        self.leaves[indices] = values
        for level, above in zip(self._levels, self._levels[1:], strict=False):
            indices = np.unique(indices // FAN_OUT)
            above.ravel()[indices] = level[indices].sum(axis=1)

    def find(self, fractions: np.ndarray) -> np.ndarray:
        """Return the tree's leaves at which the running sum passes these fractions of the total.

        Each fraction lies in [0, 1).
        """
        indices = np.zeros(len(fractions), dtype=np.int64)
        rows = np.arange(len(fractions))
        mass = fractions * self.total
        for level in reversed(self._levels):
            children = level[indices]
            running = children.cumsum(axis=1)
            mass = mass.clip(0, np.nextafter(running[:, -1], 0))  # never round into an empty leaf
            child = (running <= mass[:, None]).sum(axis=1)
            mass -= running[rows, child] - children[rows, child]
            indices = indices * FAN_OUT + child
        return indices


@dataclass(frozen=True)
class PriorityRule:
    """The rule that turns a TD error into a priority: p = (|error| + bonus)^alpha.

    Demonstrations get `demo_bonus` in place of `bonus`.
    """

    alpha: float
    bonus: float
    demo_bonus: float


class Priorities:
    """The prioritized-replay priorities of one worker's stored transitions and demonstrations.

    The tree has a leaf for each demonstration, then one for each row of the buffer. New rows get
    the highest priority so far. All `workers` hold the same demonstrations, so each has an equal
    part of their mass. With `needs_successor`, an episode's last row is not drawn.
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
        self._buffer = buffer
        self._demos = demos
        self._rule = rule
        self._demo_part = 1 / workers
        self._needs_successor = needs_successor
        self._tree = SumTree(demos + buffer.capacity)
        self._highest = 1.0
        self._tree.set(np.arange(demos), self._highest * self._demo_part)
        self._known = range(0)  # the buffer's transitions that have a priority
        self._drawn = np.zeros(0, dtype=np.int64)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Draw `count` transitions by priority, one from each equal slice of the total.

        Return the ids of those from the buffer, the ids of the demonstrations, and for both in that
        order N P(i): the probability of each, relative to a uniform draw.
        """
        tree = self._tree
        self._catch_up()
        indices = tree.find((np.arange(count) + rng.random(count)) / count)
        own = indices[indices >= self._demos]
        demo_ids = indices[indices < self._demos]
        self._drawn = np.concatenate([own, demo_ids])
        priorities = np.concatenate([tree.leaves[own], tree.leaves[demo_ids] / self._demo_part])
        rows = self._demos * self._demo_part + len(self._buffer)
        return self._transition_ids(own), demo_ids, priorities * rows / tree.total

    def update(self, errors: np.ndarray) -> None:
        """Set the priorities of the transitions that were drawn last, from their TD errors."""
        is_demo = self._drawn < self._demos
        bonus = np.where(is_demo, self._rule.demo_bonus, self._rule.bonus)
        priorities = (np.abs(errors) + bonus) ** self._rule.alpha
        self._highest = max(self._highest, float(priorities.max()))
        priorities[is_demo] *= self._demo_part
        transition_ids = self._transition_ids(self._drawn[~is_demo])
        priorities[~is_demo] = self._if_usable(transition_ids, priorities[~is_demo])
        self._tree.set(self._drawn, priorities)

    def state_dict(self) -> State:
        """Return the replay priorities, for a checkpoint."""
        return {
            "leaves": to_stored(self._tree.leaves[: self._demos + self._known.stop]),
            "highest": self._highest,
            "demo_part": self._demo_part,
            "known": [self._known.start, self._known.stop],
        }

    def load_state_dict(self, state: State) -> None:
        """Restore the replay priorities from a checkpoint."""
        leaves = state["leaves"].numpy().copy()
        # In the first checkpoints of format 1, each worker has the demonstrations' whole mass.
        leaves[: self._demos] *= self._demo_part / state.get("demo_part", 1.0)
        self._tree.set(np.arange(len(leaves)), leaves)
        self._highest = state["highest"]
        self._known = range(*state["known"])

    def _catch_up(self) -> None:
        """Give the buffer's new transitions the highest priority, and evicted ones zero."""
        buffer = self._buffer
        known = self._known
        self._known = range(buffer.oldest, buffer.added)
        if known != self._known:
            gone = np.arange(known.start, min(known.stop, buffer.oldest))
            # The newest of the known rows may have got its successor.
            first = known.stop - 1 if self._needs_successor else known.stop
            new = np.arange(max(first, buffer.oldest), buffer.added)
            self._tree.set(self._demos + gone % buffer.capacity, 0.0)
            self._tree.set(self._demos + new % buffer.capacity, self._if_usable(new, self._highest))

    def _transition_ids(self, indices: np.ndarray) -> np.ndarray:
        """Return the ids of the buffer's transitions at these leaves of the sum tree."""
        buffer = self._buffer
        return buffer.oldest + (indices - self._demos - buffer.oldest) % buffer.capacity

    def _if_usable(
        self, transition_ids: np.ndarray, priority: np.ndarray | float
    ) -> np.ndarray | float:
        """Return `priority`, or almost 0 for an episode's last step if samples need a next one."""
        if not self._needs_successor:
            return priority
        is_last = self._buffer.episode_range(transition_ids)[1] == transition_ids + 1
        return np.where(is_last, LAST_RESORT, priority)
