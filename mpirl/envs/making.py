"""Makes the environment that the user names, and wraps it in mpirl's `Boundary`."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from inspect import Parameter, signature
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id
from gymnasium.vector import VectorEnv

from mpirl.envs import old_gym, teams
from mpirl.envs.boundary import Boundary, own_copy
from mpirl.envs.finding import module_that_registers
from mpirl.envs.layers import Env, layers_of, package_of
from mpirl.envs.process_state import ProcessState, restore_callers_state
from mpirl.envs.quiet import stdout_to_stderr
from mpirl.envs.vector_rows import single_env_of
from mpirl.errors import UsageError, one_line
from mpirl.mpi.watchdog import extended_timeout

EnvSource = str | Callable[..., Any]
# Their environments take all randomness from `reset`'s seed, and change no global state.
_WELL_BEHAVED = {"gymnasium", "gymnasium_robotics", "mpirl"}


def make_env(
    source: EnvSource,
    kwargs: Mapping[str, Any],
    seed: int = 0,
    *,
    live_normalizers: bool = False,
    fast_simulator: bool = True,
    action_masks: bool = True,
) -> Boundary:
    """Make an environment from a gymnasium id, `module:Id-v0`, `module:factory` or a callable.

    `seed` fixes what its constructor draws from the global random generators. `live_normalizers`
    leaves gymnasium's normalizing wrappers on, for a stored run that learned behind them.
    `fast_simulator` gives a stock Fetch or Hand task a faster class with the same results.
    `action_masks` adds to each observation the mask of allowed actions, if there is one.
    Of a vector environment, it makes one row.
    """
    name = env_name(source)
    state = ProcessState(np.random.MT19937(0))
    env = _construct(source, kwargs, state, seed, rows=None)
    if is_vector := isinstance(env, VectorEnv):
        with _constructing(name, state, seed):
            env = single_env_of(env)
    if old_gym.is_env(env):
        env = old_gym.adapt(env)
    elif teams.is_env(env):
        env = teams.Team(env)
    if not isinstance(env, gymnasium.Env):
        raise UsageError(f"{name} returned {type(env).__name__}, which is not an environment")
    for space in ("observation_space", "action_space"):
        if not isinstance(getattr(env, space, None), gymnasium.Space):
            raise UsageError(f"the environment {name} has no gymnasium {space}")
    is_well_behaved = not is_vector and _is_well_behaved(name, env)
    # A user's code may reach into the simulator in any way, so that stays the stock one.
    is_robot = is_well_behaved and package_of(type(env.unwrapped)) == "gymnasium_robotics"
    if fast_simulator and is_robot:
        from mpirl.envs.fast_robots.stock import speed_up  # other tasks need not import MuJoCo

        speed_up(env.unwrapped)
    boundary = Boundary(env, None if is_well_behaved else state, live_normalizers=live_normalizers)
    boundary.is_vector_row = is_vector
    if action_masks:
        boundary.look_for_masks()
    return boundary


def make_vector_env(
    source: EnvSource, kwargs: Mapping[str, Any], seed: int, rows: int
) -> tuple[VectorEnv, ProcessState]:
    """Make a vector environment of so many rows, and return it with its own global generators."""
    state = ProcessState(np.random.MT19937(0))
    return _construct(source, kwargs, state, seed, rows), state


def _construct(
    source: EnvSource, kwargs: Mapping[str, Any], state: ProcessState, seed: int, rows: int | None
) -> Any:
    """Construct an environment. A vector environment gets so many `rows`, or else one."""
    name, kwargs = env_name(source), own_copy(dict(kwargs))
    with _constructing(name, state, seed):
        factory = source if callable(source) else _named_factory(source)
        parameters = _parameters_of(factory)
        is_required = "num_envs" in parameters and parameters["num_envs"].default is Parameter.empty
        if rows is None and (not is_required or "num_envs" in kwargs):
            env = factory(**kwargs)
            if not isinstance(env, VectorEnv):
                return env
            env.close()
        if "num_envs" in kwargs:
            raise UsageError("take num_envs out of env_kwargs, and give it as --workers")
        # Some, such as EnvPool's, take a seed only as they are made.
        seeded = {"seed": seed} if "seed" in parameters else {}
        env = factory(**seeded | kwargs, num_envs=rows or 1)
        if not isinstance(env, VectorEnv) or env.num_envs != (rows or 1):
            raise UsageError(f"{name} must return a gymnasium VectorEnv of num_envs environments")
        return env


def _parameters_of(factory: Callable[..., Any]) -> Mapping[str, Parameter]:
    with suppress(ValueError):  # a class that is written in C may have no signature
        return signature(factory).parameters
    return {}


@contextmanager
def _constructing(name: str, state: ProcessState, seed: int) -> Iterator[None]:
    """Run an environment's import or constructor, and undo what they change of global state."""
    with ExitStack() as stack:
        stack.enter_context(extended_timeout())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(stdout_to_stderr())
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.callback(restore_callers_state)
        try:
            with state:
                state.seed(seed % 2**32)
                yield
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"cannot make the environment {name}: {one_line(error)}") from error


def _is_well_behaved(name: str, env: Env) -> bool:
    """Tell whether an environment, its wrappers and its factory all come from known packages.

    The factory counts, since a user's may put code of its own into gymnasium's wrappers.
    """
    packages = {package_of(type(layer)) for layer in layers_of(env)}
    module, _, _ = name.rpartition(":")
    if module:
        packages.add(module.partition(".")[0])
    return packages <= _WELL_BEHAVED and not isinstance(env, teams.Team)


def env_name(source: EnvSource) -> str:
    """Return an environment's name for logs. For a module's function, it is a valid `--env`."""
    if isinstance(source, str):
        return source
    factory = getattr(source, "func", source)  # sees through functools.partial
    return f"{factory.__module__}:{getattr(factory, '__qualname__', type(factory).__name__)}"


def _import_users_module(name: str) -> ModuleType:
    """Import the module of a user's environment, and go to the directory that its import chose.

    So if the import changes the working directory, every later instance starts there too.
    """
    os.chdir(_directory_after_import(name, os.getcwd()))
    return import_module(name)


@cache
def _directory_after_import(name: str, directory_before: str) -> str:
    import_module(name)
    return os.getcwd()


def _hint_for_unknown(name: str) -> str:
    """Suggest the module that would register an unknown id, or else a known id that is like it."""
    for plugin in entry_points(group="gymnasium.envs"):  # which gymnasium itself no longer loads
        if plugin.attr and plugin.name.lower() == name.partition("/")[0].lower():
            return f"; call {plugin.module}.{plugin.attr}() first, as in a module of your own"
    module = module_that_registers(name)
    if module and module not in sys.modules:
        return f"; the installed module {module} may register it: try --env={module}:{name}"
    close = get_close_matches(name, gymnasium.registry, n=1, cutoff=0.8)
    return f"; did you mean {close[0]}?" if close else ""


def _named_factory(source: str) -> Callable[..., Any]:
    """Return the function that `module:factory` names, or else one that makes the id `source`."""
    module_name, _, name = source.rpartition(":")
    factory = module_name and getattr(_import_users_module(module_name), name, None)
    return factory if callable(factory) else lambda **kwargs: _make_by_id(source, kwargs)


def _make_by_id(source: str, kwargs: Mapping[str, Any]) -> Any:
    module_name, _, name = source.rpartition(":")
    prefers_old_gym = module_name == "gym" or name not in gymnasium.registry
    if module_name and old_gym.knows(name) and prefers_old_gym:
        return old_gym.make(name, kwargs)
    if name.startswith("ALE/") and find_spec("ale_py"):
        import_module("ale_py")  # which registers the Atari games
    if name not in gymnasium.registry:
        import_module("mpirl.envs.robots")
    namespace, base, _ = parse_env_id(name)
    version = find_highest_version(namespace, base)
    current = get_env_id(namespace, base, version)
    if name not in gymnasium.registry and version is None:
        raise UsageError(f"unknown environment {source}{_hint_for_unknown(name)}")
    try:
        return gymnasium.make(name, disable_env_checker=True, **kwargs)
    except (gymnasium.error.Error, ImportError) as error:
        if name == current:
            raise
        raise UsageError(
            f"the environment {name} is not available: use the current version, {current}"
        ) from error
