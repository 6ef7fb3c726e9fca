"""Records what a function does to tensors, so that it can be done again without torch's overhead.

Between the kernels, an update is some fifty tiny operations, whose time goes to dispatching and to
autograd. A tape runs the update once, backward passes included, and keeps every tensor. A replay is
a plain list of calls that overwrite those tensors, as a CUDA graph is on a GPU.
"""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from mpirl.nets.arithmetic import current_arithmetic
from mpirl.nets.kernels.steps import Step, step_for

T = TypeVar("T")
aten = torch.ops.aten

_ALLOCATIONS = {aten.empty, aten.empty_like, aten.new_empty}
_steps: ContextVar[list[Step] | None] = ContextVar("steps", default=None)


def taped(action: Callable[..., object], *arguments: Any) -> None:
    """Do it now, and in each replay. For work that torch cannot see, done in place."""
    steps, token = _steps.get(), _steps.set(None)
    try:
        action(*arguments)
    finally:
        _steps.reset(token)
    if steps is not None:
        steps.append(partial(action, *arguments) if arguments else action)


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch spends seconds importing its compiler

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _steps.get() is None or op.is_view or op.overloadpacket in _ALLOCATIONS:
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            taped(partial(op, *args, **kwargs))
            return args[0]
        result = op(*args, **kwargs)
        if not isinstance(result, Tensor):
            raise TypeError(f"a tape cannot repeat {op}, whose result is not one tensor")
        # The step overwrites torch's result, so that the first run rounds as the replays will.
        taped(step_for(op, result, args, kwargs))
        return result


class Tape(Generic[T]):
    """Calls `function(*inputs)`. What it does in Python alone happens only this once."""

    def __init__(self, function: Callable[..., T], *inputs: Tensor) -> None:
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        self._inputs = [copy.numpy() for copy in copies]
        self._steps: list[Step] = []
        token = _steps.set(self._steps)
        try:
            with _Recorder():
                self.result = function(*copies)
        finally:
            _steps.reset(token)

    def replay(self, *inputs: Tensor) -> None:
        """Overwrite the tensors of `result` with those for other inputs of the same shapes."""
        for place, tensor in zip(self._inputs, inputs, strict=True):
            place[...] = tensor.numpy()
        with torch.no_grad():
            for step in self._steps:
                step()


class Tapes:
    """Calls functions through a tape for each branch and shape, wherever the kernels run."""

    def __init__(self) -> None:
        self._tapes: dict[Hashable, Tape[Any]] = {}

    def call(self, branch: Hashable, function: Callable[..., T], *inputs: Tensor) -> T:
        """A `branch` of None is never taped. The next call may overwrite the result's tensors."""
        if branch is None or current_arithmetic().path is None:
            return function(*inputs)
        key = branch, inputs[0].shape
        if key in self._tapes:
            self._tapes[key].replay(*inputs)
        else:
            self._tapes[key] = Tape(function, *inputs)
        return self._tapes[key].result
