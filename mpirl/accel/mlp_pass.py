"""Runs the forward and backward pass of an MLP ensemble in C, as one autograd operation."""

from collections.abc import Sequence
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mpirl.accel import native
from mpirl.accel.recording import record_call
from mpirl.errors import UsageError


class Norm(IntEnum):
    """The normalization between a hidden layer's product and its ReLU, as kernels.h numbers it."""

    NONE = 0
    LAYER = 1
    BATCH = 2  # by the moments of each worker's rows
    RUNNING_BATCH = 3  # by given moments


class PassShape(NamedTuple):
    """A description of one pass through an ensemble of MLPs, as the C kernels take it."""

    isa: str  # the instruction set
    sizes: tuple[int, ...]  # the number of inputs, the hidden widths and the number of outputs
    members: int
    rows: int
    norm: Norm = Norm.NONE
    # For a batch norm: the rows are so many batches, each with a block from so many workers.
    batches: int = 1
    workers: int = 1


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


def run_mlp(
    shape: PassShape,
    flat: Tensor,
    inputs: Sequence[Tensor],
    dropout: Tensor | None = None,
    moments: Tensor | None = None,
) -> Tensor:
    """Run an ensemble of MLPs in the C kernels, giving [members, B, outputs].

    Each row of `flat` holds the weights of one MLP, and only the first `shape.members` rows run.
    The `inputs` [B, ...] are joined side by side. `dropout` holds a factor for each row and each
    hidden unit of each member. `moments` [workers, 2, those units] holds a batch norm's means and
    variances: it is filled under `Norm.BATCH`, and read under `Norm.RUNNING_BATCH`.
    """
    extras = [None if tensor is None else tensor.numpy() for tensor in (dropout, moments)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (flat, *inputs)):
        return _Pass.apply(shape, extras, flat, *inputs)
    return _forward(shape, flat, side_by_side(inputs), *extras, None)[0]


def side_by_side(inputs: Sequence[Tensor]) -> Tensor:
    """Join the parts of a network's input, such as an observation and an action, into one."""
    return inputs[0] if len(inputs) == 1 else torch.cat(list(inputs), dim=-1)


def _forward(shape: PassShape, flat: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, list[Any]]:
    """Run the MLPs' forward pass in C. Return the outputs, and the arrays that backward reads."""
    y = torch.empty(shape.members, shape.rows, shape.sizes[-1], dtype=torch.float32)
    arrays = [flat.detach().numpy()[: shape.members], x.detach().contiguous().numpy(), *others]
    record_call(native.forward, shape, *arrays, y.numpy())
    return y, arrays


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shape: PassShape, extras: Any, flat: Tensor, *inputs: Tensor) -> Tensor:
        saved = torch.empty(shape.members * native.saved_values(shape), dtype=torch.float32)
        x = side_by_side(inputs)
        y, ctx.arrays = _forward(shape, flat, x, *extras, saved.numpy())
        ctx.shape, ctx.widths = shape, [part.shape[-1] for part in inputs]
        ctx.save_for_backward(flat, x)  # so that autograd notices a change to either
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UsageError("the C kernels give no second derivatives: use --kernels=torch")
        flat, x = ctx.saved_tensors
        members = ctx.shape.members
        _, _, flat_is_wanted, *is_wanted = ctx.needs_input_grad
        d_flat = _place_for_gradient(flat) if flat_is_wanted else None
        if d_flat is not None and members < len(d_flat):
            d_flat[members:].zero_()
        d_weights = None if d_flat is None else d_flat.numpy()[:members]

        # An actor's loss needs the critic's gradient in the action, and not in the observation.
        constant = is_wanted.index(True) if any(is_wanted) else len(is_wanted)
        widths = ctx.widths[constant:]
        d_x = x.new_empty(len(x), sum(widths))
        of_inputs = sum(widths), d_x.numpy() if sum(widths) else None
        d_outputs = d_y.contiguous().numpy()
        record_call(native.backward, ctx.shape, *ctx.arrays, d_outputs, d_weights, *of_inputs)
        return None, None, d_flat, *[None] * constant, *d_x.split_with_sizes(widths, dim=1)
