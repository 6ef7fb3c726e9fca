"""The wrapper that checks and standardizes all that passes between mpirl and an environment.

Training, tests, `eval`, `play`, `collect` and `convert` all get their environments from `make_env`,
which wraps each in a `Boundary`. So they cannot disagree on what the environment said.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from copy import copy
from dataclasses import is_dataclass
from functools import cache, cached_property
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
import torch

from mpirl.envs.actions import ActionChoice, actions_of
from mpirl.envs.layers import Env, declared_time_limit, is_stock, layers_of, time_limit_wrappers
from mpirl.envs.masks import ActionMasks, overlooked_mask
from mpirl.envs.normalizing_wrappers import bypass_normalizers
from mpirl.envs.process_state import ProcessState, restore_callers_state
from mpirl.envs.spaces import MASK_KEY
from mpirl.errors import UsageError
from mpirl.mpi.progress import heartbeat

_MOST_MEASURED_STEPS = 5000  # of an episode that is played to find the time limit


class Boundary(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that makes any environment behave as the rest of mpirl assumes.

    An episode follows from the seed of its `reset`. The environment cannot change the actions and
    options that it is given. A step returns a float, two bools and a dict of its own. After
    `look_for_masks`, an observation holds its action mask, if the environment gives any.
    """

    resets = 0  # of all instances in this process: it tells a worker if another came between
    is_vector_row = False  # whether it stands for one row of a vector environment

    def __init__(self, env: Env, state: ProcessState | None, *, live_normalizers: bool) -> None:
        """Wrap `env`, to run it under its own global generators and directory, held in `state`.

        `state` is None for an environment that is known to leave global state alone.
        """
        super().__init__(env)
        self._state = state
        self._isolated: AbstractContextManager[None] = state or nullcontext()
        for layer in layers_of(env):
            _accept_seed_and_options(layer)
        self.required_settings = [] if live_normalizers else bypass_normalizers(env)
        self.masks: ActionMasks | None = None
        self.overlooked_mask: str | None = None  # what looks like one, and is not used
        self._mask: np.ndarray | None = None  # that of the latest observation
        self._has_found_no_mask = False

    def look_for_masks(self) -> None:
        """Find out whether the environment forbids some discrete actions. That may reset it."""

        @cache
        def first_info() -> dict[str, Any]:
            with suppress(UsageError):  # it comes again if an episode is ever played
                return self.reset(seed=0)[1]
            return {}

        with suppress(UsageError):  # `play` shows spaces that mpirl cannot train on
            if isinstance(actions := actions_of(self.action_space), ActionChoice):
                self.masks = ActionMasks.find(self.env, actions, first_info)
                if self.masks is None:
                    self.overlooked_mask = overlooked_mask(self.env, first_info())
                    self._has_found_no_mask = True
        restore_callers_state()
        if self.masks:
            self.observation_space = self.masks.space(self.observation_space)

    def sample_action(self) -> Any:
        """Draw one of the allowed actions uniformly, by the generator of the action space."""
        if self.masks is None:
            return self.action_space.sample()
        actions = self.masks.actions
        return actions.to_env(actions.random(self.action_space.np_random, self._mask))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Begin an episode. `seed` also seeds the global generators that a user's code may use."""
        Boundary.resets += 1
        with self._isolated:
            if seed is not None and self._state is not None:
                self._seed_everything(self._state, seed)
            result = self.env.reset(seed=seed, options=own_copy(options))
        heartbeat()
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise UsageError("the environment's reset must return (observation, info)")
        observation, info = without_tensors(result) if self._state else result
        return self._with_mask(observation, info, is_last=False), info

    def step(self, action: Any) -> Any:
        """Step the environment with a copy of the action; check the results and fix their types."""
        with self._isolated:
            result = self.env.step(own_copy(action))
        heartbeat()
        if len(result) != 5:
            raise UsageError(
                "the environment's step must return "
                f"(observation, reward, terminated, truncated, info), not {len(result)} values"
            )
        observation, reward, terminated, truncated, info = result
        if self._state is not None:
            observation, reward, info = map(without_tensors, (observation, reward, info))
        try:
            is_number = isinstance(reward, (float, np.floating))
            reward = float(reward) if is_number else np.asarray(reward, dtype=float).item()
        except (TypeError, ValueError) as error:
            raise UsageError(f"the reward must be one number, not {reward!r}") from error
        terminated, truncated, info = bool(terminated), bool(truncated), dict(info or {})
        observation = self._with_mask(observation, info, is_last=terminated or truncated)
        return observation, reward, terminated, truncated, info

    def _with_mask(self, observation: Any, info: dict[str, Any], *, is_last: bool) -> Any:
        if self.masks is None:
            if self._has_found_no_mask and MASK_KEY in info:
                raise UsageError(
                    f"info[{MASK_KEY!r}] was missing from the first reset, so that action may be "
                    "forbidden: give it from every reset too, or else --action_masks=false"
                )
            return observation
        with self._isolated:
            observation = self.masks.added_to(observation, info, is_last=is_last)
        self._mask = observation[MASK_KEY]
        return observation

    def render(self) -> Any:
        """Render the environment, under its own global generators and working directory."""
        with self._isolated:
            return self.env.render()

    def close(self) -> None:
        """Close the environment, and restore the caller's global generators and directory."""
        with self._isolated:
            self.env.close()
        restore_callers_state()

    @property
    def is_users_code(self) -> bool:
        """Whether the environment has third-party code, which may change the process's globals."""
        return self._state is not None

    @cached_property
    def time_limit(self) -> int | None:
        """The steps after which an episode is truncated, if a `TimeLimit` wrapper sets a limit."""
        declared = declared_time_limit(self.env)
        if declared is None or self._state is None:
            return declared
        # A wrapper may repeat each action, and the environment may truncate episodes earlier.
        measured = max(self._steps_to_truncation(declared, seed) for seed in range(2))
        restore_callers_state()
        return measured

    def _steps_to_truncation(self, declared: int, seed: int) -> int:
        """Measure the environment's real time limit in steps, by playing a random episode.

        If the episode terminates first, the limit is inferred from how fast the counters of the
        `TimeLimit` wrappers ran.
        """
        self.reset(seed=seed)
        limits = time_limit_wrappers(self.env)
        at_reset = [limit._elapsed_steps for limit in limits]
        steps = 0
        terminated = False
        truncated = False
        while not (terminated or truncated) and steps < min(declared, _MOST_MEASURED_STEPS):
            _, _, terminated, truncated, _ = self.step(self.sample_action())
            steps += 1
        if truncated and not terminated:
            return steps
        allowed = []
        for limit, start in zip(limits, at_reset, strict=True):
            counted_per_step = max(round((limit._elapsed_steps - start) / steps), 1)
            allowed.append(math.ceil((limit._max_episode_steps - start) / counted_per_step))
        return min(allowed)

    def _seed_everything(self, state: ProcessState, seed: int) -> None:
        layers = layers_of(self.env)
        state.seed(seed % 2**32, [space for layer in layers for space in _spaces_of(layer)])
        # This is what `super().reset(seed=seed)` does, which many environments forget to call.
        if isinstance(self.unwrapped._np_random, np.random.Generator | None):
            gymnasium.Env.reset(self.unwrapped, seed=seed)


def boundary_of(env: Env) -> Boundary | None:
    """Return mpirl's own `Boundary` wrapper among an environment's wrappers, or None."""
    return next((layer for layer in layers_of(env) if isinstance(layer, Boundary)), None)


def is_vector_row(env: Env) -> bool:
    """Tell whether an environment stands for one row of the user's vector environment."""
    return getattr(boundary_of(env), "is_vector_row", False)


def time_limit(env: Env) -> int | None:
    """Return the time limit that really applies to the episodes of an environment, if it has one.

    The first call may play episodes, so make it before `env` is in use.
    """
    boundary = boundary_of(env)
    return declared_time_limit(env) if boundary is None else boundary.time_limit


def own_copy(value: Any) -> Any:
    """Copy plain data at any depth. Other objects, such as a simulator's handle, stay shared."""
    if isinstance(value, (np.ndarray, set)):
        return value.copy()
    if isinstance(value, (np.generic, int)):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(own_copy, value))
    if isinstance(value, dict):
        duplicate = copy(value)
        duplicate.update({key: own_copy(part) for key, part in value.items()})
        return duplicate
    if hasattr(value, "__dict__") and (
        is_dataclass(type(value)) or isinstance(value, SimpleNamespace)
    ):
        duplicate = copy(value)
        vars(duplicate).update(own_copy(vars(value)))
        return duplicate
    return value


def without_tensors(value: Any) -> Any:
    """Replace the torch tensors in an environment's results by arrays, at any depth."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy()
    if isinstance(value, Mapping):
        return {key: without_tensors(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(without_tensors, value))
    return value


def _spaces_of(layer: object) -> Iterator[Any]:
    """Yield the spaces among the attributes of an object and its classes, with all their parts."""
    owners = (layer, *type(layer).__mro__)
    found = [value for owner in owners for value in vars(owner).values() if _is_space(value)]
    while found:
        yield (space := found.pop())
        parts = getattr(space, "spaces", ())
        found += parts.values() if isinstance(parts, Mapping) else parts


def _is_space(value: object) -> bool:
    return hasattr(type(value), "sample") and is_stock(value, "Space")


def _accept_seed_and_options(layer: Any) -> None:
    """Patch an environment's `reset` to accept `seed` and `options`, if it lacks either keyword."""
    reset: Callable[..., Any] = layer.reset
    parameters = inspect.signature(reset).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    if takes_any or {"seed", "options"} <= set(parameters) or not isinstance(layer, gymnasium.Env):
        return

    seed_method = getattr(layer, "seed", None)

    def tolerant_reset(*, seed: int | None = None, options: Any = None) -> Any:
        keywords = {"seed": seed, "options": options}
        if options and "options" not in parameters:
            raise UsageError(f"the reset of {type(layer).__name__} must take options={options}")
        if seed is not None and "seed" not in parameters and callable(seed_method):
            seed_method(seed)  # the way of the old gym, which ported environments often keep
        return reset(**{name: value for name, value in keywords.items() if name in parameters})

    layer.reset = tolerant_reset  # type: ignore[method-assign]
