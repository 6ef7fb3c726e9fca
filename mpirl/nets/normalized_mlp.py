"""The built-in networks `layer_norm` and `batch_norm`: MLPs that normalize each hidden layer."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.accel import native
from mpirl.accel.backend import current_backend
from mpirl.accel.mlp_pass import Norm, PassShape, run_mlp, side_by_side
from mpirl.accel.recording import record_call
from mpirl.errors import UsageError
from mpirl.nets.batch_rows import BatchRows, current_rows
from mpirl.nets.dropout import WorkerDropout
from mpirl.nets.mlp import reserve_weights
from mpirl.settings.networks import BATCH_NORM, LAYER_NORM

# The C kernels have the first two as well.
LAYER_NORM_EPS = 1e-5
BATCH_NORM_EPS = 1e-3
BATCH_NORM_MOMENTUM = 0.01  # how far the running moments move towards those of each batch


class Layer(NamedTuple):
    """Views of one layer's parameters. The weights are [members, inputs, outputs].

    The others are [members, 1, outputs], or [members, 0, outputs] where the layer lacks them.
    """

    weights: Tensor
    bias: Tensor
    gain: Tensor  # of the norm
    shift: Tensor  # of the norm


class NormalizedMLP(nn.Module):
    """The base of ensembles of MLPs whose hidden layers are each linear, a norm and a ReLU.

    As in `MLP`, row i of the one parameter `flat` holds member i, a `Layer` at a time. `rng` draws
    the weights; without it they are zero, to be loaded from a file.
    """

    name: ClassVar[str]  # in flags and policy files
    norm: ClassVar[Norm]

    def __init__(
        self,
        sizes: Sequence[int],
        members: int = 1,
        rng: np.random.Generator | None = None,
        *,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.sizes = tuple(sizes)
        self.dropout = WorkerDropout(dropout) if dropout else None
        self.activations_per_row = 2 * members * sum(sizes)
        self._shapes: list[tuple[int, int]] = []
        for index, (inputs, outputs) in enumerate(pairwise(sizes), start=2):
            has_norm = int(index < len(sizes))
            has_bias = int(not has_norm or self.norm is Norm.LAYER)  # a batch norm would cancel it
            self._shapes += [(rows, outputs) for rows in (inputs, has_bias, has_norm, has_norm)]
        self._lengths = [rows * columns for rows, columns in self._shapes]
        reserve_weights(members * sum(self._lengths), trained=rng is not None)
        self.flat = nn.Parameter(torch.zeros(members, sum(self._lengths), dtype=torch.float32))
        if rng is not None:
            self._draw_weights(rng)

    @property
    def source(self) -> dict[str, Any]:
        """The name and the arguments by which a policy file describes this network."""
        kwargs: dict[str, Any] = {"hidden": list(self.sizes[1:-1])}
        if self.dropout:
            kwargs["dropout"] = self.dropout.p
        return {"factory": self.name, "kwargs": kwargs}

    def layers(self, members: int | None = None) -> list[Layer]:
        """Return views of each layer's parameters. With `members`, of only the first so many."""
        flat = self.flat if members is None else self.flat[:members]
        pieces = flat.split_with_sizes(self._lengths, dim=1)
        views = [piece.view(len(flat), *s) for piece, s in zip(pieces, self._shapes, strict=True)]
        return [Layer(*views[first : first + 4]) for first in range(0, len(views), 4)]

    @torch.no_grad()
    def make_unit_length(self) -> None:
        """Divide the incoming weights of each unit by their length, in place."""
        if isa := current_backend().isa:
            shape = PassShape(isa, self.sizes, len(self.flat), rows=1, norm=self.norm)
            record_call(native.unit_weights, shape, self.flat.detach().numpy())
            torch.autograd.graph.increment_version(self.flat)
            return
        for layer in self.layers():
            # In float64, so that ranks whose CPUs sum in different orders keep equal weights.
            layer.weights.copy_(nn.functional.normalize(layer.weights.double(), dim=1))

    def _run(
        self,
        inputs: Sequence[Tensor],
        members: int,
        norm: Norm,
        moments: Tensor | None = None,
        batches: int = 1,
    ) -> Tensor:
        """Run the first `members` networks, in the C kernels if they are in use. See `run_mlp`."""
        isa, first, mask = current_backend().isa, inputs[0], None
        if self.dropout and self.dropout.training:
            mask = self.dropout.mask((len(first), members * sum(self.sizes[1:-1])))
        if isa and first.ndim == 2 and len(first):
            workers = 1 if moments is None else len(moments)
            shape = PassShape(isa, self.sizes, members, len(first), norm, batches, workers)
            return run_mlp(shape, self.flat, inputs, mask, moments)

        *hidden, last = self.layers(members)
        x = side_by_side(inputs).expand(members, -1, -1)
        for index, layer in enumerate(hidden):
            in_bfloat16 = index > 0 and current_backend().bfloat16
            x = (
                (x.bfloat16() @ layer.weights.bfloat16()).float()
                if in_bfloat16
                else x @ layer.weights
            )
            if norm is Norm.LAYER:
                x = x + layer.bias
            if mask is not None:
                x = x * self._columns_of(mask, index).transpose(0, 1).to(x)
            if moments is None:
                x = torch.layer_norm(x, x.shape[-1:], eps=LAYER_NORM_EPS)
            else:
                x = _batch_norm(x, self._columns_of(moments, index), batches, norm)
            x = (x * layer.gain + layer.shift).relu()
        return torch.baddbmm(last.bias, x, last.weights)

    def _columns_of(self, values: Tensor, layer: int) -> Tensor:
        """View a hidden layer's part of [..., members * hidden units] as [..., members, width]."""
        widths = self.sizes[1:-1]
        return values.unflatten(-1, (-1, sum(widths))).split_with_sizes(widths, dim=-1)[layer]

    @torch.no_grad()
    def _draw_weights(self, rng: np.random.Generator) -> None:
        """Draw weights at the scale of nn.Linear, by numpy, which gives equal bits on every CPU."""
        for layer in self.layers():
            limit = layer.weights.shape[1] ** -0.5
            for part in (layer.weights, layer.bias):
                part.copy_(torch.from_numpy(limit * rng.uniform(-1, 1, part.shape)))
            layer.gain.fill_(1)


class LayerNormMLP(NormalizedMLP):
    """An ensemble of MLPs with layer normalization (Ba et al. 2016), and dropout before it."""

    name, norm = LAYER_NORM, Norm.LAYER

    def forward(self, *inputs: Tensor, members: int | None = None) -> Tensor:
        """Run the ensemble as `MLP` does, giving [members, B, outputs]."""
        return self._run(inputs, members or self.flat.shape[0], Norm.LAYER)


class BatchNormMLP(NormalizedMLP):
    """An ensemble of MLPs with batch normalization (Ioffe and Szegedy 2015), for critics.

    In train mode each worker's rows are normalized by their own moments, so the result does not
    depend on the ranks. Several batches may be joined by `torch.cat`, and then share their moments.
    In eval mode it uses running moments, which are means over all workers.
    """

    name, norm = BATCH_NORM, Norm.BATCH
    running_moments: Tensor  # [2, members * hidden units]: the means, then the variances

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        means = torch.zeros(len(self.flat) * sum(self.sizes[1:-1]), dtype=torch.float32)
        self.register_buffer("running_moments", torch.stack([means, means + 1]))

    def forward(self, *inputs: Tensor, members: int | None = None) -> Tensor:
        """Run the ensemble as `MLP` does. Collective if its weights are being trained."""
        members, count = members or self.flat.shape[0], len(inputs[0])
        running = self.running_moments[:, : members * sum(self.sizes[1:-1])]
        rows = current_rows.get()
        if rows is None or not self.training:
            given = running.clone(memory_format=torch.contiguous_format)[None]
            return self._run(inputs, members, Norm.RUNNING_BATCH, given)
        if rows.interleaved or count % rows.total:
            raise UsageError(
                f"the network {BATCH_NORM} trains only on whole replay batches, or on several that "
                f"torch.cat has joined; use {LAYER_NORM}"
            )
        if count < 2 * len(rows.rngs):
            raise UsageError(f"the network {BATCH_NORM} needs a batch_size of 2 or more per worker")
        moments = running.new_empty(len(rows.rngs), *running.shape)
        outputs = self._run(inputs, members, Norm.BATCH, moments, batches=count // rows.total)
        if torch.is_grad_enabled() and self.flat.requires_grad:
            record_call(_move_running_moments, running, moments, rows)
        return outputs


NORMALIZED_MLPS: dict[str, type[NormalizedMLP]] = {
    kind.name: kind for kind in (LayerNormMLP, BatchNormMLP)
}


def _batch_norm(x: Tensor, moments: Tensor, batches: int, norm: Norm) -> Tensor:
    """Standardize `x` [members, rows, width] by its `moments` [workers, 2, members, width].

    Under `Norm.BATCH`, it first fills them from each worker's rows.
    """
    by_worker = x.unflatten(1, (batches, len(moments), -1))
    mean, variance = moments.permute(1, 2, 0, 3)[:, :, None, :, None]
    if norm is Norm.BATCH:
        found = torch.var_mean(by_worker, dim=(1, 3), correction=0, keepdim=True)
        moments.copy_(torch.stack(found[::-1]).detach()[:, :, 0, :, 0].permute(2, 0, 1, 3))
        variance, mean = found
    return ((by_worker - mean) * (variance + BATCH_NORM_EPS).rsqrt()).flatten(1, 3)


def _move_running_moments(running: Tensor, by_worker: Tensor, rows: BatchRows) -> None:
    """Move a batch norm's running moments towards the mean of all workers' moments. Collective."""
    mean = rows.mean_over_workers(by_worker.cpu().numpy().mean(axis=0))
    running.lerp_(torch.from_numpy(mean).to(running), BATCH_NORM_MOMENTUM)


def make_unit_length(network: nn.Module) -> None:
    """Rescale the incoming weights of each unit in a normalized network to a length of 1.

    A norm makes a layer indifferent to its weights' length, which therefore grows, and shrinks the
    effect of each step. Networks other than `layer_norm` and `batch_norm` are left as they are.
    """
    for module in network.modules():
        if isinstance(module, NormalizedMLP):
            module.make_unit_length()
