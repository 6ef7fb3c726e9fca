"""A convolutional encoder for images that arrive as flat vectors."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.accel.backend import current_backend
from mpirl.envs.images import ImageAxes
from mpirl.nets.mlp import reserve_weights

FILTERS = 32  # in each layer
FINAL_SIDE = 6  # the image is halved until neither side is longer than this
_LEAST_LARGE_PIXELS = 1024  # below it, changing the layout costs more than it saves


class ImageEncoder(nn.Module):
    """An encoder of 3x3 convolutions that halve the image until it is small (Pathak et al. 2017).

    `size` is the number of features that it gives.
    """

    def __init__(self, axes: ImageAxes, rng: np.random.Generator | None = None) -> None:
        super().__init__()
        frames, height, width, colours = self._shape = tuple(axes)
        channels = frames * colours
        self._is_large = height * width >= _LEAST_LARGE_PIXELS
        layers: list[nn.Module] = []
        self.activations_per_row = math.prod(axes)
        while not layers or max(height, width) > FINAL_SIDE:
            stride = 2 if max(height, width) > FINAL_SIDE else 1
            layers += [_convolution(channels, stride, rng), nn.ReLU()]
            channels = FILTERS
            height, width = math.ceil(height / stride), math.ceil(width / stride)
            self.activations_per_row += 2 * channels * height * width  # before and after ReLU
        self.layers = nn.Sequential(*layers)
        self.size = FILTERS * height * width

    def forward(self, obs: Tensor) -> Tensor:
        """Return the features [B, size] of flattened images [B, pixels]."""
        images = obs.reshape(-1, *self._shape).movedim(-1, 2).flatten(1, 2)
        if not self._is_large:
            return self.layers(images).flatten(1)
        # With the channels last in memory, CPUs are nearly twice as fast, and again in bfloat16.
        dtype = torch.bfloat16 if current_backend().bfloat16 else obs.dtype
        hidden = images.permute(0, 2, 3, 1).to(dtype).contiguous().permute(0, 3, 1, 2)
        for layer in self.layers:
            if isinstance(layer, nn.Conv2d):
                weight, bias = (weights.to(dtype) for weights in layer.parameters())
                hidden = nn.functional.conv2d(hidden, weight, bias, layer.stride, layer.padding)
            else:
                hidden = layer(hidden)
        return hidden.flatten(1).to(obs.dtype)


def _convolution(channels: int, stride: int, rng: np.random.Generator | None) -> nn.Conv2d:
    """Make a 3x3 convolution. `rng` draws its weights at torch's usual scale, alike on any CPU."""
    fan_in = 3 * 3 * channels
    reserve_weights(FILTERS * (fan_in + 1), trained=rng is not None)
    layer = nn.Conv2d(channels, FILTERS, 3, stride, padding=1)
    if rng is not None:
        for weights in layer.parameters():
            drawn = rng.uniform(-1, 1, weights.shape) / math.sqrt(fan_in)
            weights.detach().copy_(torch.from_numpy(drawn))
    return layer
