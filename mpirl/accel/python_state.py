"""Detects changes to the Python values that a function can reach, to keep graph capture safe.

If the function changes one of them, a replay would miss that. If something else changes one, the
graph may hold the old value as a constant. The snapshot follows only the names that the function's
code mentions, which keeps it small enough to be checked before every replay.
"""

import pickle
import random
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from operator import call, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.accel.recording import is_authors

GRADIENTS = "zero_grad"  # stands for the name of any `.grad`, since this call usually replaces it
_ABSENT = object()
_CONSTANTS = (int, float, complex, str, bytes, type(None), range, np.generic, torch.dtype)
_DEFINITIONS = (FunctionType, ModuleType, type, property, staticmethod, classmethod)
_MODULE_PARTS = ("_modules", "_parameters", "_buffers")


class PythonState:
    """A snapshot of the attributes, globals, items and arrays that a function can reach.

    Graph capture uses it to detect that one of them has changed.
    """

    def __init__(
        self, function: object, namespaces: Iterable[Mapping[str, Any]], names: Collection[str]
    ) -> None:
        """Snapshot the Python values reachable from a function and from its code's globals."""
        self._names, self._seen = names, set[int]()
        # A slot holds one object. These lists are parallel, so that one pass in C checks them all.
        self._getters: list[Callable[[Any], Any]] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._slot_names: list[str] = []
        # A probe measures what has no identity, such as a list's length or an array's content.
        self._probes: list[tuple[Callable[[], Any], Any, str]] = []
        self._generators: list[tuple[Callable[[], Any], Any, str]] = []
        self.unwatchable: str | None = None  # the name of something whose state cannot be read

        self._add_generator(partial(np.random.get_state, legacy=False), "random")
        self._visit(function, "self")
        for namespace in {id(each): each for each in namespaces}.values():
            self._visit_namespace(namespace)

    def changed_value(self) -> str | None:
        """Return the name of a Python value that has changed since the snapshot, or None."""
        for measure, before, name in self._probes:
            if measure() != before:
                return name
        try:
            if all(map(is_, map(call, self._getters, self._keys), self._values)):
                return None
        except (KeyError, AttributeError, ValueError):
            pass  # something was deleted, which the loop below finds
        return next(self._changed_slots(), None)

    def used_generator(self) -> str | None:
        """Return the name of a numpy or Python random generator used since the snapshot."""
        for measure, before, name in self._generators:
            if measure() != before:
                return name
        return None

    def _changed_slots(self) -> Iterator[str]:
        slots = zip(self._getters, self._keys, self._values, self._slot_names, strict=True)
        for get, key, before, name in slots:
            now = _read(get, key)
            is_equal = type(now) is type(before) and isinstance(now, _CONSTANTS) and now == before
            if now is not before and not is_equal:
                yield name

    def _add_slot(self, get: Callable[[Any], Any], key: Any, name: str) -> None:
        value = _read(get, key)
        if value is not _ABSENT:
            self._getters.append(get)
            self._keys.append(key)
            self._values.append(value)
            self._slot_names.append(name)
            self._visit(value, name)

    def _add_probe(self, measure: Callable[[], Any], name: str) -> None:
        self._probes.append((measure, measure(), name))

    def _add_generator(self, get_state: Callable[[], Any], name: str) -> None:
        def measure() -> bytes:
            return pickle.dumps(get_state())

        self._generators.append((measure, measure(), name))

    def _visit(self, value: Any, name: str) -> None:
        """Add the mutable parts of a value to the snapshot, under the `name` that code uses."""
        if isinstance(value, _CONSTANTS) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._add_probe(lambda: (value.data_ptr(), value.requires_grad), name)
            if value.is_leaf and value.requires_grad:
                self._add_probe(partial(_gradient_memory, value), GRADIENTS)
        elif isinstance(value, np.ndarray):
            self._add_probe(value.tobytes, name)
        elif isinstance(value, np.random.Generator):
            self._add_generator(lambda: value.bit_generator.state, name)
        elif isinstance(value, np.random.RandomState):
            self._add_generator(partial(value.get_state, legacy=False), name)
        elif isinstance(value, random.Random):
            self._add_generator(value.getstate, name)
        elif isinstance(value, dict | list | deque):
            self._add_probe(value.__len__, name)
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                self._add_slot(value.__getitem__, key, name)
        elif isinstance(value, set | bytearray):
            self._add_probe(value.copy, name)
        elif isinstance(value, tuple):
            self._visit_all(value, name)
        elif isinstance(value, Iterator):
            self.unwatchable = name
        else:
            self._visit_object(value, name)

    def _visit_all(self, values: Iterable[Any], name: str) -> None:
        for value in values:
            self._visit(value, name)

    def _visit_object(self, value: Any, name: str) -> None:
        if isinstance(value, MethodType):
            self._visit_all((value.__self__, value.__func__), name)
        elif isinstance(value, partial):
            self._visit_all((value.func, *value.args, *value.keywords.values()), name)
        elif isinstance(value, property):
            self._visit(value.fget, name)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, ModuleType):
            if is_authors(value.__name__):
                self._visit_namespace(vars(value))
        elif isinstance(value, type):
            for base in value.__mro__:
                if is_authors(base.__module__):
                    self._visit_namespace(vars(base))
        else:
            self._visit_instance(value)

    def _visit_function(self, function: FunctionType) -> None:
        if wrapped := getattr(function, "__wrapped__", None):
            self._visit(wrapped, function.__name__)
        if not is_authors(function.__globals__.get("__name__") or "__main__"):
            return
        cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
        for cell, name in cells:
            self._add_slot(cell.__getattribute__, "cell_contents", name)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._visit_all(defaults, function.__name__)
        self._visit_namespace(vars(function))

    def _visit_namespace(self, namespace: Mapping[str, Any]) -> None:
        """Snapshot those variables of a module or class that the captured function mentions."""
        for name in self._mentioned(namespace):
            if isinstance(namespace[name], _DEFINITIONS):
                self._visit(namespace[name], name)
            else:
                self._add_slot(namespace.__getitem__, name, name)

    def _visit_instance(self, instance: Any) -> None:
        kind = type(instance)
        self._visit(kind, kind.__name__)
        for name in self._mentioned(getattr(kind, "__slots__", ())):
            self._add_slot(instance.__getattribute__, name, name)
        attributes = getattr(instance, "__dict__", {})
        is_frozen = hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.frozen
        for name in self._mentioned(attributes):
            if is_frozen:
                self._visit(attributes[name], name)
            elif not (isinstance(instance, nn.Module) and name in _MODULE_PARTS):
                self._add_slot(attributes.__getitem__, name, name)
        if isinstance(instance, nn.Module):
            for part in _MODULE_PARTS:
                for name in attributes[part]:
                    self._add_slot(attributes[part].__getitem__, name, name)
        if is_authors(kind.__module__) and not is_frozen:
            self._add_probe(attributes.__len__, f"the attributes of a {kind.__name__}")

    def _mentioned(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self._names and not name.startswith("__")]


def _gradient_memory(parameter: Tensor) -> int | None:
    """Return the address of a parameter's `.grad`, or 0 if it is part of an optimizer's vector.

    A later update may add to a gradient, and would not find one that only a replay has made.
    """
    gradient = parameter.grad
    if gradient is None:
        return None
    return 0 if gradient._base is not None else gradient.data_ptr()


def _read(get: Callable[[Any], Any], key: Any) -> Any:
    try:
        return get(key)
    except (KeyError, AttributeError, ValueError):  # the last is that of an empty cell
        return _ABSENT
