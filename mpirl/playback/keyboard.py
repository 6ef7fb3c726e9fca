"""Keyboard mappings, which turn the keys that a person holds into an environment's action.

Keys have pygame's names.
"""

import re
import string
from collections.abc import Set
from typing import Any, Protocol

import numpy as np
from gymnasium import spaces

from mpirl.envs.layers import Env, stock_class_of
from mpirl.errors import UsageError

PAUSE, STEP, RESTART, QUIT = "p", "n", "r", "escape"
Legend = list[tuple[str, str]]  # keys, and what they do


class Keyboard(Protocol):
    """A mapping from the keys that a person holds down to an environment's action."""

    def legend(self) -> Legend:
        """List the keys and what each does, for the window to show."""

    def press(self, key: str) -> None:
        """Handle a key of the keyboard at the moment it is pressed."""

    def action(self, held: Set[str], begun: bool) -> Any:
        """Return the action for the `held` keys, or None to let the environment wait.

        `begun` says whether the episode has taken a step.
        """


def keyboard_for(env: Env) -> Keyboard:
    """Return the keyboard mapping that suits an environment's action space."""
    space = env.action_space
    if isinstance(space, spaces.Box):
        module = stock_class_of(env.unwrapped).__module__
        is_fetch = module.startswith("gymnasium_robotics.envs.fetch")
        return AxisKeys(space, ["x", "y", "z", "fingers"] if is_fetch else [])
    if not isinstance(space, spaces.Discrete):
        raise UsageError(f"the keyboard drives Box and Discrete actions, but these are {space}")
    if hasattr(env.unwrapped, "get_action_meanings"):
        return JoystickKeys(env.unwrapped.get_action_meanings())
    return ChoiceKeys(space)


class AxisKeys:
    """A keyboard mapping for continuous actions, with a pair of keys for each dimension.

    While neither key is held, a dimension is as near to 0 as its bounds allow.
    """

    _PAIRS = (("left", "right"), ("down", "up"), ("s", "w"), ("a", "d"), ("q", "e"), ("z", "x"))
    _GENTLE = 0.2

    def __init__(self, space: spaces.Box, names: list[str]) -> None:
        self._space = space
        self._first = 0
        low = space.low.ravel()
        high = space.high.ravel()
        self._rest = np.clip(0.0, low, high)
        self._ends = [
            np.where(np.abs(bound) < 1e30, bound, self._rest + sign)
            for bound, sign in ((low, -1), (high, 1))
        ]
        self._names = names or [f"action {i}" for i in range(low.size)]

    def legend(self) -> Legend:
        """List the keys that now control each action dimension, and the other keys, for display."""
        pairs = zip(self._PAIRS, self._names[self._first :], strict=False)
        more = [("tab", "next dimensions")] if len(self._names) > len(self._PAIRS) else []
        return [
            *((f"{less} / {more}", f"{name}  - / +") for (less, more), name in pairs),
            *more,
            ("shift", "gently"),
            ("space", "start, at rest"),
        ]

    def press(self, key: str) -> None:
        """Handle a key press: Tab makes the keys control the next group of action dimensions."""
        if key == "tab":
            following = self._first + len(self._PAIRS)
            self._first = following if following < len(self._names) else 0

    def action(self, held: Set[str], begun: bool) -> Any:
        """Return the continuous action for the held keys, or None before the first key press.

        A held key pushes its dimension towards one of its bounds.
        """
        action = self._rest.astype(float)
        pushed = "space" in held
        strength = self._GENTLE if held & {"left shift", "right shift"} else 1.0
        for i, pair in zip(range(self._first, len(action)), self._PAIRS, strict=False):
            for key, end in zip(pair, self._ends, strict=True):
                if key in held:
                    action[i] += strength * (end[i] - self._rest[i])
                    pushed = True
        if not (begun or pushed):
            return None
        space = self._space
        return np.clip(action.reshape(space.shape).astype(space.dtype), space.low, space.high)


class ChoiceKeys:
    """A keyboard mapping for discrete actions, with one key for each.

    No action is known to mean rest, so the environment waits for a key.
    """

    _KEYS = re.sub(f"[{PAUSE}{STEP}{RESTART}]", "", string.digits + string.ascii_lowercase)

    def __init__(self, space: spaces.Discrete) -> None:
        if space.n > len(self._KEYS):
            raise UsageError(f"{space.n} actions are more than the {len(self._KEYS)} keys for them")
        self._actions = dict(
            zip(self._KEYS, range(space.start, space.start + space.n), strict=False)
        )
        self._latest = ""

    def legend(self) -> Legend:
        """List the keyboard key of each discrete action for display, or their range if many."""
        lines = [(key, f"action {action}") for key, action in self._actions.items()]
        if len(lines) <= 8:
            return lines
        return [(f"0 ... {lines[-1][0]}", f"{len(lines)} actions, but no n, p, r")]

    def press(self, key: str) -> None:
        """Remember the action's keyboard key that was pressed last, which wins over others held."""
        self._latest = key if key in self._actions else self._latest

    def action(self, held: Set[str], begun: bool) -> Any:
        """Return the discrete action of a held keyboard key, or None if none is held."""
        down = [key for key in (self._latest, *self._actions) if key in held]
        return self._actions[down[0]] if down else None


class JoystickKeys:
    """A keyboard mapping for Atari games, whose actions have names such as UPLEFTFIRE."""

    _PARTS = (
        ("up", "UP"),
        ("down", "DOWN"),
        ("left", "LEFT"),
        ("right", "RIGHT"),
        ("space", "FIRE"),
    )

    def __init__(self, meanings: list[str]) -> None:
        self._needs = [{key for key, part in self._PARTS if part in name} for name in meanings]

    def legend(self) -> Legend:
        """List the keyboard keys that stand for the Atari joystick and its button, for display."""
        return [("arrows", "joystick"), ("space", "fire")]

    def press(self, key: str) -> None:
        """Ignore a key press, since only the keys that are held move the Atari joystick."""

    def action(self, held: Set[str], begun: bool) -> Any:
        """Return the Atari action that matches the most of the held keys, and needs no others."""
        if not (begun or any(key in held for key, _ in self._PARTS)):
            return None
        return int(np.argmax([len(keys) if keys <= held else -1 for keys in self._needs]))
