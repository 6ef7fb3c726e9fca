"""Gives a stock Fetch or Hand environment a faster class, if that is sure to give the same bits."""

import hashlib
import inspect
from functools import cache
from pathlib import Path
from typing import Any

from mpirl.envs.fast_robots.fetch import FastFetch
from mpirl.envs.fast_robots.hand import FastHandReach, FastManipulation, FastTouch
from mpirl.envs.layers import package_of
from mpirl.envs.robots import mujoco_utils, rotations

# The mixins repeat the code of these files, and rely on these models. The digest is that of
# gymnasium-robotics 1.4.2. For another release, read what changed in the files, adapt the mixins,
# and add the new digest once tests/envs/test_fast_robots.py passes with it.
_MIRRORED_FILES = (
    "envs/robot_env.py",
    "envs/fetch/*.py",
    "envs/shadow_dexterous_hand/*.py",
    "envs/assets/fetch/*.xml",
    "envs/assets/hand/*.xml",
    "utils/mujoco_utils.py",
    "utils/rotations.py",
)
_KNOWN_DIGESTS = {"83303275408c3f4b"}
_LIBRARY = Path(mujoco_utils.__file__).parents[1]

# By the name of a base class in the library. The first that an environment has counts.
_MIXINS: dict[str, type] = {
    "MujocoFetchEnv": FastFetch,
    "MujocoHandReachEnv": FastHandReach,
    "MujocoManipulateTouchSensorsEnv": FastTouch,
    "MujocoManipulateEnv": FastManipulation,
}


def speed_up(env: Any) -> None:
    """Switch an unwrapped environment of gymnasium-robotics to its faster subclass, if it has one.

    It stays as it is if the library's code is not the known one: another release, a copy that was
    edited, or one whose functions were replaced at run time.
    """
    stock: type = type(env)
    mixins = [_MIXINS[base.__name__] for base in stock.__mro__ if base.__name__ in _MIXINS]
    if mixins and digest_of(_LIBRARY) in _KNOWN_DIGESTS and not _is_patched(stock):
        # Python allows this because the mixins derive from `gymnasium.Env`, as `stock` does.
        env.__class__ = _subclass(stock, mixins[0])


@cache
def digest_of(library: Path) -> str:
    """Return a hash of the files that the mixins mirror, in a copy of gymnasium-robotics."""
    paths = [path for pattern in _MIRRORED_FILES for path in sorted(library.glob(pattern))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]


def _is_patched(stock: type) -> bool:
    """Tell whether a method of a stock class, or a helper of theirs, is defined somewhere else."""
    classes = [base for base in stock.__mro__ if package_of(base) == "gymnasium_robotics"]
    return any(
        not function.__code__.co_filename.startswith(str(_LIBRARY))
        for owner in (*classes, mujoco_utils, rotations)
        for function in vars(owner).values()
        if inspect.isfunction(function)
    )


@cache
def _subclass(stock: type, mixin: type) -> type:
    def pickle_as_stock(env: Any) -> tuple[Any, ...]:
        return stock.__new__, (stock,), env.__getstate__()

    members = {"stock_class": stock, "__reduce__": pickle_as_stock, "__module__": __name__}
    return type(f"Fast{stock.__name__}", (mixin, stock), members)
