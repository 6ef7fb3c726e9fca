"""Computes a categorical critic's mean, cross-entropy and projection in the C kernels.

`nets/support.py` defines each. `low` is the first atom, and `spacing` the distance to the next.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mpirl.accel import native
from mpirl.accel.recording import record_call
from mpirl.errors import UsageError

MAX_ATOMS = 1024  # as in kernels.h


def mean(logits: Tensor, low: float, spacing: float) -> Tensor:
    """Return the means of the distributions whose `logits` are [..., atoms]."""
    atoms = math.prod(logits.shape[:-1]), logits.shape[-1], low, spacing
    return _of_each_row(native.mean_return, (atoms,), logits)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropies between `target` [B, atoms] and the `logits` [..., B, atoms]."""
    atoms, members = (*target.shape, 0.0, 1.0), math.prod(logits.shape[:-2])
    return _of_each_row(native.cross_entropy, (atoms, members, _array(target)), logits)


def project(logits: Tensor, shift: Tensor, scale: Tensor, low: float, spacing: float) -> Tensor:
    """Return the probabilities [B, atoms] of shift + scale Z, where Z has the given `logits`."""
    projected = logits.new_empty(logits.shape)
    arrays = map(_array, (logits, shift, scale, projected))
    record_call(native.project, (*logits.shape, low, spacing), *arrays)
    return projected


def _array(tensor: Tensor) -> Any:
    return tensor.detach().contiguous().numpy()


def _of_each_row(kernel: Callable[..., None], arguments: tuple[Any, ...], logits: Tensor) -> Tensor:
    if torch.is_grad_enabled() and logits.requires_grad:
        return _WithSlope.apply(logits, kernel, arguments)
    result = logits.new_empty(logits.shape[:-1])
    record_call(kernel, *arguments, _array(logits), result.numpy(), None)
    return result


class _WithSlope(torch.autograd.Function):
    """A number for each row of logits, from a kernel that also gives its gradient in that row."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, kernel: Any, arguments: Any) -> Tensor:
        result, ctx.slope = logits.new_empty(logits.shape[:-1]), logits.new_empty(logits.shape)
        record_call(kernel, *arguments, _array(logits), result.numpy(), ctx.slope.numpy())
        return result

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise UsageError("the C kernels give no second derivatives: use --kernels=torch")
        return ctx.slope * d_result.unsqueeze(-1), None, None
