"""From what the user names to a gymnasium environment."""

import warnings
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from mpirl.envs import old_gym
from mpirl.errors import UsageError, one_line
from mpirl.mpi.watchdog import extended_timeout

Env = gymnasium.Env[Any, Any]
EnvSource = str | Callable[..., Any]


def make_env(source: EnvSource, kwargs: Mapping[str, Any]) -> Env:
    """Make a gymnasium id, `module:Id-v0`, `module:factory` or a callable."""
    name = env_name(source)
    try:
        with extended_timeout(), warnings.catch_warnings(action="ignore"):
            env = source(**kwargs) if callable(source) else _make_named(source, kwargs)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot make the environment {name}: {one_line(error)}") from error
    if old_gym.is_env(env):
        env = old_gym.adapt(env)
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"{name} returned {type(env).__name__}, which is not an environment")
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gymnasium.Space):
            raise UsageError(f"the environment {name} has no gymnasium {space}")
    return env


def env_name(source: EnvSource) -> str:
    """What logs call an environment. For a function of a module, it is a valid `--env`."""
    if isinstance(source, str):
        return source
    factory = getattr(source, "func", source)  # sees through functools.partial
    return f"{factory.__module__}:{getattr(factory, '__qualname__', type(factory).__name__)}"


def optional(env: Env, attribute: str) -> Any:
    return env.get_wrapper_attr(attribute) if env.has_wrapper_attr(attribute) else None


def time_limit(env: Env) -> int | None:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return env._max_episode_steps
        env = env.env
    return None


def _make_named(source: str, kwargs: Mapping[str, Any]) -> Any:
    module_name, _, name = source.rpartition(":")
    if module_name:
        factory = getattr(import_module(module_name), name, None)
        if callable(factory):
            return factory(**kwargs)
        if old_gym.knows(name) and (module_name == "gym" or name not in gymnasium.registry):
            return old_gym.make(name, kwargs)
    if name not in gymnasium.registry:
        import_module("mpirl.envs.robots")
    namespace, base, _ = parse_env_id(name)
    version = find_highest_version(namespace, base)
    current = get_env_id(namespace, base, version)
    if name not in gymnasium.registry and version is None:
        close = get_close_matches(name, gymnasium.registry, n=1, cutoff=0.8)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise UsageError(f"unknown environment {source}{hint}")
    try:
        return gymnasium.make(name, disable_env_checker=True, **kwargs)
    except (gymnasium.error.Error, ImportError) as error:
        if name == current:
            raise
        raise UsageError(
            f"the environment {name} is not available: use the current version, {current}"
        ) from error
