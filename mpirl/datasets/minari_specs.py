"""Translates between gymnasium's `EnvSpec`, which Minari stores, and `env` with `env_kwargs`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

# The keyword of `gymnasium.make` for the time limit, and its value for none.
_LIMIT = "max_episode_steps"
_NO_LIMIT = -1
_ONLY_WATCHING = ("RecordEpisodeStatistics", "RecordVideo", "HumanRendering", "RenderCollection")


def _registered(env_id: str) -> EnvSpec | None:
    """Return gymnasium's spec of an id, loading the robotics environments if it is unknown."""
    if env_id not in gymnasium.registry:
        import_module("mpirl.envs.robots")
    return gymnasium.registry.get(env_id)


def _options(spec: EnvSpec) -> dict[str, Any]:
    """Return the keyword arguments with which `gymnasium.make` gives this spec, as JSON values."""
    options = json.loads(json.dumps(spec.kwargs, default=repr))
    options.pop("render_mode", None)
    return {**options, _LIMIT: int(spec.max_episode_steps or _NO_LIMIT)}


def changing_wrappers(spec: EnvSpec) -> list[str]:
    """Return the names of the wrappers added to an environment that may alter its steps."""
    registered = _registered(spec.id)
    harmless = [*_ONLY_WATCHING]
    if registered is not None:
        harmless += [wrapper.name for wrapper in registered.additional_wrappers]
    return [wrapper.name for wrapper in spec.additional_wrappers if wrapper.name not in harmless]


def task_of_specs(spec: EnvSpec, eval_spec: EnvSpec | None) -> dict[str, Any]:
    """Return the `env`, `env_kwargs` and `eval_env_kwargs` that Minari's specs stand for.

    Options that equal the registered defaults are left out.
    """
    options, registered = _options(spec), _registered(spec.id)
    defaults = {_LIMIT: _NO_LIMIT} if registered is None else _options(registered)
    tested = _options(eval_spec) if eval_spec and eval_spec.id == spec.id else options
    return {
        "env": spec.id,
        "env_kwargs": _differing(options, defaults),
        "eval_env_kwargs": _differing(tested, options),
    }


def _differing(options: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k not in defaults or v != defaults[k]}


def spec_as_json(env: str | None, kwargs: Mapping[str, Any]) -> str | None:
    """Return the environment's gymnasium spec as JSON, for Minari, or None if it has none."""
    spec = _registered(env.split(":")[-1]) if env else None
    if spec is None:
        return None
    options = spec.kwargs | dict(kwargs)
    limit = options.pop(_LIMIT, None) or spec.max_episode_steps
    spec = replace(spec, kwargs=options, max_episode_steps=None if limit == _NO_LIMIT else limit)
    try:
        return spec.to_json()
    except (TypeError, ValueError):  # it was registered with a class or another object
        return None
