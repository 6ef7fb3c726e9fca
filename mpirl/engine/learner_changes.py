"""Finds what has changed in a learner since its constructor ran, for checkpoints to restore.

A resume runs the constructor again, which gives it all that has not changed. Objects that the
constructor made are then changed in place, so whatever refers to them still does. What could not
be restored is refused, by its name.
"""

import hashlib
import json
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.engine.learner_records import (
    DELETED,
    Record,
    RecordReader,
    RecordWriter,
    cannot_save,
    has_record,
    is_immutable,
)
from mpirl.engine.learner_state import (
    Optimizer,
    SavesAttributes,
    in_shared_state,
    is_constant,
    reachable_from,
    saves_itself,
)
from mpirl.optim import MpiOptimizer

_OF_A_FUNCTION = "__qualname__", "__code__"


class LearnerChanges:
    """A tracker of how a learner has changed since its construction, for saving and resuming.

    The objects that it holds at that time are the *originals*, each known by its name. The values
    of the shared state are no part of the changes: load them after `apply`.
    """

    def __init__(self, learner: SavesAttributes, device: torch.device) -> None:
        self._learner, self._device = learner, device
        found = list(reachable_from(learner))
        self._originals = {name: value for name, value in found if not is_immutable(value)}
        # With these, a class that is defined within a function can be found too.
        kinds = {type(value) for _, value in found}
        self._classes = {(kind.__module__, kind.__qualname__): kind for kind in kinds}
        names = {id(value): name for name, value in self._originals.items()}
        writer = RecordWriter(names, self._classes, set(map(id, in_shared_state(learner))))
        self._digests: dict[str, dict[str, bytes]] = {}  # of each field of an original's record
        self._essences: dict[str, Any] = {}
        for name, value in self._originals.items():
            self._essences[name] = _essence(value, name, names)
            if not is_constant(value):
                record = writer.contents(value, name) if has_record(value) else {}
                self._digests[name] = {key: _digest(part) for key, part in record.items()}

    def check(self) -> None:
        """Raise a `UsageError` if the learner holds something that no checkpoint could save.

        It is the error that `records` would raise, but no tensor or array is copied.
        """
        for _ in self._present_records(with_values=False):
            pass

    def records(self) -> dict[str, Record]:
        """Return how the learner has changed since its construction, for a checkpoint.

        The changes are tensors and plain data, by the names of the changed objects.
        """
        changes = {}
        for name, record in self._present_records(with_values=True):
            if name in self._digests:
                before = self._digests[name]
                gone = {key: DELETED for key in before if key[0] == "." and key not in record}
                record = gone | {k: v for k, v in record.items() if _digest(v) != before.get(k)}
            if record:
                changes[name] = record
        return changes

    def apply(self, records: Mapping[str, Record]) -> None:
        """Restore a checkpoint's changes, `records`, to a newly constructed learner."""
        RecordReader(self._originals, self._classes, self._device).read(records)

    def _present_records(self, *, with_values: bool) -> Iterator[tuple[str, Record]]:
        """Yield the name and the serialized state of each object that the learner now holds."""
        found = [(name, v) for name, v in reachable_from(self._learner) if not is_immutable(v)]
        original_names = self._names_of_originals(found)
        # Functions and classes are found again by their own names, so they need no record.
        new = [(name, v) for name, v in found if id(v) not in original_names and has_record(v)]
        names = original_names | {id(value): f"new {name}" for name, value in new}
        left_out = set(map(id, in_shared_state(self._learner)))
        if not with_values:
            left_out |= {id(v) for _, v in found if isinstance(v, Tensor | np.ndarray)}
        writer = RecordWriter(names, self._classes, left_out)
        bases = defaultdict(list)  # the original tensors, by their storage
        for name, value in found:
            if (original := original_names.get(id(value))) is None:
                continue
            if _essence(value, name, names) != self._essences[original]:
                raise _refusal_of_change(value, name)
            if original in self._digests and has_record(value):
                yield original, writer.contents(value, name)
            if _is_dense(value) and value.is_contiguous():
                bases[value.untyped_storage().data_ptr()].append(value)
        for name, value in new:
            record = writer.new_object(value, name)
            if _is_dense(value):
                record |= _as_view(value, bases[value.untyped_storage().data_ptr()], names)
            yield names[id(value)], record

    def _names_of_originals(self, found: list[tuple[str, Any]]) -> dict[int, str]:
        """Map the `id` of each object that the learner's constructor made to its saved name.

        A network or an optimizer that is made anew, as in a reset, takes the name of the one
        whose place it has taken, and so do its parts.
        """
        names = {id(value): name for name, value in self._originals.items()}
        still_held = {id(value) for _, value in found}
        within_replacements: tuple[str, ...] = ()  # how the names of their parts begin
        for name, value in found:
            original = self._originals.get(name)
            if id(value) in names or id(original) in still_held:
                continue
            if _can_replace(value, original, is_part=name.startswith(within_replacements)):
                within_replacements += (f"{name}.",) if isinstance(value, nn.Module) else ()
                names[id(value)] = names.pop(id(original))
        return names


def _can_replace(value: Any, original: Any, *, is_part: bool) -> bool:
    """Tell whether a learner's new object can be saved as the `original` that it replaced.

    A resume then gives the state of `value` to `original`, and uses that instead.
    """
    if type(value) is not type(original):
        return False
    if isinstance(value, nn.Module):
        return _shapes_of(value) == _shapes_of(original)
    if not is_part:
        return saves_itself(value)
    if has_record(value):
        return isinstance(value, nn.Parameter)  # an optimizer refers to it; the rest is made anew
    return all(getattr(value, key, None) == getattr(original, key, None) for key in _OF_A_FUNCTION)


def _essence(value: Any, name: str, names: Mapping[int, str]) -> Any:
    """Return a fingerprint of the state in a learner's object that no checkpoint can restore.

    That state must not change after the constructor.
    """
    if isinstance(value, Optimizer):
        if isinstance(value, MpiOptimizer):
            groups = [value.parameters]
        else:
            groups = [group["params"] for group in value.param_groups]
        return [[names.get(id(parameter)) for parameter in group] for group in groups]
    if is_constant(value) or has_record(value):
        return None
    if isinstance(value, Iterator):  # such as a Python generator, or an open file
        reason, cure = "its position cannot be saved", "keep a counter or a path instead"
        raise cannot_save(name, value, reason, cure)
    try:
        return hashlib.sha256(pickle.dumps(value)).digest()  # only compared, and never loaded
    except Exception:  # each class refuses in its own way
        raise _refusal_of_change(value, name) from None


def _refusal_of_change(value: Any, name: str) -> Exception:
    if isinstance(value, Optimizer):
        reason = "its parameters are not those of the networks that the constructor gave it"
        cure = "make all networks in the constructor, and replace one only with its optimizer"
    else:
        reason = "its state cannot be read"
        cure = "wrap it in an object that has state_dict and load_state_dict"
    return cannot_save(name, value, reason, cure)


def _shapes_of(module: Any) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in module.named_parameters()}


def _is_dense(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout == torch.strided and value.numel() > 0


def _as_view(tensor: Tensor, bases: list[Tensor], names: Mapping[int, str]) -> Record:
    """Describe a tensor as a view of one of `bases`, if it is, so a resume shares their memory."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    span = sum((size - 1) * stride for size, stride in steps)
    for base in bases:
        offset = tensor.storage_offset() - base.storage_offset()
        if base.dtype == tensor.dtype and 0 <= offset < base.numel() - span:
            return {"view": [["object", names[id(base)]], [*tensor.stride()], offset]}
    return {}


def _digest(field: Any) -> bytes:
    def of_tensor(tensor: Tensor) -> str:
        data = tensor.to_dense().contiguous().view(-1).view(torch.uint8).numpy()
        return f"{tensor.dtype} {tensor.shape} {hashlib.sha256(data.data).hexdigest()}"

    return hashlib.sha256(json.dumps(field, default=of_tensor).encode()).digest()
