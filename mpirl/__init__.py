"""Reinforcement learning on CPU cores and batch queues, data-parallel over MPI."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mpirl.errors import UsageError

if TYPE_CHECKING:
    from mpirl import extend, logger, mpi, optim, testing
    from mpirl.mpi.run_on_ranks import launch
    from mpirl.nets.models.dynamics import load_dynamics
    from mpirl.policy.loading import load_policy
    from mpirl.training.session import train

__version__ = "0.1.0"
__all__ = [
    "UsageError",
    "extend",
    "launch",
    "load_dynamics",
    "load_policy",
    "logger",
    "mpi",
    "optim",
    "testing",
    "train",
]

_FUNCTIONS = {
    "launch": "mpi.run_on_ranks",
    "load_dynamics": "nets.models.dynamics",
    "load_policy": "policy.loading",
    "train": "training.session",
}

if "gymnasium" in sys.modules:  # so that gymnasium.make("mpirl:mpirl/PointPush-v0") finds it
    import_module("mpirl.envs")


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `--help` and the logger do not wait for torch."""
    if name in _FUNCTIONS:
        return getattr(import_module(f"mpirl.{_FUNCTIONS[name]}"), name)
    if name in __all__:
        return import_module(f"mpirl.{name}")
    raise AttributeError(f"module 'mpirl' has no attribute {name!r}")
