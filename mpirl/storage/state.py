"""Lets an object declare once which attributes are saved, for checkpoints, resumes and forks.

State is stored as tensors and plain data, so that reading a checkpoint runs no code.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from copy import deepcopy
from dataclasses import dataclass
from operator import is_
from typing import Any, ClassVar

import numpy as np
import torch

State = dict[str, Any]


@dataclass(frozen=True)
class Inherited:
    """A marker for a saved attribute that a forked run (`--init_from`) takes over if it fits.

    It fits if its shapes are unchanged.
    """

    name: str
    unless_changed: tuple[str, ...] = ()  # settings whose change makes the old value useless
    by_part: bool = False  # if true, the attribute's own declaration decides part by part


Declaration = tuple[str | Inherited, ...]


class Stateful:
    """An object that saves and restores the attributes which `saved` declares.

    A resume restores all of them. A fork takes over only those that are declared as `Inherited`.
    """

    saved: ClassVar[Declaration] = ()

    def declared_state(self) -> Declaration:
        """Return the declaration of the attributes that checkpoints save, by default `saved`.

        Override it where the declaration depends on the instance.
        """
        return self.saved

    def saved_names(self) -> list[str]:
        """Return the names of the attributes that a checkpoint holds."""
        return [each if isinstance(each, str) else each.name for each in self.declared_state()]

    def state_dict(self) -> State:
        """Return the saved attributes for a checkpoint. They share memory with this object."""
        return {name: to_stored(getattr(self, name)) for name in self.saved_names()}

    def load_state_dict(self, state: State) -> None:
        """Restore the saved attributes from a checkpoint's `state`, as `state_dict` gave it."""
        for name in self.saved_names():
            setattr(self, name, from_stored(getattr(self, name), state[name]))


def warm_start(owner: Stateful, old: State, changed: Collection[str]) -> dict[str, list[str]]:
    """Load into `owner` the attributes that a forked run inherits from the `old` run's state.

    `changed` names the settings in which the two runs differ. Returns the names of the parts that
    were not taken over, grouped by the reason.
    """
    left_out = defaultdict[str, list[str]](list)
    for entry in owner.declared_state():
        if not isinstance(entry, Inherited):
            continue
        name, part = entry.name, getattr(owner, entry.name)
        if spoiling := [setting for setting in entry.unless_changed if setting in changed]:
            left_out[f"{' and '.join(spoiling)} changed"].append(name)
        elif name not in old:
            left_out["that run is of another kind (see --load_path)"].append(name)
        elif entry.by_part:
            for reason, names in warm_start(part, old[name], changed).items():
                left_out[reason] += names
        elif _shapes(old[name]) == _shapes(to_stored(part)):
            setattr(owner, name, from_stored(part, old[name]))
        else:
            left_out["the shapes differ"].append(name)
    return left_out


def holds_arrays(value: Any) -> bool:
    """Tell whether a value is, or contains, an array, a random generator or a `state_dict`."""
    if isinstance(value, list | tuple | dict):
        parts: Iterable[Any] = value.values() if isinstance(value, dict) else value
        return any(map(holds_arrays, parts))
    arrays = torch.Tensor | np.ndarray | np.random.Generator
    return hasattr(value, "state_dict") or isinstance(value, arrays)


def to_stored(value: Any) -> Any:
    """Convert a value to tensors and plain data for a checkpoint, without copying its memory."""
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, dict):
        return {key: to_stored(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [to_stored(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def from_stored(value: Any, stored: Any) -> Any:
    """Restore a value from its `stored` form in a checkpoint, and return the result.

    That is `value` itself if it can be loaded in place or is equal already, since others may refer
    to it.
    """
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(stored)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = stored
    elif isinstance(value, np.ndarray):
        array = stored.numpy()
        is_alike = (array.shape, array.dtype) == (value.shape, value.dtype)
        return value if is_alike and array.tobytes() == value.tobytes() else array.copy()
    elif isinstance(value, torch.Tensor):
        value.detach().copy_(stored)
    elif isinstance(value, dict) and holds_arrays(value):
        by_key = {key: from_stored(value[key], part) for key, part in stored.items()}
        is_loaded = all(key in by_key and by_key[key] is part for key, part in value.items())
        return value if is_loaded else by_key
    elif holds_arrays(value):
        parts = [from_stored(*pair) for pair in zip(value, stored, strict=True)]
        return value if all(map(is_, parts, value)) else type(value)(parts)
    elif holds_arrays(stored) or repr(to_stored(value)) != repr(stored):  # so NaN equals NaN
        return deepcopy(stored)  # lets go of the file that tensors in it are mapped from
    return value


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _shapes(value) for key, value in state.items()}
    if isinstance(state, list):
        return [*map(_shapes, state)]
    return getattr(state, "shape", None)
