"""The built-in multilayer perceptron, whose weights are laid out for mpirl's C kernels."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.accel.backend import current_backend
from mpirl.accel.mlp_pass import PassShape, run_mlp, side_by_side
from mpirl.memory import reserve

# Training holds a network's weights, their gradient, Adam's two moments, a target and a snapshot.
_COPIES_IN_TRAINING = 6


def reserve_weights(count: int, *, trained: bool) -> None:
    """Refuse a network of `count` weights unless memory has room for it, and for its training."""
    copies = _COPIES_IN_TRAINING if trained else 1
    reserve(
        4 * count * copies,
        f"the {count:,} weights of a network",
        "lower its width or its number of layers, such as --hidden and --layers",
        on_device=trained,
    )


class MLP(nn.Module):
    """An ensemble of `members` independent ReLU networks, which run as batched matrix products.

    `sizes` lists the number of inputs, the width of each hidden layer and the number of outputs.
    All weights lie in the one parameter `flat`. Its row i holds member i: for each layer, the
    weights [inputs, outputs] and then the biases. `rng` draws them; without it they are zero, to
    be loaded from a file.
    """

    def __init__(
        self, sizes: Sequence[int], members: int = 1, rng: np.random.Generator | None = None
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self._shapes: list[tuple[int, int]] = []
        for inputs, outputs in pairwise(sizes):
            self._shapes += [(inputs, outputs), (1, outputs)]  # a layer's weights and its biases
        self._lengths = [rows * columns for rows, columns in self._shapes]
        self.activations_per_row = members * sum(sizes)
        reserve_weights(members * sum(self._lengths), trained=rng is not None)
        flat = np.zeros((members, sum(self._lengths)), dtype=np.float32)
        if rng is not None:
            # The scale of nn.Linear, drawn by numpy, which gives equal bits on every CPU.
            # Layer by layer, since the draws take twice the memory of the weights.
            layer_ends = np.cumsum(self._lengths)[1::2]
            for member in flat:
                layers = np.split(member, layer_ends[:-1])
                for layer, fan_in in zip(layers, sizes[:-1], strict=True):
                    np.divide(rng.uniform(-1, 1, len(layer)), np.sqrt(fan_in), out=layer)
        self.flat = nn.Parameter(torch.from_numpy(flat))

    def layers(self, members: int | None = None) -> list[tuple[Tensor, Tensor]]:
        """Return views of each layer's weights [members, inputs, outputs] and biases."""
        flat = self.flat if members is None else self.flat[:members]
        pieces = flat.split_with_sizes(self._lengths, dim=1)
        views = [piece.view(-1, *shape) for piece, shape in zip(pieces, self._shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))

    def forward(self, *inputs: Tensor, members: int | None = None) -> Tensor:
        """Run the ensemble of MLPs on its `inputs` [B, ...], side by side: [members, B, outputs].

        With `members`, only the first so many run.
        """
        backend, flat, first = current_backend(), self.flat, inputs[0]
        if len(self.sizes) == 2:  # a linear function, for which the kernels have no code
            ((weight, bias),) = self.layers(members)
            return torch.baddbmm(bias, side_by_side(inputs).expand(len(weight), -1, -1), weight)
        if backend.isa and first.ndim == 2 and len(first):
            shape = PassShape(backend.isa, self.sizes, members or len(flat), len(first))
            return run_mlp(shape, flat, inputs)
        (weight, bias), *middle, (last_weight, last_bias) = self.layers(members)
        x = torch.baddbmm(bias, side_by_side(inputs).expand(len(weight), -1, -1), weight).relu_()
        dtype = torch.bfloat16 if backend.bfloat16 else torch.float32
        for weight, bias in middle:
            x = torch.baddbmm(bias.to(dtype), x.to(dtype), weight.to(dtype)).relu_()
        return torch.baddbmm(last_bias, x.float(), last_weight)
