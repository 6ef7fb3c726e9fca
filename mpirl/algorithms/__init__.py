"""The algorithms, by name. Each is imported only when it is asked for."""

from difflib import get_close_matches
from importlib import import_module

from mpirl.errors import UsageError, one_line
from mpirl.settings import Settings

ALGORITHMS = {
    "her": "mpirl.algorithms.ddpg:HER",
    "ddpg": "mpirl.algorithms.ddpg:DDPG",
    "sac": "mpirl.algorithms.sac:SAC",
    "sac_v": "mpirl.algorithms.sac_v:ValueSAC",
    "td3": "mpirl.algorithms.td3:TD3",
}


def find_algorithm(name: str) -> type[Settings]:
    """The settings dataclass of a built-in name or of `module:Class`."""
    module, colon, class_name = ALGORITHMS.get(name, name).partition(":")
    if not colon:
        close = get_close_matches(name.lower(), ALGORITHMS, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(ALGORITHMS)}"
        raise UsageError(f"unknown algorithm {name}; {hint}")
    try:
        algorithm = getattr(import_module(module), class_name)
    except Exception as error:
        raise UsageError(f"cannot load the algorithm {name}: {one_line(error)}") from error
    if not (isinstance(algorithm, type) and issubclass(algorithm, Settings)):
        raise UsageError(f"{name} is no algorithm: derive it from mpirl.extend.OffPolicySettings")
    if "__dataclass_fields__" not in vars(algorithm):
        raise UsageError(f"the algorithm {name} needs @dataclass(frozen=True, kw_only=True)")
    return algorithm
