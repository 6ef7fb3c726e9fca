"""Adapts environments of the old `gym` package to gymnasium, through shimmy.

Only the user's code imports `gym`.
"""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium

from mpirl.errors import UsageError


def is_env(env: object) -> bool:
    """Tell whether an object is an environment of the old gym."""
    return "gym" in sys.modules and isinstance(env, sys.modules["gym"].Env)


def knows(env_id: str) -> bool:
    """Tell whether the old gym has been imported, and has this id in its registry."""
    if "gym" not in sys.modules:
        return False
    registry = sys.modules["gym"].envs.registry
    return env_id in getattr(registry, "env_specs", registry)  # a plain dict since gym 0.24


def make(env_id: str, kwargs: Mapping[str, Any]) -> gymnasium.Env[Any, Any]:
    """Make an environment that is registered with the old gym, as a gymnasium environment."""
    made = sys.modules["gym"].make(env_id, **kwargs)
    limit = made.spec.max_episode_steps
    # These assume the API of their own release of gym, which the environment may not have.
    while type(made).__name__ in ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker"):
        made = made.env
    env = adapt(made)
    return gymnasium.wrappers.TimeLimit(env, limit) if limit else env


def adapt(env: Any) -> gymnasium.Env[Any, Any]:
    """Wrap an old gym environment, of either of gym's two APIs, as a gymnasium environment."""
    try:
        from shimmy.openai_gym_compatibility import GymV21CompatibilityV0, GymV26CompatibilityV0
    except ImportError as error:
        raise UsageError("an old gym environment needs the extra mpirl[gym]") from error
    if "seed" in inspect.signature(env.unwrapped.reset).parameters:
        return GymV26CompatibilityV0(env=env)
    if not hasattr(env, "seed"):  # shimmy calls it, but gym 0.26 dropped the default
        env.seed = lambda seed: None
    return GymV21CompatibilityV0(env=env)
