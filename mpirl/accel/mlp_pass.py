"""Runs the forward and backward pass of an MLP ensemble in C, as one autograd operation."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from mpirl.accel import native
from mpirl.accel.recording import record_call
from mpirl.errors import UsageError

# By a parameter's id: where its gradient belongs, or None once that place is taken.
_wanted: ContextVar[dict[int, Tensor | None] | None] = ContextVar("wanted", default=None)


def gradients_into(
    places: Sequence[Tensor], loss: Tensor, parameters: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """Return the gradients of `loss` with respect to `parameters`, as `autograd.grad` does.

    The C kernels skip all other weights, and write into the tensors `places` if they can.

    Autograd does not tell a Python operation which of its gradients are wanted.
    """
    token = _wanted.set(dict(zip(map(id, parameters), places, strict=True)))
    try:
        return torch.autograd.grad(loss, parameters, allow_unused=True)
    finally:
        _wanted.reset(token)


def _place_for_gradient(flat: Tensor) -> Tensor | None:
    wanted = _wanted.get()
    if wanted is None or not flat.is_leaf:
        return torch.empty_like(flat)
    if id(flat) not in wanted:
        return None
    place, wanted[id(flat)] = wanted[id(flat)], None
    return torch.empty_like(flat) if place is None else place


def run_mlp(path: str, sizes: tuple[int, ...], members: int, flat: Tensor, x: Tensor) -> Tensor:
    """Run an ensemble of MLPs on `x` [B, inputs] in the C kernels, giving [members, B, outputs].

    Each row of `flat` holds the weights of one MLP, and only the first `members` rows run.
    """
    if torch.is_grad_enabled() and (flat.requires_grad or x.requires_grad):
        return _Pass.apply(flat, x, (path, sizes, members, len(x)))
    return _forward((path, sizes, members, len(x)), flat, x, None)[0]


def _forward(
    call: Any, flat: Tensor, x: Tensor, hidden: Any
) -> tuple[Tensor, tuple[Any, Any, Any]]:
    """Run the MLPs' forward pass in C. Return the outputs, and the arrays that backward reads."""
    _, sizes, members, rows = call
    y = torch.empty(members, rows, sizes[-1], dtype=torch.float32)
    arrays = flat.detach().numpy()[:members], x.detach().contiguous().numpy(), hidden
    record_call(native.forward, *call, *arrays, y.numpy())
    return y, arrays


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, x: Tensor, call: Any) -> Tensor:
        _, sizes, members, rows = call
        hidden = torch.empty(members * rows * sum(sizes[1:-1]), dtype=torch.float32)
        y, ctx.arrays = _forward(call, flat, x, hidden.numpy())
        ctx.call = call
        ctx.save_for_backward(flat, x)  # so that autograd notices a change to either
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        if torch.is_grad_enabled():
            raise UsageError("the C kernels give no second derivatives: use --kernels=torch")
        flat, x = ctx.saved_tensors
        members = ctx.call[2]
        d_flat = _place_for_gradient(flat) if ctx.needs_input_grad[0] else None
        d_x = x.new_empty(x.shape) if ctx.needs_input_grad[1] else None
        if d_flat is not None and members < len(d_flat):
            d_flat[members:].zero_()
        d_weights = None if d_flat is None else d_flat.numpy()[:members]
        d_inputs = None if d_x is None else d_x.numpy()
        record_call(
            native.backward, *ctx.call, *ctx.arrays, d_y.contiguous().numpy(), d_weights, d_inputs
        )
        return d_flat, d_x, None
