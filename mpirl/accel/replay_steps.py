"""Turns each operation of a captured graph into the cheapest call that gives the same bits."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.accel.numpy_ops import ReplayStep, numpy_step, numpy_step_in_place
from mpirl.accel.operations import tensors_in
from mpirl.accel.recording import Operation

aten = torch.ops.aten

# A replay finds the memory already there, and the data of a constant unchanged.
_NOTHING_TO_DO = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    aten.lift_fresh,
}
# Beside the pointwise ones, the operations whose `torch.` function takes their arguments and `out`.
_WITH_OUT = {aten.sum, aten.mean, aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.stack}
# In-place operations whose method of `Tensor` takes their arguments.
_METHODS = {
    *(aten.add_, aten.sub_, aten.mul_, aten.div_, aten.lerp_, aten.clamp_, aten.relu_),
    *(aten.copy_, aten.zero_, aten.fill_, aten.masked_fill_),
}


def replay_step(operation: Operation) -> ReplayStep | None:
    """Return a call that repeats a captured graph's operation into the same output tensors.

    It returns None for an operation that need not be repeated.
    """
    op, args, kwargs = operation.function, operation.args, operation.kwargs
    if not isinstance(op, torch._ops.OpOverload):
        return partial(op, *args)
    if op.overloadpacket in _NOTHING_TO_DO:
        return None
    if not kwargs and (step := numpy_step_in_place(op, args, [*tensors_in(args)])):
        return step
    if op.overloadpacket in _METHODS:
        return partial(getattr(args[0], op.overloadpacket.__name__), *args[1:], **kwargs)
    for step in _shortcuts(operation):
        # A shortcut that does not fit these arguments, or this build of torch, shows it here.
        with suppress(TypeError, ValueError, RuntimeError):
            step()
            if torch.equal(operation.outputs[0], op(*args, **kwargs)):
                return step
    return partial(_run_and_copy, partial(op._op, *args, **kwargs), operation.outputs)


def _shortcuts(operation: Operation) -> Iterator[ReplayStep]:
    """Yield candidate calls that redo a torch operation into its output tensor, cheapest first."""
    op: Any = operation.function
    args, kwargs = operation.args, operation.kwargs
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if op._schema.is_mutable or is_random or len(operation.outputs) != 1:
        return
    (out,) = operation.outputs
    if op is aten.relu.default:  # which has no form with `out`, and is computed as this
        yield partial(torch.clamp_min, *args, 0, out=out)
    with suppress(TypeError):  # from an argument that the numpy form lacks
        if step := numpy_step(op, out, args, kwargs, [*tensors_in(args)]):
            yield step
    if op is aten.mean.default and out.dtype == torch.float32:
        yield partial(_mean, args[0], out, out.numpy(), args[0].numel())
    if op.overloadpacket in _WITH_OUT or torch.Tag.pointwise in op.tags:
        if op in (aten.sum.default, aten.mean.default):
            args = (*args, None)  # over all axes; only this form takes `out`
        if function := getattr(torch._C._VariableFunctions, op.overloadpacket.__name__, None):
            yield partial(function, *args, **kwargs, out=out)
        if "grad_input" in op.overloadpacket.overloads():
            yield partial(op.overloadpacket.grad_input._op, *args, **kwargs, grad_input=out)


def _mean(values: Tensor, out: Tensor, out_array: np.ndarray, count: int) -> None:
    """Write the mean of a tensor into `out`, faster than `torch.mean`, whose division is slow."""
    torch.sum(values, None, out=out)
    out_array /= out_array.dtype.type(count)


def _run_and_copy(call: ReplayStep, outputs: list[Tensor | None]) -> None:
    for output, value in zip(outputs, tensors_in(call()), strict=True):
        if output is not None:
            output.copy_(value)
