"""Lets the C kernels compute `nn.LayerNorm` in updates. torch's own takes four times as long."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpirl.accel import native
from mpirl.accel.backend import current_backend
from mpirl.accel.private_torch import private_part
from mpirl.accel.recording import record_call

_torch_layer_norm = functional.layer_norm
_is_within_vmap = private_part("torch:_C._are_functorch_transforms_active")


@contextmanager
def layer_norm_by_kernels() -> Iterator[None]:
    """Within the block, let mpirl's C kernels compute `nn.LayerNorm`, if they are in use.

    It swaps the function that the module calls. Swapping modules instead would change their types,
    on which users' code and policy files rely.
    """
    before = functional.layer_norm
    functional.layer_norm = _layer_norm
    try:
        yield
    finally:
        functional.layer_norm = before


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    is_usual = (
        all(t is not None and t.dtype == torch.float32 for t in (input, weight, bias))
        and tuple(normalized_shape) == input.shape[-1:]
        and input.numel() > 0
        and _is_within_vmap is not None
        and not _is_within_vmap()  # there, tensors have no memory
    )
    if is_usual and current_backend().isa:
        return _LayerNorm.apply(input, weight, bias, eps)
    return _torch_layer_norm(input, normalized_shape, weight, bias, eps)


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, bias: Tensor, eps: float) -> Tensor:
        rows, width = x.numel() // x.shape[-1], x.shape[-1]
        y, statistics = x.new_empty(x.shape), x.new_empty(rows, 2)
        ctx.inputs, ctx.eps = (rows, width, *_arrays(x, gain, statistics)), eps
        record_call(native.layer_norm, *ctx.inputs, *_arrays(bias, y), eps)
        ctx.save_for_backward(x, gain)
        return y

    @staticmethod
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, gain = ctx.saved_tensors
        if torch.is_grad_enabled():  # as for a gradient penalty, which differentiates the gradient
            return *_differentiable_gradients(x, gain, d_y, ctx.eps), None
        d_x, d_gain, d_bias = (like.new_empty(like.shape) for like in (x, gain, gain))
        record_call(native.layer_norm_backward, *ctx.inputs, *_arrays(d_y, d_x, d_gain, d_bias))
        return d_x, d_gain, d_bias, None


def _differentiable_gradients(
    x: Tensor, gain: Tensor, d_y: Tensor, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute LayerNorm's gradients in torch, so that they can be differentiated again.

    They are those of `layer_norm_backward` in C.
    """
    centred = x - x.mean(dim=-1, keepdim=True)
    inverse_std = (centred.square().mean(dim=-1, keepdim=True) + eps).rsqrt()
    z, d_z = centred * inverse_std, d_y * gain
    d_x = d_z - d_z.mean(dim=-1, keepdim=True) - z * (d_z * z).mean(dim=-1, keepdim=True)
    return d_x * inverse_std, (d_y * z).sum_to_size(gain.shape), d_y.sum_to_size(gain.shape)
