"""The tanh-Gaussian head as one operation. At this size, torch's time goes to dispatching."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CONSTANT = 0.5 * math.log(2 * math.pi)


class Squash(torch.autograd.Function):
    """`tanh_gaussian` of an MLP's output [1, B, means and log deviations], with their clamp."""

    @staticmethod
    def forward(ctx: Any, head: Tensor, noise: Tensor, limits: tuple[float, float]) -> Any:
        epsilon = noise.numpy()
        mean, unclamped = head.detach().numpy().reshape(len(epsilon), 2, -1).swapaxes(0, 1).copy()
        log_std = np.minimum(np.maximum(unclamped, limits[0]), limits[1])
        offset = np.exp(log_std) * epsilon
        unsquashed = mean + offset
        action, size = np.tanh(unsquashed), np.abs(unsquashed)
        # 1 - tanh(u)^2 = (1 + |tanh(u)|)^2 exp(-2|u|), which stays exact where tanh rounds to 1.
        terms = 2 * (size - np.log1p(np.abs(action))) - 0.5 * epsilon * epsilon - log_std
        log_prob = terms @ np.ones(terms.shape[1], np.float32) - _CONSTANT * terms.shape[1]
        ctx.arrays = action.copy(), offset, log_std == unclamped
        return torch.from_numpy(action), torch.from_numpy(log_prob)

    @staticmethod
    def backward(ctx: Any, d_action: Tensor, d_log_prob: Tensor) -> Any:
        action, offset, within_limits = ctx.arrays
        d_log = d_log_prob.numpy()[:, None]
        d_mean = d_action.numpy() * (1 - action * action) + 2 * d_log * action
        d_log_std = (d_mean * offset - d_log) * within_limits
        return torch.from_numpy(np.concatenate([d_mean, d_log_std], axis=1)[None]), None, None
