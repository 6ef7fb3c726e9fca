"""State is declared once, by name, and saved as tensors and plain data, which load without code."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any, ClassVar

import numpy as np
import torch

State = dict[str, Any]


class Stateful:
    """Saves and restores the attributes that `saved` names."""

    saved: ClassVar[tuple[str, ...]] = ()
    optional: ClassVar[tuple[str, ...]] = ()  # those of `saved` that older checkpoints lack

    def saved_names(self) -> tuple[str, ...]:
        return self.saved

    def state_dict(self) -> State:
        return {name: capture(getattr(self, name)) for name in self.saved_names()}

    def load_state_dict(self, state: State) -> None:
        for name in self.saved_names():
            if name in state or name not in self.optional:
                setattr(self, name, restore(getattr(self, name), state[name]))


def is_state(value: Any) -> bool:
    """Whether `capture` knows it as something that may change, unlike settings or text."""
    return isinstance(value, int | float | np.number) or _has_parts(value)


def _has_parts(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return any(map(_has_parts, value.values() if isinstance(value, dict) else value))
    arrays = torch.Tensor | np.ndarray | np.random.Generator
    return hasattr(value, "state_dict") or isinstance(value, arrays)


def capture(value: Any) -> Any:
    """The storable form of `value`. It shares memory with it: a buffer is never copied."""
    if hasattr(value, "state_dict"):
        return value.state_dict()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.ndarray):
        return torch.from_numpy(value)
    if isinstance(value, torch.Tensor):
        return value.detach()
    if isinstance(value, dict):
        return {key: capture(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [capture(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def restore(value: Any, stored: Any) -> Any:
    """Undo `capture`, in place where others may refer to `value`, and return the result."""
    if hasattr(value, "load_state_dict"):
        value.load_state_dict(stored)
    elif isinstance(value, np.random.Generator):
        value.bit_generator.state = stored
    elif isinstance(value, np.ndarray):
        return stored.numpy().copy()
    elif isinstance(value, torch.Tensor):
        value.detach().copy_(stored)
    elif isinstance(value, dict) and _has_parts(value):
        return {key: restore(value[key], part) for key, part in stored.items()}
    elif _has_parts(value):
        return type(value)(restore(*pair) for pair in zip(value, stored, strict=True))
    else:
        return deepcopy(stored)  # lets go of the file that tensors in it are mapped from
    return value


def adopt_if_fits(owner: object, names: Iterable[str], state: State) -> list[str]:
    """Restore the named parts whose shapes match those in `state`, and return the other names.

    Plain numbers stay as they are, since they may follow from settings that have changed.
    """
    misfits = []
    for name in names:
        part = getattr(owner, name)
        if not _has_parts(part):
            continue
        if name in state and _shapes(state[name]) == _shapes(capture(part)):
            setattr(owner, name, restore(part, state[name]))
        else:
            misfits.append(name)
    return misfits


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _shapes(value) for key, value in state.items()}
    if isinstance(state, list):
        return [*map(_shapes, state)]
    return getattr(state, "shape", None)
