"""Converts between an environment's actions and the flat vectors that mpirl works with.

Inside mpirl an action is a flat float32 vector: within [-1, 1], or one-hot if it is discrete.
"""

from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.errors import UsageError


class ActionScale:
    """Converts continuous actions between [-1, 1] and the environment's bounds, by dimension."""

    def __init__(self, low: Any, high: Any, dtype: str) -> None:
        self.low = np.array(low, dtype=dtype)
        self.high = np.array(high, dtype=dtype)
        self.size = self.low.size
        self.shape = self.low.shape
        self.dtype = self.low.dtype
        self._half_range = (self.high.astype(float) - self.low) / 2
        self._middle = self.low + self._half_range

    def __str__(self) -> str:
        return f"actions from {self.low.tolist()} to {self.high.tolist()}"

    def describe(self) -> dict[str, Any]:
        """Describe the action space as plain data, from which `described_actions` rebuilds it."""
        return {"low": self.low.tolist(), "high": self.high.tolist(), "dtype": str(self.dtype)}

    def space(self) -> spaces.Space[Any]:
        """Return the gymnasium space of these actions."""
        return spaces.Box(self.low, self.high, dtype=self.dtype)

    def random(self, rng: np.random.Generator) -> np.ndarray:
        """Draw a flat action uniformly from [-1, 1]."""
        return rng.uniform(-1, 1, self.size)

    def to_env(self, action: np.ndarray) -> np.ndarray:
        """Convert flat actions [..., size] into the environment's shape, type and bounds."""
        shaped = action.reshape(action.shape[:-1] + self.shape)
        scaled = (self._middle + self._half_range * shaped).astype(self.dtype)
        return np.minimum(np.maximum(scaled, self.low), self.high)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert a batch of the environment's actions to [B, size], clipped to [-1, 1]."""
        unit = (actions - self._middle) / np.where(self._half_range > 0, self._half_range, 1)
        return unit.clip(-1, 1).reshape(len(actions), -1).astype(np.float32)


class ActionChoice:
    """Converts discrete actions between one-hot vectors and the environment's integers.

    There are `count` actions, which the environment numbers from `start`.
    """

    shape = ()
    dtype = np.dtype(np.int64)

    def __init__(self, count: int, start: int = 0) -> None:
        self.size = count
        self.start = start

    def __str__(self) -> str:
        return f"one of the actions {self.start} to {self.start + self.size - 1}"

    def describe(self) -> dict[str, Any]:
        """Describe the action space as plain data, from which `described_actions` rebuilds it."""
        return {"count": self.size, "start": self.start}

    def space(self) -> spaces.Space[Any]:
        """Return the gymnasium space of these actions."""
        return spaces.Discrete(self.size, start=self.start)

    def random(self, rng: np.random.Generator) -> np.ndarray:
        """Draw one of the actions uniformly, as a one-hot vector."""
        return (np.arange(self.size) == rng.integers(self.size)).astype(np.float32)

    def to_env(self, action: np.ndarray) -> Any:
        """Convert one-hot actions [..., size] into the environment's integers."""
        return action.argmax(axis=-1) + self.start

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert a batch of the environment's integers to one-hot vectors [B, size]."""
        return (actions[:, None] == self.start + np.arange(self.size)).astype(np.float32)


Actions = ActionScale | ActionChoice
MAX_CHOICES = 10_000


def actions_of(space: spaces.Space[Any]) -> Actions:
    """Return the converter for an action space, or refuse a space that is not supported."""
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
    """Build an action converter from what its `describe` returned."""
    return ActionChoice(**description) if "count" in description else ActionScale(**description)
