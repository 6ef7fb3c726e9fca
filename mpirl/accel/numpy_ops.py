"""Replaces torch's small operations by cheaper numpy calls when a captured graph is replayed.

Each call writes into a given result.

Only operations that round once, or not at all, are here. numpy gives the same bits for those as
torch does, which does not hold for sums, `exp` or `tanh`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

ReplayStep = Callable[[], object]
aten = torch.ops.aten

_MOST_VALUES_IN_PLACE = 4096


def _ufunc(function: np.ufunc) -> Callable[..., ReplayStep]:
    return lambda out, *operands: partial(function, *operands, out=out)


def _unscaled(function: np.ufunc) -> Callable[..., ReplayStep | None]:
    """Translate torch's add or subtract into a numpy call, but only if its `alpha` is 1.

    torch fuses any other factor into the addition, and so rounds differently from numpy.
    """
    return lambda out, a, b, alpha=1: partial(function, a, b, out) if alpha == 1 else None


def _reduction(function: np.ufunc) -> Callable[..., ReplayStep]:
    def make(out: np.ndarray, a: np.ndarray, dims: Any = (), keepdim: bool = False) -> ReplayStep:
        axes = tuple(map(int, dims)) or None
        return partial(function.reduce, a, axes, out=out, keepdims=bool(keepdim))

    return make


def _power(out: np.ndarray, a: np.ndarray, exponent: float) -> ReplayStep | None:
    function = {1.0: np.positive, 2.0: np.square}.get(float(exponent))
    return None if function is None else partial(function, a, out)


def _clamp(out: np.ndarray, a: np.ndarray, low: Any = None, high: Any = None) -> ReplayStep:
    if low is None:
        return partial(np.minimum, a, high, out=out)
    if high is None:
        return partial(np.maximum, a, low, out=out)
    return lambda: np.minimum(np.maximum(a, low, out=out), high, out=out)


def _where(out: np.ndarray, mask: np.ndarray, a: Any, b: Any) -> ReplayStep:
    return lambda: np.copyto(out, np.where(mask, a, b))


def _concatenate(out: np.ndarray, arrays: list[np.ndarray], dim: Any = 0) -> ReplayStep:
    return partial(np.concatenate, arrays, int(dim), out)


_MAKERS: dict[Any, Callable[..., ReplayStep | None]] = {
    aten.add: _unscaled(np.add),
    aten.sub: _unscaled(np.subtract),
    aten.mul: _ufunc(np.multiply),
    aten.div.Tensor: _ufunc(np.divide),
    aten.div.Scalar: _ufunc(np.divide),
    aten.neg: _ufunc(np.negative),
    aten.abs: _ufunc(np.abs),
    aten.pow.Tensor_Scalar: _power,
    aten.gt: _ufunc(np.greater),
    aten.ge: _ufunc(np.greater_equal),
    aten.lt: _ufunc(np.less),
    aten.le: _ufunc(np.less_equal),
    aten.eq: _ufunc(np.equal),
    aten.logical_and: _ufunc(np.logical_and),
    aten.minimum: _ufunc(np.minimum),
    aten.maximum: _ufunc(np.maximum),
    aten.amin: _reduction(np.minimum),
    aten.amax: _reduction(np.maximum),
    aten.clamp: _clamp,
    aten.where.self: _where,
    aten.masked_fill: lambda out, a, mask, value: _where(out, mask, value, a),
    aten.cat: _concatenate,
    aten.clone: lambda out, a, **_: partial(np.copyto, out, a),
    aten._to_copy: lambda out, a, **_: partial(np.copyto, out, a, "unsafe"),
    aten.ones_like: lambda out, a, **_: partial(out.fill, 1),
    aten.zeros_like: lambda out, a, **_: partial(out.fill, 0),
    aten.zeros: lambda out, shape, **_: partial(out.fill, 0),
    aten.scalar_tensor: lambda out, value, **_: partial(out.fill, value),
}


# These change their first argument, and involve no rounding.
_IN_PLACE_MAKERS: dict[Any, Callable[..., ReplayStep]] = {
    aten.copy_.default: lambda a, b, *_: partial(np.copyto, a, b, "unsafe"),
    aten.zero_.default: lambda a: partial(a.fill, 0),
    aten.masked_fill_.Scalar: lambda a, mask, value: partial(np.copyto, a, value, "unsafe", mask),
    aten.logical_and_.default: lambda a, b: partial(np.logical_and, a, b, a),
}


def _for_numpy(value: Any) -> Any:
    """Convert a torch operation's argument for numpy: tensors to arrays, numbers to float32.

    torch would apply the numbers in float32 too.
    """
    if isinstance(value, list):
        return [*map(_for_numpy, value)]
    if isinstance(value, Tensor):
        return value.numpy()
    return np.float32(value) if isinstance(value, int | float) else value


def numpy_step(
    op: Any, out: Tensor, args: Any, kwargs: dict[str, Any], operands: list[Tensor]
) -> ReplayStep | None:
    """Return a numpy call that computes the torch operation `op` into `out`, or None if none can.

    The call reads whatever the `operands` hold at the time that it runs.
    """
    make = _MAKERS.get(op) or _MAKERS.get(op.overloadpacket)
    dtypes = {tensor.dtype for tensor in (out, *operands)}
    # The gradient of a minimum counts its ties, and divides by the count.
    if op is aten.sum.dim_IntList and dtypes == {torch.bool, torch.int64}:
        return _reduction(np.add)(out.numpy(), *map(_for_numpy, args))
    if op is aten.div.Tensor and dtypes == {torch.float32, torch.int64}:
        return partial(np.divide, *map(_for_numpy, args), out.numpy(), dtype=np.float32)
    if make is None or not dtypes <= {torch.float32, torch.bool}:
        return None
    return make(out.numpy(), *map(_for_numpy, args), **kwargs)


def numpy_step_in_place(op: Any, args: Any, operands: list[Tensor]) -> ReplayStep | None:
    """Return a numpy call that repeats an in-place torch operation on its tensors, if any does."""
    make = _IN_PLACE_MAKERS.get(op)
    is_plain = all(tensor.dtype in (torch.float32, torch.bool) for tensor in operands)
    # torch is the faster on large tensors that are not contiguous, such as transposed gradients.
    if make is None or not is_plain or args[0].numel() > _MOST_VALUES_IN_PLACE:
        return None
    return make(*map(_for_numpy, args))
