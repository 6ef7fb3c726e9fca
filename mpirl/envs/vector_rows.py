"""Presents one row of a gymnasium `VectorEnv` as an ordinary environment, for tests and playing."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from mpirl.envs.layers import Env, is_stock, layers_of
from mpirl.errors import UsageError

_FINAL_KEYS = "final_obs", "final_info"


def declared_mode(env: VectorEnv) -> Any:
    """Return the autoreset mode that a vector environment declares, or None."""
    # Instances of gymnasium's own classes may share their `metadata`, so the attribute comes first.
    return getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")


def autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Return how a vector environment resets its rows, which unless it says is in the next step."""
    return AutoresetMode(declared_mode(env) or AutoresetMode.NEXT_STEP)


def is_plain_batch(env: VectorEnv) -> bool:
    """Tell whether a vector environment is gymnasium's batch of single ones, with no wrapper."""
    return type(env) in (SyncVectorEnv, AsyncVectorEnv)


def final_observations(info: Mapping[str, Any]) -> Any:
    """Return the last observations that an environment which resets in the same step reports."""
    if "final_obs" not in info:
        raise UsageError("under AutoresetMode.SAME_STEP, info must hold 'final_obs'")
    return info["final_obs"]


def row_of_info(info: Mapping[str, Any], row: int, *, is_last: bool = False) -> dict[str, Any]:
    """Return one row's part of a vector environment's `info`.

    In an episode's last step, that is its `final_info` if there is one.
    """
    if is_last and "final_info" in info:
        final = info["final_info"]
        return row_of_info(final, row) if isinstance(final, Mapping) else dict(final[row] or {})
    own = {}
    for key, values in info.items():
        is_flag = str(key).startswith("_") and key[1:] in info
        if is_flag or key in _FINAL_KEYS or (f"_{key}" in info and not info[f"_{key}"][row]):
            continue
        if isinstance(values, Mapping):
            own[key] = row_of_info(values, row)
        else:
            own[key] = values[row] if isinstance(values, list) or np.ndim(values) else values
    return own


def single_env_of(env: VectorEnv) -> Env:
    """Return a vector environment that has one row as an ordinary environment."""
    layers: list[Any] = [env]
    while layers[-1] is not env.unwrapped:
        layers.append(layers[-1].env)
    single: Env = OneRow(env)
    if is_plain_batch(env):  # then the environment within it shows its wrappers and its methods
        single = vars(env)["env_fns"][0]()
        env.close()
    for layer in (*layers, *layers_of(single)):
        if is_stock(layer, "NormalizeObservation", "NormalizeReward"):
            raise UsageError(
                f"take {type(layer).__name__} out of the vector environment: its statistics cannot "
                "be saved, and mpirl normalizes by itself"
            )
    return single


class OneRow(gymnasium.Env[Any, Any]):
    """An ordinary environment that steps a vector environment of one row."""

    def __init__(self, env: VectorEnv) -> None:
        self._vector = env
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.metadata, self.render_mode = dict(env.metadata), getattr(env, "render_mode", None)
        self._batch_space = batch_space(self.observation_space, 1)
        inner: Any = env.unwrapped
        if isinstance(inner, SyncVectorEnv):
            inner = inner.envs[0].unwrapped
        for name in ("compute_reward", "compute_terminated"):
            if hasattr(inner, name):
                setattr(self, name, getattr(inner, name))
        if hasattr(inner, "action_masks"):
            self.action_masks = lambda: np.ravel(inner.action_masks())

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Begin an episode, and return its first observation and `info`."""
        observations, info = self._vector.reset(seed=seed, options=options)
        return self._first(observations), row_of_info(info, 0)

    def step(self, action: Any) -> Any:
        """Take an action. At an episode's end, this returns its true last observation."""
        observations, reward, terminated, truncated, info = self._vector.step(np.array([action]))
        observation, is_last = self._first(observations), bool(terminated[0] or truncated[0])
        if is_last and autoreset_mode(self._vector) is AutoresetMode.SAME_STEP:
            final = final_observations(info)
            observation = self._first(final) if isinstance(final, Mapping) else final[0]
        return (
            observation,
            reward[0],
            terminated[0],
            truncated[0],
            row_of_info(info, 0, is_last=is_last),
        )

    def render(self) -> Any:
        """Return the row's frame."""
        frames = self._vector.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        """Close the vector environment."""
        self._vector.close()

    def _first(self, observations: Any) -> Any:
        return next(iterate(self._batch_space, observations))
