"""Torch's small operations as numpy calls, which cost less and write into a given result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

ReplayStep = Callable[[], object]
aten = torch.ops.aten


def _ufunc(function: np.ufunc) -> Callable[..., ReplayStep]:
    return lambda out, *operands: partial(function, *operands, out=out)


def _scaled(function: np.ufunc) -> Callable[..., ReplayStep]:
    def make(out: np.ndarray, a: Any, b: Any, alpha: float = 1) -> ReplayStep:
        if alpha == 1:
            return partial(function, a, b, out)
        return lambda: function(a, np.multiply(b, alpha, out), out)

    return make


def _reduction(function: np.ufunc) -> Callable[..., ReplayStep]:
    def make(out: np.ndarray, a: np.ndarray, dims: Any = (), keepdim: bool = False) -> ReplayStep:
        return partial(function.reduce, a, tuple(dims or ()) or None, out=out, keepdims=keepdim)

    return make


def _mean(out: np.ndarray, a: np.ndarray) -> ReplayStep:
    return lambda: out.fill(np.add.reduce(a, None) / a.size)


def _power(out: np.ndarray, a: np.ndarray, exponent: float) -> ReplayStep:
    special = {1.0: np.positive, 2.0: np.square}.get(exponent)
    return partial(special, a, out) if special else partial(np.power, a, exponent, out)


def _clamp(out: np.ndarray, a: np.ndarray, low: Any = None, high: Any = None) -> ReplayStep:
    low, high = -np.inf if low is None else low, np.inf if high is None else high
    return lambda: np.minimum(np.maximum(a, low, out=out), high, out=out)


def _masked_fill(out: np.ndarray, a: np.ndarray, mask: np.ndarray, value: float) -> ReplayStep:
    return lambda: np.copyto(out, np.where(mask, value, a))


def _tanh_backward(out: np.ndarray, d_y: np.ndarray, y: np.ndarray) -> ReplayStep:
    return lambda: np.multiply(d_y, 1 - y * y, out)


_MAKERS: dict[Any, Callable[..., ReplayStep]] = {
    aten.add: _scaled(np.add),
    aten.sub: _scaled(np.subtract),
    aten.mul: _ufunc(np.multiply),
    aten.div.Tensor: _ufunc(np.divide),
    aten.div.Scalar: _ufunc(np.divide),
    aten.neg: _ufunc(np.negative),
    aten.exp: _ufunc(np.exp),
    aten.tanh: _ufunc(np.tanh),
    aten.abs: _ufunc(np.abs),
    aten.sgn: _ufunc(np.sign),
    aten.gt: _ufunc(np.greater),
    aten.ge: _ufunc(np.greater_equal),
    aten.lt: _ufunc(np.less),
    aten.le: _ufunc(np.less_equal),
    aten.amax: _reduction(np.maximum),
    aten.minimum: _ufunc(np.minimum),
    aten.maximum: _ufunc(np.maximum),
    aten.where.self: lambda out, mask, a, b: lambda: np.copyto(out, np.where(mask, a, b)),
    aten.eq: _ufunc(np.equal),
    aten.sum: _reduction(np.add),
    aten.amin: _reduction(np.minimum),
    aten.mean.default: _mean,
    aten.pow.Tensor_Scalar: _power,
    aten.clamp.default: _clamp,
    aten.masked_fill: _masked_fill,
    aten.tanh_backward: _tanh_backward,
    aten.cat: lambda out, arrays, dim=0: partial(np.concatenate, arrays, dim, out),
    aten.clone: lambda out, a, **_: partial(np.copyto, out, a),
    aten.ones_like: lambda out, a, **_: partial(out.fill, 1),
}


def _arrays(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_arrays, value)]
    return value.detach().numpy() if isinstance(value, Tensor) else value


def step_for(op: Any, result: Tensor, args: Any, kwargs: dict[str, Any]) -> ReplayStep:
    """A call that computes `op` into `result`, from what its operands hold by then."""
    make = _MAKERS.get(op) or _MAKERS.get(op.overloadpacket)
    if make is None or "dtype" in kwargs:
        return lambda: result.copy_(op(*args, **kwargs))
    return make(_arrays(result), *map(_arrays, args), **kwargs)
