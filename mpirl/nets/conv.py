"""A convolutional encoder for images that arrive as flat vectors of values from 0 to 255."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.mlp import reserve_weights

FILTERS = 32  # in each layer
FINAL_SIDE = 6  # the image is halved until neither side is longer than this
MAX_COLOURS = 4  # a last axis of up to this length holds colours, and not the image's width


class ImageEncoder(nn.Module):
    """An encoder of 3x3 convolutions that halve the image until it is small (Pathak et al. 2017).

    `shape` ends in height and width, or in those and up to 4 colours. Axes before them, such as
    stacked frames, are channels too. `size` is the number of features that it gives.
    """

    def __init__(self, shape: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__()
        if len(shape) > 2 and shape[-1] <= MAX_COLOURS:
            *leading, height, width, colours = shape
        else:
            *leading, height, width = shape
            colours = 1
        frames = math.prod(leading)
        self._shape = frames, height, width, colours
        channels = frames * colours
        layers: list[nn.Module] = []
        self.activations_per_row = math.prod(shape)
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
        return self.layers(images / 255 - 0.5).flatten(1)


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
