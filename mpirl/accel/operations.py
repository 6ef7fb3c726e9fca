"""Records each operation that torch runs, forward and backward, for graph capture."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mpirl.accel.private_torch import DispatchMode
from mpirl.accel.recording import Operation, authors_line, current_recording, prevent_replay

aten = torch.ops.aten

READS_A_VALUE = (
    "reads a tensor's value in Python; keep it a tensor, as with torch.where and self.log"
)
# They give a tensor other memory, which the steps that were recorded before would not follow.
_MOVING = {aten.set_, aten.resize_, aten.resize_as_}
_SHAPE_QUERIES = {aten.is_same_size, aten.sym_size, aten.sym_stride, aten.sym_numel}


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield the tensors in an operation's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from tensors_in(part)


def memory_of(tensor: Tensor) -> int:
    """Return the address of the memory that a tensor shares with all its views."""
    return tensor.untyped_storage().data_ptr()


def _aliases(value: Any) -> Any:
    """Replace tensors by views of them, whose shapes no later operation can change."""
    if isinstance(value, list | tuple):
        return type(value)(map(_aliases, value))
    return value.detach() if isinstance(value, Tensor) else value


class OperationRecorder(DispatchMode):
    """A torch dispatch mode that adds each operation to the graph that is being captured."""

    def __init__(self) -> None:
        super().__init__()
        self._from_python: set[int] = set()  # the memory of tensors that were made from Python data

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch spends seconds importing its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The watch on Python's calls would only slow this method down.
        watcher = sys.getprofile()
        sys.setprofile(None)
        try:
            result = op(*args, **(kwargs or {}))
            recording = current_recording.get()
            if recording is None or recording.obstacle:
                return result
            if operation := self._operation(op, args, kwargs or {}, result):
                recording.operations.append(operation)
            return result
        finally:
            sys.setprofile(watcher)

    def _operation(
        self, op: Any, args: Any, kwargs: dict[str, Any], result: Any
    ) -> Operation | None:
        """Return a torch call as an entry of the captured graph, or None if it gets none."""
        if op is aten.lift_fresh.default:
            self._from_python.add(memory_of(result))
            return Operation(op, (result.detach(),), {}, authors_line(sys._getframe()))
        if op.is_view or op.overloadpacket in _SHAPE_QUERIES:
            return None
        inputs, outputs = [*tensors_in([args, [*kwargs.values()]])], [*tensors_in(result)]
        if obstacle := self._obstacle(op, args, result, inputs + outputs):
            prevent_replay(obstacle)
            return None
        if torch.Tag.inplace_view in op.tags:
            return None
        taken = {memory_of(tensor) for tensor in inputs}
        fresh = [None if memory_of(tensor) in taken else tensor.detach() for tensor in outputs]
        if outputs and not op._schema.is_mutable and all(tensor is None for tensor in fresh):
            return None  # a view that its schema does not declare
        own_kwargs = {name: _aliases(value) for name, value in kwargs.items()}
        return Operation(op, _aliases(args), own_kwargs, authors_line(sys._getframe()), fresh)

    def _obstacle(self, op: Any, args: Any, result: Any, tensors: list[Tensor]) -> str | None:
        """Return why a captured graph could not replay this torch call, or None if it could."""
        if not isinstance(result, Tensor | list | tuple | None):
            is_number = isinstance(result, bool | int | float)
            return READS_A_VALUE if is_number else f"uses {op}, which cannot be replayed"
        if op.overloadpacket in _MOVING or any(t.layout != torch.strided for t in tensors):
            return f"uses {op}, which cannot be replayed"
        if torch.Tag.dynamic_output_shape in op.tags and not _indexes_by_position(op, args):
            return (
                f"makes a tensor whose shape depends on values ({op}); multiply by a mask instead"
            )
        if op._schema.is_mutable and self._from_python & {*map(memory_of, tensors_in(result))}:
            return (
                "changes a tensor that was made from Python data; start from torch.zeros or "
                "torch.full, or write x = x + y"
            )
        return None


def _indexes_by_position(op: Any, args: Any) -> bool:
    """Tell whether a torch operation indexes by integers, which unlike a mask fixes the shape."""
    masks = torch.bool, torch.uint8
    return op is aten.index.Tensor and all(t.dtype not in masks for t in tensors_in(args[1]))
