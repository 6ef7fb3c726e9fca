"""A convolutional encoder for images that arrive as flat vectors of values from 0 to 255."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.mlp import reserve_weights

FILTERS, SMALL_ENOUGH, MOST_CHANNELS = 32, 6, 4


class ImageEncoder(nn.Module):
    """3x3 layers that halve the image until it is small, as in Pathak et al. 2017.

    `shape` ends in height and width, or in those and up to 4 colours. Axes before them, such as
    stacked frames, are channels too.
    """

    def __init__(self, shape: Sequence[int], rng: np.random.Generator | None = None) -> None:
        super().__init__()
        colours = shape[-1] if len(shape) > 2 and shape[-1] <= MOST_CHANNELS else 0
        *leading, height, width = shape[:-1] if colours else shape
        self._shape = math.prod(leading), height, width, colours or 1
        channels, layers = math.prod(shape) // (height * width), list[nn.Module]()
        self.activations_per_row = math.prod(shape)
        while not layers or max(height, width) > SMALL_ENOUGH:
            stride = 2 if max(height, width) > SMALL_ENOUGH else 1
            reserve_weights(FILTERS * (9 * channels + 1), trained=rng is not None)
            layer = nn.Conv2d(channels, FILTERS, 3, stride, padding=1)
            for weights in layer.parameters() if rng else ():
                drawn = rng.uniform(-1, 1, weights.shape) / math.sqrt(9 * channels)  # type: ignore[union-attr]
                weights.detach().copy_(torch.from_numpy(drawn))
            layers += [layer, nn.ReLU()]
            channels, height, width = FILTERS, -(-height // stride), -(-width // stride)
            self.activations_per_row += 2 * channels * height * width  # before and after ReLU
        self.layers, self.size = nn.Sequential(*layers), FILTERS * height * width

    def forward(self, obs: Tensor) -> Tensor:
        """[B, values] to [B, size]."""
        images = obs.reshape(-1, *self._shape).movedim(-1, 2).flatten(1, 2)
        return self.layers(images / 255 - 0.5).flatten(1)
