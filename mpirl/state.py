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

    def saved_names(self) -> tuple[str, ...]:
        return self.saved

    def state_dict(self) -> State:
        return {name: capture(getattr(self, name)) for name in self.saved_names()}

    def load_state_dict(self, state: State) -> None:
        for name in self.saved_names():
            setattr(self, name, restore(getattr(self, name), state[name]))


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
    return value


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
        if isinstance(part, int | float):
            continue
        if name in state and _shapes(state[name]) == _shapes(capture(part)):
            setattr(owner, name, restore(part, state[name]))
        else:
            misfits.append(name)
    return misfits


def _shapes(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _shapes(value) for key, value in state.items()}
    return getattr(state, "shape", None)
