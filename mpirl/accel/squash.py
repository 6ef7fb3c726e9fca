"""Samples SAC's tanh-squashed Gaussian in the C kernels, as one autograd operation."""

from typing import Any

import torch
from torch import Tensor

from mpirl.accel import native
from mpirl.accel.recording import record_call


class Squash(torch.autograd.Function):
    """An autograd operation that samples a tanh-squashed Gaussian and its log-probability in C.

    It is `tanh_gaussian` of an MLP's output [1, B, means and log deviations], with their clamp.
    """

    @staticmethod
    def forward(ctx: Any, head: Tensor, noise: Tensor, limits: tuple[float, float]) -> Any:
        action, log_prob = noise.new_empty(noise.shape), noise.new_empty(len(noise))
        inputs = head.detach().numpy(), noise.contiguous().numpy()
        ctx.call = *noise.shape, *limits, *inputs
        record_call(native.squash, *ctx.call, action.numpy(), log_prob.numpy())
        ctx.save_for_backward(head, action)
        return action, log_prob

    @staticmethod
    def backward(ctx: Any, d_action: Tensor, d_log_prob: Tensor) -> Any:
        head, action = ctx.saved_tensors
        d_head = torch.empty_like(head)
        arrays = (x.detach().contiguous().numpy() for x in (action, d_action, d_log_prob, d_head))
        record_call(native.squash_backward, *ctx.call, *arrays)
        return d_head, None, None
