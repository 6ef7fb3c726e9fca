"""Serializes the objects within a learner as tensors and plain data, and reads them back.

A *record* describes one object that can change, as a dict of fields. A field whose key begins with
a dot is an attribute. Values in a record are *encoded*: a scalar stands for itself, and anything
else is a list that begins with a tag, such as `["object", "self.actor"]` or `["complex", 0, 1]`.
Reading imports nothing, and calls no constructor of the user's.
"""

import io
import random
import sys
from collections import deque
from collections.abc import Callable, Collection, Mapping
from enum import Enum
from functools import partial, reduce
from inspect import ismethod
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.engine.learner_state import (
    SCALAR_TYPES,
    Container,
    attributes_of,
    is_plain_object,
    saves_itself,
)
from mpirl.errors import UsageError

Record = dict[str, Any]
Classes = Mapping[tuple[str, str], type]  # by their module and qualified name
Generator = np.random.Generator | np.random.RandomState | random.Random | torch.Generator
DELETED = ["deleted"]  # stands for an attribute that the object no longer has

# The types of values that never change, each with the arguments that make such a value again.
_IMMUTABLES: dict[str, tuple[type, Callable[[Any], Any], Callable[..., Any]]] = {
    "bytes": (bytes, lambda value: [value.hex()], bytes.fromhex),
    "complex": (complex, lambda value: [value.real, value.imag], complex),
    "range": (range, lambda value: [value.start, value.stop, value.step], range),
    "slice": (slice, lambda value: [value.start, value.stop, value.step], slice),
    "frozenset": (frozenset, list, lambda *items: frozenset(items)),
    "path": (Path, lambda value: [str(value)], Path),
    "device": (torch.device, lambda value: [str(value)], torch.device),
    "dtype": (torch.dtype, lambda value: [str(value).split(".")[1]], partial(getattr, torch)),
}


def cannot_save(name: str, value: Any, reason: str, cure: str) -> UsageError:
    """Return the error which says that a checkpoint cannot hold a named part of a learner."""
    return UsageError(
        f"a checkpoint cannot hold the learner's {name} ({type(value).__name__}), since {reason}: "
        f"{cure}. If a resume may make the attribute anew, list its name in `not_saved`, a tuple "
        "in the learner's class"
    )


def is_immutable(value: Any) -> bool:
    """Tell whether a value is immutable, so that a checkpoint stores it by value."""
    kinds = (kind for kind, _, _ in _IMMUTABLES.values())
    return type(value) in SCALAR_TYPES or isinstance(value, (tuple, np.generic, *kinds))


def has_record(value: Any) -> bool:
    """Tell whether all of an object's state can be serialized for a checkpoint."""
    if isinstance(value, np.ndarray):
        return type(value) is np.ndarray and not value.dtype.hasobject
    if isinstance(value, Tensor | Container | Generator):
        return not isinstance(value, random.SystemRandom)
    return saves_itself(value) or is_plain_object(value)


def _find_definition(module: str, name: str, classes: Classes) -> Any:
    """Return a class or a function of a module that is imported already, or else None."""
    if (module, name) in classes:
        return classes[module, name]
    found = sys.modules.get(module)
    return reduce(lambda owner, part: getattr(owner, part, None), name.split("."), found)


class RecordWriter:
    """A serializer of a learner's objects for a checkpoint. They refer to each other by name."""

    def __init__(
        self, names: Mapping[int, str], classes: Classes, without_values: Collection[int]
    ) -> None:
        """Set up a serializer for the objects in `names`, which maps their `id` to their name.

        For an object whose `id` is in `without_values`, tensor and array values and its
        `state_dict` are left out.
        """
        self._names, self._classes, self._without_values = names, classes, without_values

    def contents(self, value: Any, name: str) -> Record:
        """Serialize an object's attributes and contents, to be loaded into one of its class."""
        record = {
            f".{key}": self._encode(part, f"{name}.{key}")
            for key, part in attributes_of(value).items()
        }
        has_values = id(value) not in self._without_values
        if isinstance(value, Tensor):
            if nn.parameter.is_lazy(value):
                raise cannot_save(name, value, "it has no shape yet", "run its module once first")
            record["layout"] = [[*value.shape], self._encode(value.dtype, name)]
            record["requires_grad"] = value.requires_grad and value.is_leaf
            if has_values:
                record["tensor"] = value.detach().to("cpu", copy=True)
        elif isinstance(value, np.ndarray):
            if has_values:
                np.save(file := io.BytesIO(), value, allow_pickle=False)
                record["array"] = torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()
        elif isinstance(value, Generator):
            record["generator"] = self._encode(_generator_state(value), name)
        elif saves_itself(value):
            if has_values:
                record["state_dict"] = self._encode(value.state_dict(), f"{name}.state_dict()")
        elif isinstance(value, Container):
            items = chain.from_iterable(value.items()) if isinstance(value, dict) else value
            record["items"] = [self._encode(item, f"{name}[...]") for item in items]
        return record

    def new_object(self, value: Any, name: str) -> Record:
        """Serialize an object made after the learner's constructor, so a resume can recreate it."""
        if not has_record(value):
            raise cannot_save(name, value, "its state cannot be read", "keep plain data instead")
        record = {"class": self._encode(type(value), name)} | self.contents(value, name)
        if isinstance(value, Tensor):
            if value.layout != torch.strided:
                raise cannot_save(name, value, "it is sparse", "keep it as a dense tensor")
            record["on_cpu"] = value.is_cpu
        elif isinstance(value, deque):
            record["maxlen"] = value.maxlen
        elif isinstance(value, np.random.Generator):
            record["bit_generator"] = self._encode(type(value.bit_generator), name)
        elif saves_itself(value):
            reason = "it was made after the constructor"
            raise cannot_save(name, value, reason, "make it in the constructor")
        return record

    def _encode(self, value: Any, name: str) -> Any:
        if type(value) in SCALAR_TYPES:
            return value
        if id(value) in self._names:
            return ["object", self._names[id(value)]]
        if isinstance(value, np.generic):
            return ["numpy", value.dtype.str, value.tobytes().hex()]
        if isinstance(value, tuple):
            return ["tuple", *(self._encode(part, name) for part in (type(value), *value))]
        for tag, (kind, arguments, _) in _IMMUTABLES.items():
            if isinstance(value, kind):
                return [tag, *(self._encode(part, name) for part in arguments(value))]
        if isinstance(value, Enum):
            return ["attribute", self._encode(type(value), name), value.name]
        if ismethod(value) and getattr(value.__self__, value.__name__, None) == value:
            return ["attribute", self._encode(value.__self__, name), value.__name__]
        if hasattr(value, "__qualname__"):
            return self._encode_definition(value, name)
        return ["copy", self.new_object(value, name)]  # such as a part of a `state_dict`

    def _encode_definition(self, definition: Any, name: str) -> Any:
        module = getattr(definition, "__module__", None) or ""
        for title in (definition.__qualname__, definition.__name__):
            if _find_definition(module, title, self._classes) is definition:
                return ["definition", module, title]
        reason = f"a resume could not find {definition.__qualname__}"
        cure = "define that at the top level of a module, or set the attribute in the constructor"
        raise cannot_save(name, definition, reason, cure)


class RecordReader:
    """A deserializer that restores a learner's objects from a checkpoint, creating missing ones."""

    def __init__(self, objects: Mapping[str, Any], classes: Classes, device: torch.device) -> None:
        """Prepare to restore a checkpoint into the learner's existing `objects`, given by name.

        Tensors from a GPU go to `device`.
        """
        self._objects, self._classes, self._device = dict(objects), classes, device

    def read(self, records: Mapping[str, Record]) -> None:
        """Restore the learner's objects from saved records, skipping those it no longer has."""
        for name, record in records.items():
            if "layout" in record and name in self._objects:  # first, since views may be made of it
                self._objects[name].data = self._zeros(record, self._objects[name].device)
        for name, record in records.items():
            if "class" in record:
                self._objects[name] = self._make(record)
        pairs = [(self._objects[name], records[name]) for name in records if name in self._objects]
        # Attributes come first, since the hash of a dict's key may depend on them.
        for fill in (self._fill_attributes, self._fill_contents, self._load_state_dict):
            for value, record in pairs:
                fill(value, record)

    def _make(self, record: Record) -> Any:
        """Create an empty object of the class that a checkpoint's record names, to be filled in."""
        kind = self._decode(record["class"])
        if "view" in record:
            base, stride, offset = record["view"]
            base = self._decode(base).detach()
            return base.as_strided(record["layout"][0], stride, base.storage_offset() + offset)
        if issubclass(kind, Tensor):
            tensor = self._zeros(record, "cpu" if record["on_cpu"] else self._device)
            return nn.Parameter(tensor, requires_grad=False) if kind is nn.Parameter else tensor
        if kind is np.ndarray:
            return _array_in(record)
        if kind is np.random.Generator:
            return kind(self._decode(record["bit_generator"])())
        if kind in (np.random.RandomState, torch.Generator):
            return kind()
        value = kind.__new__(kind)
        if isinstance(value, deque):
            deque.__init__(value, (), record["maxlen"])
        return value

    def _zeros(self, record: Record, device: torch.device | str) -> Tensor:
        shape, dtype = record["layout"]
        return torch.zeros(shape, dtype=self._decode(dtype), device=device)

    def _fill_attributes(self, value: Any, record: Record) -> None:
        for key, part in record.items():
            if not key.startswith("."):
                continue
            # Past the class's own `__setattr__`, which a frozen dataclass has, and a module too.
            if part != DELETED:
                object.__setattr__(value, key[1:], self._decode(part))
            elif key[1:] in attributes_of(value):
                object.__delattr__(value, key[1:])

    def _fill_contents(self, value: Any, record: Record) -> None:
        if isinstance(value, Tensor):
            self._fill_tensor(value, record)
        elif "array" in record:
            array = _array_in(record)
            if array.shape != value.shape:
                value.resize(array.shape, refcheck=False)
            value[...] = array
        elif "generator" in record:
            _set_generator_state(value, self._decode(record["generator"]))
        elif "items" in record:
            items = [self._decode(item) for item in record["items"]]
            value.clear()
            if isinstance(value, dict):
                for key, item in zip(items[::2], items[1::2], strict=True):
                    value[key] = item
            else:
                (value.update if isinstance(value, set) else value.extend)(items)

    def _fill_tensor(self, tensor: Tensor, record: Record) -> None:
        if "tensor" in record:
            tensor.detach().copy_(record["tensor"])
        if "requires_grad" in record:
            tensor.requires_grad_(record["requires_grad"])

    def _load_state_dict(self, value: Any, record: Record) -> None:
        if "state_dict" in record:
            value.load_state_dict(self._decode(record["state_dict"]))

    def _decode(self, encoded: Any) -> Any:
        match encoded:
            case ["object", name]:
                return self._require(self._objects.get(name), name, "its constructor does not set")
            case ["definition", module, name]:
                found = _find_definition(module, name, self._classes)
                return self._require(found, f"{module}.{name}", "its code has not imported")
            case ["attribute", owner, name]:
                return getattr(self._decode(owner), name)
            case ["numpy", dtype, data]:
                return np.ndarray((), dtype, bytes.fromhex(data))[()]
            case ["tuple", kind, *parts]:
                kind, items = self._decode(kind), [*map(self._decode, parts)]
                return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
            case ["copy", record]:
                value = self._make(record)
                self._fill_attributes(value, record)
                self._fill_contents(value, record)
                return value
            case [tag, *arguments]:
                return _IMMUTABLES[tag][2](*map(self._decode, arguments))
        return encoded

    @staticmethod
    def _require(found: Any, name: str, problem: str) -> Any:
        if found is None:
            raise UsageError(f"the learner in the checkpoint needs {name}, which {problem}")
        return found


def _array_in(record: Record) -> np.ndarray:
    return np.load(io.BytesIO(record["array"].numpy().tobytes()), allow_pickle=False)


def _generator_state(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _set_generator_state(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
