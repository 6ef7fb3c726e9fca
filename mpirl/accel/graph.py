"""A captured graph: the tensor operations of one function call, kept to be replayed."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from mpirl.accel.calls import CallWatcher
from mpirl.accel.numpy_ops import ReplayStep
from mpirl.accel.operations import OperationRecorder, memory_of
from mpirl.accel.recording import Recording, current_recording
from mpirl.accel.replay_steps import replay_step

T = TypeVar("T")
aten = torch.ops.aten


class TensorRecord:
    """The base of dataclasses, such as a batch, whose tensors can be a captured graph's inputs."""


def input_tensors(argument: Any) -> list[Tensor]:
    """List the tensors in a function's argument: a tensor, or a dataclass or dict of them."""
    if isinstance(argument, Tensor):
        return [argument]
    tensors = []
    for part in (argument if isinstance(argument, dict) else vars(argument)).values():
        if part is None:  # as most of a batch's fields are; the test for a tensor is slow
            continue
        if isinstance(part, Tensor):
            tensors.append(part)
        elif isinstance(part, (dict, TensorRecord)):
            tensors += input_tensors(part)
    return tensors


def with_copied_tensors(argument: Any) -> Any:
    """Copy a tensor, or a dataclass or dict of tensors, making each tensor contiguous."""
    if isinstance(argument, Tensor):
        return argument.clone(memory_format=torch.contiguous_format)
    if isinstance(argument, dict):
        return {key: with_copied_tensors(part) for key, part in argument.items()}
    if isinstance(argument, TensorRecord):
        record: Any = argument
        return replace(record, **with_copied_tensors(vars(argument)))
    return argument


class CapturedGraph(Generic[T]):
    """A replayable record of one function call: its operations, and every tensor they touched."""

    def __init__(self, function: Callable[[Any], T], argument: Any, watcher: CallWatcher) -> None:
        self.recording = Recording(with_copied_tensors(argument))
        self._inputs = [tensor.detach() for tensor in input_tensors(self.recording.argument)]
        self._input_arrays = [tensor.numpy() for tensor in self._inputs]
        with OperationRecorder(), ExitStack() as undo:
            if gc.isenabled():  # finalizers would look like calls that the function makes
                gc.disable()
                undo.callback(gc.enable)
            undo.callback(_resume, sys.getprofile())
            undo.callback(current_recording.reset, current_recording.set(self.recording))
            sys.setprofile(watcher.on_event)
            try:
                self.result = function(self.recording.argument)
            finally:
                sys.setprofile(None)

    def fits(self, argument: Any, inputs: list[Tensor]) -> bool:
        """Tell whether this captured graph can serve a call: same input size, same branches."""
        if inputs[0].shape != self._inputs[0].shape:
            return False
        return all(ask(argument) == answer for ask, answer in self.recording.conditions)

    def replay(self, inputs: list[Tensor]) -> T:
        """Run the captured operations on new inputs, and return `result`, overwritten in place."""
        steps = self._steps
        for place, tensor in zip(self._input_arrays, inputs, strict=True):
            place[...] = tensor.numpy()
        with torch.no_grad():
            for step in steps:
                step()
        return self.result

    def first_difference(self, other: "CapturedGraph[T]") -> str | None:
        """Compare two captured graphs, and return the source line where they first differ.

        Both operations and constants count. For equal graphs it returns None.
        """
        pairs = zip_longest(self._signature, other._signature, fillvalue=(None, "the update"))
        for (mine, _), (theirs, line) in pairs:
            if mine != theirs:
                return line
        return None

    @cached_property
    def _steps(self) -> list[ReplayStep]:
        with torch.no_grad():
            steps = map(replay_step, self.recording.operations)
            return [step for step in steps if step is not None]

    @cached_property
    def _signature(self) -> list[tuple[Any, str]]:
        """A description of the captured graph, by which it is compared with another.

        It says what each operation does to which memory, and its source line. The result comes
        last.
        """
        return list(self._describe_operations())

    def _describe_operations(self) -> Iterator[tuple[Any, str]]:
        # The graph's own tensors lie elsewhere in each recording, so they are known by their order.
        numbers = {memory_of(tensor): -i for i, tensor in enumerate(self._inputs, start=1)}
        line = "the update"
        for operation in self.recording.operations:
            function, line = operation.function, operation.line
            made, constant = [t for t in operation.outputs if t is not None], None
            if function is aten.lift_fresh.default:
                made, constant = list(operation.args), repr(operation.args[0].tolist())
            for tensor in made:
                numbers.setdefault(memory_of(tensor), -len(numbers) - 1)
            name = getattr(function, "__name__", None)
            yield (name, constant, _describe([operation.args, operation.kwargs], numbers)), line
        yield _describe(self.result, numbers), line


def _describe(value: Any, numbers: dict[int, int]) -> Any:
    if isinstance(value, Tensor):
        memory = memory_of(value)
        return numbers.get(memory, memory), value.storage_offset(), value.shape, value.stride()
    if isinstance(value, dict):
        return [(key, _describe(part, numbers)) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [_describe(part, numbers) for part in value]
    is_constant = isinstance(value, int | float | str | torch.dtype | None)
    return repr(value) if is_constant else type(value)


def _resume(profiler: Any) -> None:
    """Give the profiling hook back to a profiler that the user runs, such as cProfile."""
    if hasattr(profiler, "enable"):
        profiler.enable()
    else:
        sys.setprofile(profiler)
