"""Converts between an environment's actions and the flat vectors that mpirl works with.

Inside mpirl an action is a flat float32 vector: within [-1, 1], or one-hot if it is discrete.
A MultiDiscrete or MultiBinary action is a one-hot vector for each of its parts, side by side.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.errors import UsageError


class ActionScale:
    """Converts continuous actions between [-1, 1] and the environment's bounds, by dimension."""

    def __init__(self, low: Any, high: Any, dtype: str, agents: Sequence[Any] = ()) -> None:
        self.agents = list(agents)  # of a team, whose actions have a row for each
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
        bounds = {"low": self.low.tolist(), "high": self.high.tolist(), "dtype": str(self.dtype)}
        return bounds | ({"agents": self.agents} if self.agents else {})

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

    There are `count` actions, which the environment numbers from `start`. If those two are arrays,
    an action has a part for each of their entries. `is_binary` marks a MultiBinary space.
    """

    def __init__(
        self, count: Any, start: Any = 0, *, is_binary: bool = False, agents: Sequence[Any] = ()
    ) -> None:
        self._count = np.array(count)
        self.start = np.broadcast_to(start, self._count.shape).copy()[()]
        self.is_binary = is_binary
        self.agents = list(agents)  # of a team, whose actions have a row for each
        self.shape = self._count.shape
        self.dtype = np.dtype(np.int8 if is_binary else np.int64)
        self.counts: tuple[int, ...] = tuple(self._count.ravel().tolist())  # of each part
        self.size = sum(self.counts)
        self._firsts = np.cumsum((0, *self.counts[:-1]))  # where each part begins in a flat action

    def __str__(self) -> str:
        if self.shape:
            return f"actions in {self.space()}"
        return f"one of the actions {self.start} to {self.start + self.size - 1}"

    def describe(self) -> dict[str, Any]:
        """Describe the action space as plain data, from which `described_actions` rebuilds it."""
        further = {"is_binary": self.is_binary, "agents": self.agents}
        numbers = {"count": self._count.tolist(), "start": self.start.tolist()}
        return numbers | {name: value for name, value in further.items() if value}

    def space(self) -> spaces.Space[Any]:
        """Return the gymnasium space of these actions."""
        if self.is_binary:
            return spaces.MultiBinary(self.shape)
        if self.shape:
            return spaces.MultiDiscrete(self._count, start=self.start)
        return spaces.Discrete(self.size, start=int(self.start))

    def random(self, rng: np.random.Generator, mask: np.ndarray | None = None) -> np.ndarray:
        """Draw uniformly one of the actions that a flat `mask` allows, as a flat action."""
        action = np.zeros(self.size, np.float32)
        for first, count in zip(self._firsts, self.counts, strict=True):
            allowed = range(count) if mask is None else np.flatnonzero(mask[first : first + count])
            action[first + allowed[rng.integers(len(allowed))]] = 1
        return action

    def leaves_a_choice(self, mask: np.ndarray) -> Any:
        """Tell whether flat masks [..., size] allow some choice in each part of an action."""
        return np.maximum.reduceat(mask, self._firsts, axis=-1).all(axis=-1)

    def to_env(self, action: np.ndarray) -> Any:
        """Convert flat actions [..., size] into the environment's integers."""
        if not self.shape:
            return action.argmax(axis=-1) + self.start
        parts = np.split(action, self._firsts[1:], axis=-1)
        chosen = np.stack([part.argmax(axis=-1) for part in parts], axis=-1)
        return (chosen.reshape(action.shape[:-1] + self.shape) + self.start).astype(self.dtype)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """Convert a batch of the environment's integers to flat actions [B, size].

        A value outside the space gives a part of zeros.
        """
        chosen = (actions - self.start).reshape(len(actions), -1)
        parts = [chosen[:, part, None] == np.arange(n) for part, n in enumerate(self.counts)]
        return np.concatenate(parts, axis=1, dtype=np.float32)


Actions = ActionScale | ActionChoice
MAX_CHOICES = 10_000  # of all parts of an action together


def actions_of(space: spaces.Space[Any], agents: Sequence[Any] = ()) -> Actions:
    """Return the converter for an action space, or refuse a space that is not supported.

    A team's space has a row for each of its `agents`.
    """
    if isinstance(space, spaces.Discrete) and space.n <= MAX_CHOICES:
        return ActionChoice(int(space.n), int(space.start))
    if isinstance(space, spaces.MultiDiscrete) and 0 < space.nvec.sum() <= MAX_CHOICES:
        return ActionChoice(space.nvec.astype(int), space.start.astype(int), agents=agents)
    if isinstance(space, spaces.MultiBinary) and 2 * np.prod(space.shape) <= MAX_CHOICES:
        return ActionChoice(np.full(space.shape, 2), is_binary=True, agents=agents)
    if not isinstance(space, spaces.Box) or not np.issubdtype(space.low.dtype, np.floating):
        raise UsageError(
            "mpirl needs continuous actions (a Box of floats), or a Discrete, MultiDiscrete or "
            f"MultiBinary space of up to {MAX_CHOICES:,} choices, but they are {space}"
        )
    # The largest float often stands in for infinity.
    if not (np.abs([space.low, space.high], dtype=float) < 1e30).all():
        raise UsageError("the actions are unbounded: give the action space a finite low and high")
    return ActionScale(space.low, space.high, str(space.dtype), agents)


def described_actions(description: dict[str, Any]) -> Actions:
    """Build an action converter from what its `describe` returned."""
    return ActionChoice(**description) if "count" in description else ActionScale(**description)
