"""Actions as flat float32 vectors: within [-1, 1], or one-hot. Each kind describes itself."""

from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.errors import UsageError


class ActionScale:
    """Maps [-1, 1] to the environment's bounds, dimension by dimension."""

    def __init__(self, low: Any, high: Any, dtype: str) -> None:
        self.low, self.high = np.array(low, dtype=dtype), np.array(high, dtype=dtype)
        self.size, self.shape, self.dtype = self.low.size, self.low.shape, self.low.dtype
        self._half_range = (self.high.astype(float) - self.low) / 2
        self._middle = self.low + self._half_range

    def __str__(self) -> str:
        return f"actions from {self.low.tolist()} to {self.high.tolist()}"

    def describe(self) -> dict[str, Any]:
        return {"low": self.low.tolist(), "high": self.high.tolist(), "dtype": str(self.dtype)}

    def space(self) -> spaces.Space[Any]:
        return spaces.Box(self.low, self.high, dtype=self.dtype)

    def random(self, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, self.size)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        shaped = action.reshape(action.shape[:-1] + self.shape)
        scaled = (self._middle + self._half_range * shaped).astype(self.dtype)
        return np.minimum(np.maximum(scaled, self.low), self.high)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Of a batch. What lies out of bounds is clipped."""
        unit = (actions - self._middle) / np.where(self._half_range > 0, self._half_range, 1)
        return unit.clip(-1, 1).reshape(len(actions), -1).astype(np.float32)


class ActionChoice:
    """One of `count` actions, which the environment numbers from `start`."""

    shape, dtype = (), np.dtype(np.int64)

    def __init__(self, count: int, start: int = 0) -> None:
        self.size, self.start = count, start

    def __str__(self) -> str:
        return f"one of the actions {self.start} to {self.start + self.size - 1}"

    def describe(self) -> dict[str, Any]:
        return {"count": self.size, "start": self.start}

    def space(self) -> spaces.Space[Any]:
        return spaces.Discrete(self.size, start=self.start)

    def random(self, rng: np.random.Generator) -> np.ndarray:
        return (np.arange(self.size) == rng.integers(self.size)).astype(np.float32)

    def to_env(self, action: np.ndarray) -> Any:
        return action.argmax(axis=-1) + self.start

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        return (actions[:, None] == self.start + np.arange(self.size)).astype(np.float32)


Actions = ActionScale | ActionChoice
MAX_CHOICES = 10_000


def actions_of(space: spaces.Space[Any]) -> Actions:
    if isinstance(space, spaces.Discrete) and space.n <= MAX_CHOICES:
        return ActionChoice(int(space.n), int(space.start))
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.low.dtype, np.floating):
        raise UsageError(
            "mpirl needs continuous actions (a Box of floats) or a Discrete space of up to "
            f"{MAX_CHOICES:,}, but they are {space}"
        )
    # The largest float often stands in for infinity.
    if not (np.abs([space.low, space.high], dtype=float) < 1e30).all():
        raise UsageError("the actions are unbounded: give the action space a finite low and high")
    return ActionScale(space.low, space.high, str(space.dtype))


def described_actions(description: dict[str, Any]) -> Actions:
    return ActionChoice(**description) if "count" in description else ActionScale(**description)
