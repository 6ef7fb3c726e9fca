"""Graph capture: records what a function does to tensors, and replays it without torch's overhead.

Between the kernels, an update is some fifty tiny operations, whose time goes to dispatching and to
autograd. Capture runs the update once, backward passes included, and keeps every tensor. A replay
is a plain list of calls that overwrite those tensors, as a CUDA graph is on a GPU.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import is_dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mpirl.accel.backend import current_backend
from mpirl.accel.numpy_ops import ReplayStep, step_for

T = TypeVar("T")
aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty}
_MOST_GRAPHS = 16
_recording: ContextVar["CapturedGraph[Any] | None"] = ContextVar("recording", default=None)


def record_call(action: Callable[..., object], *arguments: Any) -> None:
    """Call `action` now, and again in each replay. It is for work that torch cannot see."""
    graph, token = _recording.get(), _recording.set(None)
    try:
        action(*arguments)
    finally:
        _recording.reset(token)
    if graph is not None:
        graph.steps.append(partial(action, *arguments) if arguments else action)


def branch_on(question: Callable[[Any], T], argument: Any) -> T:
    """Return `question(argument)`, and replay the graph only for arguments with the same answer."""
    if graph := _recording.get():
        graph.conditions.append((question, question(graph.argument)))
    return question(argument)


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch spends seconds importing its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _recording.get() is None or op.is_view or op.overloadpacket in _ALLOCATIONS:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            record_call(partial(op, *args, **kwargs))
            return args[0]
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise TypeError(f"a captured graph cannot repeat {op}, whose result is not one tensor")
        # The step overwrites torch's result, so that the first run rounds as the replays will.
        record_call(step_for(op, result, args, kwargs))
        return result


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        return [*value.values()]
    if hasattr(value, "facts"):
        return [t for part in vars(value).values() for t in _tensors_in(part)]
    return []


def _with_tensors(value: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(value, Tensor):
        return next(tensors)
    if isinstance(value, Mapping):
        return {key: next(tensors) for key in value}
    if hasattr(value, "facts") and is_dataclass(value) and not isinstance(value, type):
        return replace(value, **{k: _with_tensors(v, tensors) for k, v in vars(value).items()})
    return value


class CapturedGraph(Generic[T]):
    """One recorded call of a function. What it does in Python alone happens only this once."""

    def __init__(self, function: Callable[[Any], T], argument: Any) -> None:
        copies = [t.clone(memory_format=torch.contiguous_format) for t in _tensors_in(argument)]
        self._inputs = [copy.numpy() for copy in copies]
        self.argument = _with_tensors(argument, iter(copies))
        self.steps: list[ReplayStep] = []
        self.conditions: list[tuple[Callable[[Any], Hashable], Any]] = []
        token = _recording.set(self)
        try:
            with _Recorder():
                self.result = function(self.argument)
        finally:
            _recording.reset(token)

    def fits(self, argument: Any, inputs: list[Tensor]) -> bool:
        """Tell whether a call with this argument would run the recorded operations."""
        same_shape = inputs[0].shape == self._inputs[0].shape
        return same_shape and all(ask(argument) == answer for ask, answer in self.conditions)

    def replay(self, inputs: list[Tensor]) -> None:
        """Overwrite the tensors of `result` with those for other inputs of the same shapes."""
        for place, tensor in zip(self._inputs, inputs, strict=True):
            place[...] = tensor.numpy()
        with torch.no_grad():
            for step in self.steps:
                step()


class GraphCapture(Generic[T]):
    """Calls a function of one tensor, or of one batch, through a captured graph where it can."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function = function
        self._graphs: list[CapturedGraph[T]] = []

    def __call__(self, argument: Any) -> T:
        """Return the function's result, whose tensors the next call may overwrite."""
        if current_backend().isa is None or not current_backend().capture:
            return self._function(argument)
        inputs = _tensors_in(argument)
        for graph in self._graphs:
            if graph.fits(argument, inputs):
                graph.replay(inputs)
                return graph.result
        self._graphs = [CapturedGraph(self._function, argument), *self._graphs][:_MOST_GRAPHS]
        return self._graphs[0].result
