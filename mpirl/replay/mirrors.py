"""Reflects transitions through a task's symmetries, so that each teaches its mirror image too."""

from collections.abc import Sequence

import numpy as np

from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError
from mpirl.replay.buffer import Rows
from mpirl.settings.replay import Mirror


class Reflection:
    """The map x -> sign x[order] + offset, on flat observations and on actions."""

    def __init__(
        self, mirror: Mirror, layout: ObservationLayout, action_size: int, object_actions: int = 0
    ) -> None:
        own = layout.own_size
        positions = _places(mirror.get("positions", []), own, "observation")
        vectors = _places(mirror.get("vectors", []), own, "observation")
        goal = _places(mirror.get("goal", []), layout.goal_size, "goal")
        positions += [part.start + i for part in (layout.achieved, layout.desired) for i in goal]

        self._order = np.arange(layout.size)
        for pair in mirror.get("swapped", []):
            self._order[_places(pair, own, "observation")] = self._order[pair[::-1]]
        self._sign = np.ones(layout.size, dtype=np.float32)
        self._sign[positions + vectors] = -1
        self._offset = np.zeros(layout.size, dtype=np.float32)
        self._offset[positions] = 2 * mirror.get("plane", 0.0)
        self._action_sign = np.ones(action_size + object_actions, dtype=np.float32)
        self._action_sign[_places(mirror.get("action", []), action_size, "action")] = -1
        if object_actions:
            turned = _places(mirror.get("object_action", []), object_actions, "object's action")
            self._action_sign[action_size:][turned] = -1

    def of_obs(self, obs: np.ndarray) -> np.ndarray:
        return obs[..., self._order] * self._sign + self._offset

    def of_action(self, action: np.ndarray) -> np.ndarray:
        return action * self._action_sign

    def apply(self, rows: Rows, part: np.ndarray) -> None:
        for name in (name for name in rows if name.endswith("obs")):
            rows[name][part] = self.of_obs(rows[name][part])
        rows["action"][part] = self.of_action(rows["action"][part])


def _places(indices: Sequence[int], size: int, what: str) -> list[int]:
    if indices and max(indices) >= size:
        raise UsageError(
            f"mirrors: the {what} has {size} values, so it has no place {max(indices)}"
        )
    return list(indices)


def fitting(
    mirrors: Sequence[Mirror], layout: ObservationLayout, actions: int, object_actions: int = 0
) -> list[Reflection]:
    """Leaves out those that state other sizes, as a preset's do on a variant of its task."""
    sizes = [layout.own_size, layout.goal_size, actions]
    return [
        Reflection(m, layout, actions, object_actions)
        for m in mirrors
        if m.get("sizes", sizes) == sizes
    ]


def reflect(rows: Rows, reflections: Sequence[Reflection], rng: np.random.Generator) -> Rows:
    """Apply each reflection to a random half of the rows, in place."""
    for reflection in reflections:
        reflection.apply(rows, np.flatnonzero(rng.random(len(rows["obs"])) < 0.5))
    return rows
