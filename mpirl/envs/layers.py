"""These functions look into the wrappers around an environment, gymnasium's or the old gym's."""

from typing import Any

import gymnasium

Env = gymnasium.Env[Any, Any]


def layers_of(env: Env) -> list[Any]:
    """List the wrappers of `env` from the outermost inwards, and last the environment itself."""
    layers: list[Any] = [env]
    while True:
        if is_stock(layers[-1], "Wrapper"):
            layers.append(layers[-1].env)
        elif "gym_env" in vars(layers[-1]):  # where shimmy keeps an old gym environment
            layers.append(layers[-1].gym_env)
        else:
            return layers


def is_stock(layer: object, *class_names: str) -> bool:
    """Tell whether a wrapper or environment is of one of the named classes of gymnasium or gym."""
    return any(
        base.__name__ in class_names and package_of(base) in ("gymnasium", "gym")
        for base in type(layer).__mro__
    )


def package_of(cls: type) -> str:
    """Return the name of the top-level package that defines a class."""
    return cls.__module__.partition(".")[0]


def stock_class_of(env: object) -> type:
    """Return an environment's class as it was made, before mpirl gave it a faster subclass."""
    return getattr(type(env), "stock_class", type(env))


def optional(env: Env, attribute: str) -> Any:
    """Look up an attribute through an environment's wrappers, outermost first; None if absent."""
    return env.get_wrapper_attr(attribute) if env.has_wrapper_attr(attribute) else None


def time_limit_wrappers(env: Env) -> list[Any]:
    """List the `TimeLimit` wrappers of an environment."""
    return [layer for layer in layers_of(env) if is_stock(layer, "TimeLimit")]


def declared_time_limit(env: Env) -> int | None:
    """Return the shortest limit of the `TimeLimit` wrappers, which no episode outlasts."""
    return min((limit._max_episode_steps for limit in time_limit_wrappers(env)), default=None)
