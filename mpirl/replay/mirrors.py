"""Augments replay data by reflecting sampled transitions through a task's mirror symmetries."""

from collections.abc import Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.envs.actions import ActionChoice, Actions
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.errors import UsageError
from mpirl.replay.buffer import Rows
from mpirl.settings.sampling import Mirror

# The columns of a sample that hold observations.
_OBSERVATIONS = ("obs", "next_obs", "third_obs", "n_step_obs", "between_obs", "served_obs")
# For one value of an observation: its low, its high, and whether it is either 0 or 1.
_BIT = np.array([[0.0], [1], [1]])
_UNBOUNDED = np.array([[-np.inf], [np.inf], [0]])


class Reflection:
    """One symmetry of a task: x -> sign * x[order] + offset, on flat observations and actions."""

    def __init__(
        self, mirror: Mirror, layout: ObservationLayout, action_size: int, object_actions: int = 0
    ) -> None:
        own = layout.own_size
        positions = _checked_indices(mirror.get("positions", []), own, "observation")
        vectors = _checked_indices(mirror.get("vectors", []), own, "observation")
        goal = _checked_indices(mirror.get("goal", []), layout.goal_size, "goal")
        positions += [part.start + i for part in (layout.achieved, layout.desired) for i in goal]

        self._order = np.arange(layout.size)
        for pair in mirror.get("swapped", []):
            self._order[_checked_indices(pair, own, "observation")] = self._order[pair[::-1]]
        self._sign = np.ones(layout.size, dtype=np.float32)
        self._sign[positions + vectors] = -1
        offset = self._sign * layout.origin[self._order] - layout.origin
        offset[positions] += 2 * mirror.get("plane", 0.0)
        self._offset = offset.astype(np.float32)
        self._action_order = np.arange(action_size + object_actions)
        for pair in mirror.get("swapped_actions", []):
            indices = _checked_indices(pair, action_size, "action")
            self._action_order[indices] = self._action_order[pair[::-1]]
        if layout.mask is not None:
            self._order[layout.mask] = layout.mask.start + self._action_order
        self._action_sign = np.ones(action_size + object_actions, dtype=np.float32)
        self._action_sign[_checked_indices(mirror.get("action", []), action_size, "action")] = -1
        if object_actions:
            negated = _checked_indices(
                mirror.get("object_action", []), object_actions, "object's action"
            )
            self._action_sign[action_size:][negated] = -1

    def of_obs(self, obs: np.ndarray) -> np.ndarray:
        """Return the mirror image of flat observations, shape [..., size]."""
        return obs[..., self._order] * self._sign + self._offset

    def of_action(self, action: np.ndarray) -> np.ndarray:
        """Return the mirror image of flat actions, shape [..., size]."""
        return action[..., self._action_order] * self._action_sign

    def apply(self, rows: Rows, part: np.ndarray) -> None:
        """Reflect the observations and actions of the rows at the indices `part`, in place."""
        for name in rows.keys() & _OBSERVATIONS:
            rows[name][part] = self.of_obs(rows[name][part])
        rows["action"][part] = self.of_action(rows["action"][part])

    def fault(
        self, space: spaces.Space[Any], layout: ObservationLayout, actions: Actions
    ) -> str | None:
        """Check that mirrored samples lie in the environment's spaces: return why not, or None."""
        return self._action_fault(actions) or self._observation_fault(space, layout)

    def _action_fault(self, actions: Actions) -> str | None:
        negated = np.flatnonzero(self._action_sign < 0)
        if isinstance(actions, ActionChoice):
            if len(negated):
                return "a Discrete action has no negative: list its pairs in swapped_actions"
            return None
        # Samples hold actions scaled to [-1, 1], so the map must be that of the bounds too.
        bounds = np.stack([actions.low.ravel(), actions.high.ravel()])
        reflected = np.sort(self.of_action(bounds), axis=0)
        for index in np.flatnonzero(~np.isclose(reflected, bounds).all(axis=0)):
            return (
                f"index {index} of the action has the bounds {bounds[:, index]}, and its mirror "
                f"image {reflected[:, index]}: make them equal with gymnasium's RescaleAction"
            )
        return None

    def _observation_fault(self, space: spaces.Space[Any], layout: ObservationLayout) -> str | None:
        given = ObservationLayout.of(space)
        if layout.size > given.size:  # an algorithm has widened the goals
            values = np.hstack([_values_of(leaf, space) for leaf in given.leaves])
            goals = np.repeat(_UNBOUNDED, layout.size - given.own_size, axis=1)
            values = np.hstack([values[:, : given.own_size], goals])
        else:
            values = np.hstack([_values_of(leaf, space) for leaf in layout.leaves])
        bounds = values[:2] - layout.origin
        is_bit = values[2]
        reflected = np.sort(self.of_obs(bounds), axis=0)
        overlap = np.minimum(bounds[1], reflected[1]) > np.maximum(bounds[0], reflected[0])
        fits = np.isclose(reflected, bounds).all(axis=0) | (overlap & (is_bit == 0))
        for index in np.flatnonzero(~fits):
            if is_bit[index]:
                return (
                    f"index {index} of the observation is 0 or 1, and its mirror image is not: "
                    "list the classes of a discrete value in swapped"
                )
            return (
                f"index {index} of the observation has the bounds {bounds[:, index]}, and its "
                f"mirror image lies outside them, in {reflected[:, index]}"
            )
        return None


def _values_of(leaf: Leaf, observation_space: spaces.Space[Any]) -> np.ndarray:
    """Return the bounds of one array of an observation, as [3, size].

    The rows are each value's low, its high, and whether it is either 0 or 1.
    """
    space: Any = reduce(getitem, leaf.path, observation_space)  # type: ignore[arg-type]
    if leaf.classes or isinstance(space, spaces.MultiBinary):
        return np.repeat(_BIT, leaf.size, axis=1)
    if isinstance(space, spaces.Box):
        low, high = (bound.ravel()[-leaf.size :] for bound in (space.low, space.high))
        return np.stack([low, high, np.zeros(leaf.size)])
    return np.repeat(_UNBOUNDED, leaf.size, axis=1)  # a discrete goal, which stays a number


def _checked_indices(indices: Sequence[int], size: int, what: str) -> list[int]:
    """Check a mirror symmetry's indices against the `size` of `what`, and return them as a list."""
    if indices and max(indices) >= size:
        raise UsageError(
            f"mirrors: the {what} has {size} values, so it has no index {max(indices)}"
        )
    return list(indices)


def fitting(
    mirrors: Sequence[Mirror], layout: ObservationLayout, actions: int, object_actions: int = 0
) -> list[Reflection]:
    """Build a `Reflection` for each declared mirror symmetry that fits the task's spaces.

    A mirror that states other sizes is left out, as a preset's is on a variant of its task.
    """
    sizes = [layout.own_size, layout.goal_size, actions]
    return [
        Reflection(mirror, layout, actions, object_actions)
        for mirror in mirrors
        if mirror.get("sizes", sizes) == sizes
    ]


def reflect(rows: Rows, reflections: Sequence[Reflection], rng: np.random.Generator) -> Rows:
    """Augment a batch in place: apply each mirror symmetry to a random half of its transitions."""
    for reflection in reflections:
        reflection.apply(rows, np.flatnonzero(rng.random(len(rows["obs"])) < 0.5))
    return rows
