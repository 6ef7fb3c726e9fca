"""Finds what a checkpoint must save in a learner's attributes, so its author declares nothing.

A checkpoint holds that state in two parts:

1. The shared state, which `SavesAttributes` declares: networks, optimizers, tensors and numbers.
   All ranks must hold the same, it is stored once, and a fork takes the networks from it.
2. Whatever else has changed since the learner was constructed, which `learner_changes.py` finds.
   Each rank stores its own.
"""

import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from copy import deepcopy
from enum import Enum
from functools import partial
from inspect import isroutine
from types import MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.engine.kit import Kit
from mpirl.optim import MpiOptimizer
from mpirl.settings import Settings
from mpirl.storage.state import (
    Declaration,
    Inherited,
    State,
    Stateful,
    from_stored,
    holds_arrays,
    to_stored,
)

Optimizer = MpiOptimizer | torch.optim.Optimizer
SCALAR_TYPES = frozenset({type(None), bool, int, float, str})
Container = dict | list | deque | set  # the kinds that can change in place
_LONG_LIST = 100
# The classes of these packages are machinery, such as the job, a lock or a compiler's cache.
_MACHINERY = ("mpirl.", "mpi4py.", "_thread.", "torch._", "torch.jit.")


class SavesAttributes(Stateful):
    """An object whose attributes are all restored on resume, except those in `not_saved`."""

    not_saved: ClassVar[tuple[str, ...]] = ()  # such as an open file; a resume makes them anew

    def declared_state(self) -> Declaration:
        """List the attributes that are equal on all ranks, which a checkpoint stores once."""
        # A fork leaves plain numbers alone, since they may follow from settings that have changed.
        return tuple(
            Inherited(name) if holds_arrays(value) else name
            for name, value in attributes_of(self).items()
            if _is_shared(value)
        )

    def load_state_dict(self, state: State) -> None:
        """Load from a checkpoint's `state` the attributes that are equal on all ranks.

        The others stay as they are.
        """
        for name in self.saved_names():
            if name in state:
                # Copied, since torch's optimizers would keep the tensors that map the file.
                setattr(self, name, from_stored(getattr(self, name), deepcopy(state[name])))


def _is_shared(value: Any) -> bool:
    if not (holds_arrays(value) or isinstance(value, int | float | np.number)):
        return False
    try:
        return _is_plain_data(to_stored(value))
    except (TypeError, ValueError):  # an array that is no tensor's kind, such as one of text
        return False


def _is_plain_data(stored: Any) -> bool:
    """Tell whether torch can read a value back from a file without running code."""
    if type(stored) in (dict, OrderedDict, Counter):
        return all(map(_is_plain_data, stored.items()))
    if type(stored) in (list, tuple):
        return all(map(_is_plain_data, stored))
    return type(stored) in SCALAR_TYPES or isinstance(stored, Tensor)


def in_shared_state(value: Any) -> Iterator[Any]:
    """Yield the tensors and other objects whose values a learner's `state_dict` already saves."""
    if isinstance(value, nn.Module):
        keys = value.state_dict().keys()
        for named_tensors in (value.named_parameters, value.named_buffers):
            yield from (each for key, each in named_tensors(remove_duplicate=False) if key in keys)
    elif isinstance(value, Tensor) or hasattr(value, "state_dict"):
        yield value
        for name in value.saved_names() if isinstance(value, Stateful) else ():
            yield from in_shared_state(getattr(value, name))
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from in_shared_state(part)


def is_constant(value: Any) -> bool:
    """Tell whether checkpoints skip an object as stateless, like settings, functions or a `Kit`."""
    if isroutine(value) or isinstance(
        value, Settings | Kit | type | ModuleType | Enum | partial | weakref.ref
    ):
        return True
    is_machinery = f"{type(value).__module__}.".startswith(_MACHINERY)
    return is_machinery and not (hasattr(value, "state_dict") or isinstance(value, torch.Generator))


def saves_itself(value: Any) -> bool:
    """Tell whether an object's `state_dict` is all of its state, as an optimizer's is."""
    has_methods = hasattr(value, "state_dict") and hasattr(value, "load_state_dict")
    return has_methods and not isinstance(value, nn.Module | SavesAttributes | type)


def is_plain_object(value: Any) -> bool:
    """Tell whether an object consists of its attributes alone, as a dataclass does."""
    kind: Any = type(value)
    if isinstance(value, nn.Module | SavesAttributes | SimpleNamespace):
        return True
    is_ordinary = kind.__new__ is object.__new__ and kind.__reduce__ is object.__reduce__
    return is_ordinary and (hasattr(value, "__dict__") or hasattr(kind, "__slots__"))


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes of an object that a resume restores one by one."""
    if isinstance(value, MpiOptimizer):
        return {name: getattr(value, name) for name in value.hyperparameters}
    if saves_itself(value) or not (is_plain_object(value) or isinstance(value, Container)):
        return {}
    attributes = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType) and hasattr(value, name):
                attributes[name] = getattr(value, name)
    if isinstance(value, defaultdict):
        attributes["default_factory"] = value.default_factory
    left_out = getattr(type(value), "not_saved", ())
    for name in [left_out] if isinstance(left_out, str) else left_out:
        attributes.pop(name, None)
    return attributes


def reachable_from(
    learner: SavesAttributes, skip: Callable[[Any], bool] = lambda _: False
) -> Iterator[tuple[str, Any]]:
    """Yield each object that can be reached from a learner's attributes once, with its name.

    A name is the shortest way to the object, such as `self.history['loss']`.
    """
    queue, seen = deque([("self", learner)]), {id(learner): learner}
    while queue:
        name, value = queue.popleft()
        yield name, value
        for step, part in _parts_of(value):
            if type(part) not in SCALAR_TYPES and id(part) not in seen and not skip(part):
                seen[id(part)] = part
                queue.append((name + step, part))


def _parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the objects that one object holds, each with the expression that leads to it."""
    if is_constant(value):
        # These may hold the only reference to a generator, a tensor or a network.
        if isinstance(value, Kit):
            yield ".rng", value.rng
        elif isinstance(value, partial):
            yield from ((".args", value.args), (".keywords", value.keywords))
        elif isroutine(value):
            yield ".__self__", getattr(value, "__self__", None)
        return
    if isinstance(value, nn.Module):
        tensors = *value.named_parameters(recurse=False), *value.named_buffers(recurse=False)
        yield from ((f".{name}", part) for name, part in (*value.named_children(), *tensors))
    elif isinstance(value, Stateful) and saves_itself(value):
        yield from ((f".{name}", getattr(value, name)) for name in value.saved_names())
    elif isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        yield ".optimizer", value.optimizer
    elif isinstance(value, dict):
        for place, (key, part) in enumerate(value.items()):
            yield f".keys()[{place}]", key
            yield f"[{key!r}]" if type(key) in SCALAR_TYPES else f".values()[{place}]", part
    elif isinstance(value, Container | tuple | frozenset):
        for place, part in enumerate(value):
            if type(part) not in SCALAR_TYPES:
                yield f"[{place}]", part
    yield from ((f".{name}", part) for name, part in attributes_of(value).items())


def optimizers_of(learner: SavesAttributes) -> dict[str, Optimizer]:
    """Return the optimizers within a learner, by names such as `self.actor_optimizer`."""
    found = reachable_from(learner, skip=_holds_no_optimizer)
    return {name: part for name, part in found if isinstance(part, Optimizer)}


def _holds_no_optimizer(value: Any) -> bool:
    """Tell whether the search for a learner's optimizers can skip an object, to save time.

    It skips torch's and mpirl's own networks, and long lists of other things.
    """
    if isinstance(value, nn.Module):
        return type(value).__module__.startswith(("mpirl.", "torch."))
    is_long = isinstance(value, list | deque) and len(value) > _LONG_LIST
    return is_long and not isinstance(value[0], Optimizer)
