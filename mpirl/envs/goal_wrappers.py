"""These functions find out what wrappers do to a goal environment's goals and rewards.

`compute_reward` knows nothing of the wrappers outside the layer that defines it.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from mpirl.envs.layers import Env, is_stock, layers_of
from mpirl.envs.spaces import GOAL_KEYS


def _outer_layers_and_owner(env: Env) -> tuple[list[Any], Any]:
    """Find the wrapper or environment that defines `compute_reward`.

    Return the list of wrappers outside it, and then the layer itself.
    """
    layers = layers_of(env)
    for depth, layer in enumerate(layers):
        if "compute_reward" in vars(layer) or hasattr(type(layer), "compute_reward"):
            return layers[:depth], layer
    return [], env  # a `__getattr__` finds it somewhere else


@contextmanager
def watching_own_goals(env: Env) -> Iterator[list[np.ndarray | None]]:
    """Within the block, record each step's goals as they are before outer wrappers alter them.

    It yields a list whose one item is the goals of the latest step, as `compute_reward` knows them.
    They are the achieved and then the desired goal in one vector, or None where no wrapper can have
    changed them.
    """
    outer, owner = _outer_layers_and_owner(env)
    latest: list[np.ndarray | None] = [None]
    if not outer:
        yield latest
        return
    step = owner.step

    def watched_step(action: Any) -> Any:
        result = step(action)
        if isinstance(result[0], Mapping) and all(key in result[0] for key in GOAL_KEYS):
            latest[0] = np.concatenate([_values_of(result[0][key]) for key in GOAL_KEYS])
        return result

    owner.step = watched_step
    try:
        yield latest
    finally:
        owner.step = step


def _values_of(goal: Any) -> np.ndarray:
    """Flatten a goal, which may be nested, in the order of an `ObservationLayout`."""
    if isinstance(goal, Mapping):
        goal = tuple(goal[key] for key in sorted(goal))
    return np.concatenate([*map(_values_of, goal)]) if isinstance(goal, tuple) else np.ravel(goal)


def goals_are_stacked(env: Env) -> bool:
    """Tell whether a wrapper stacks the goals of several frames, unknown to `compute_reward`."""
    outer, _ = _outer_layers_and_owner(env)
    return any(is_stock(layer, "FrameStackObservation") for layer in outer)


def reward_wrappers(env: Env) -> list[Any]:
    """List, from the inside outwards, the wrappers that change what `compute_reward` gives."""
    outer, _ = _outer_layers_and_owner(env)
    active = [layer for layer in outer if "step" not in vars(layer)]  # a bypassed one has its own
    return [layer for layer in reversed(active) if is_stock(layer, "RewardWrapper")]


def through_wrappers(rewards: np.ndarray, wrappers: list[Any]) -> np.ndarray:
    """Apply reward wrappers, which take single numbers, to an array of rewards."""
    if not wrappers:
        return rewards
    distinct, positions = np.unique(rewards, return_inverse=True)
    values = distinct.tolist()
    for wrapper in wrappers:
        values = [float(wrapper.reward(value)) for value in values]
    return np.array(values, np.float32)[positions]
