"""Data-parallel Adam: each rank computes a gradient, and all take the same step along the mean.

`MpiOptimizer._average_gradient` is the one place where gradients are summed over the ranks.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mpirl import logger
from mpirl.accel import native
from mpirl.accel.backend import current_backend
from mpirl.accel.mlp_pass import gradients_into
from mpirl.accel.recording import record_call
from mpirl.errors import TrainingError
from mpirl.mpi import check_synced
from mpirl.mpi.world import as_world
from mpirl.storage.state import Stateful

__all__ = ["MpiOptimizer"]

SYNC_CHECK_INTERVAL = 100  # steps between two checks that all ranks hold the same weights

# The parameters that an optimizer has moved into its flat vector. None is moved a second time,
# since a captured graph would go on reading the memory that it had before.
_moved_parameters = WeakIdKeyDictionary()


class MpiOptimizer(Stateful):
    """Data-parallel Adam for any torch model whose parameters share one dtype and device.

    Each rank's gradient is clipped to the norm `grad_clip`, and the ranks' gradients are averaged,
    each counting `weight`; `max_grad_norm` clips that average. `weight_decay` is an L2 penalty, as
    in `torch.optim.Adam`, or with `decoupled_weight_decay` the decay of `torch.optim.AdamW`. The
    attribute `lr` may be changed between steps.

    The parameters become views into one flat vector, so move the model to its device first. They
    must start equal on all ranks: see `mpirl.mpi.sync_from_root`. Optimizers may share parameters.
    """

    saved = ("_steps", "_mean", "_mean_square")
    # The attributes that say how it steps, which are no part of `state_dict`.
    hyperparameters = (
        *("lr", "_betas", "_eps", "_l2_penalty", "_decoupled_decay"),
        *("_grad_clip", "_max_grad_norm"),
    )
    count_made: ClassVar[int] = 0  # in this process; it tells a stage when to look for new ones

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float = 1e-3,
        *,
        grad_clip: float | None = None,
        weight: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        comm: Any = None,
    ) -> None:
        self.parameters = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        if len({(p.dtype, p.device) for p in self.parameters}) != 1:
            raise ValueError("MpiOptimizer needs trainable parameters of one dtype and device")
        if self.parameters[0].dtype not in (torch.float32, torch.float64):
            raise ValueError("MpiOptimizer needs float32 or float64 parameters")
        if not (lr >= 0 and weight >= 0 and (grad_clip is None or grad_clip > 0)):
            raise ValueError("lr and weight must not be negative, and grad_clip must be positive")
        MpiOptimizer.count_made += 1
        self.lr = lr
        self.log_name = ""  # if set, the gradient's norm is also logged as gradnorm/<log_name>
        self._betas, self._eps = betas, eps
        self._l2_penalty = 0.0 if decoupled_weight_decay else weight_decay
        self._decoupled_decay = weight_decay if decoupled_weight_decay else 0.0
        self._grad_clip, self._max_grad_norm = grad_clip, max_grad_norm
        self._world, self._rank_weight = as_world(comm), weight

        # With all weights in one vector, a step is one message between ranks and one pass of Adam.
        self._weights = torch.cat([p.detach().reshape(-1) for p in self.parameters])
        self._gradient = torch.zeros_like(self._weights)
        self._mean = torch.zeros_like(self._weights)  # Adam's first moment
        self._mean_square = torch.zeros_like(self._weights)  # and its second
        self._steps = 0
        self._weight_views = self._split_by_parameter(self._weights)
        self._gradient_views = self._split_by_parameter(self._gradient)
        for parameter, view in zip(self.parameters, self._weight_views, strict=True):
            if parameter not in _moved_parameters:
                parameter.data = view
                _moved_parameters[parameter] = True
        self._set_gradient([p.grad for p in self.parameters])

    @property
    def param_groups(self) -> list["_ParameterGroup"]:
        """The one group of parameters, so that `param_groups[0]["lr"] = x` works as in torch."""
        return [_ParameterGroup(self)]

    def zero_grad(self) -> None:
        """Set the gradient of every parameter to zero."""
        self._set_gradient([None] * len(self.parameters))

    def step(self) -> None:
        """Take an Adam step along the gradient from `backward`, averaged over ranks. Collective."""
        self._step_along([p.grad for p in self.parameters])

    def minimize(self, loss: Tensor) -> None:
        """Backpropagate `loss`, and take an Adam step along the ranks' mean gradient. Collective.

        No gradient is computed for other parameters than this optimizer's.
        """
        self._step_along(gradients_into(self._gradient_views, loss, self.parameters))

    def _step_along(self, gradients: Iterable[Tensor | None]) -> None:
        self._set_gradient(gradients)
        held_elsewhere = [
            (parameter.detach(), view)
            for parameter, view in zip(self.parameters, self._weight_views, strict=True)
            if parameter.data_ptr() != view.data_ptr()
        ]
        record_call(self._step, held_elsewhere)
        # Autograd did not see the step. Told of it, it refuses a loss built from the old weights.
        torch.autograd.graph.increment_version(self.parameters)

    def _step(self, held_elsewhere: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Average the gradient over the ranks, and apply Adam.

        A captured graph calls this anew in each replay.

        `held_elsewhere` pairs each parameter that lives outside `_weights`, such as in another
        optimizer's vector, with its place in this one.
        """
        for parameter, view in held_elsewhere:
            view.copy_(parameter)
        if self._steps % SYNC_CHECK_INTERVAL == 0:
            what = f"weights at optimizer step {self._steps}"
            check_synced(self._weights, self._world, what=what)
        use_kernels = bool(current_backend().isa) and self._weights.dtype == torch.float32
        self._average_gradient(use_kernels)
        self._apply_adam(use_kernels)
        for parameter, view in held_elsewhere:
            parameter.copy_(view)

    def _average_gradient(self, use_kernels: bool) -> None:
        """Replace this rank's gradient by the weighted mean of all ranks' clipped gradients."""
        gradient: Any = self._arrays[1] if use_kernels else self._gradient
        size = len(gradient)
        norm = native.norm(size, gradient) if use_kernels else math.sqrt(gradient.dot(gradient))
        if not math.isfinite(norm):
            raise TrainingError(f"the gradient is NaN or infinite in update {self._steps + 1}")
        scale = self._rank_share
        if self._grad_clip is not None:
            self._log_norm(norm, self._grad_clip)
            if norm > self._grad_clip:
                scale *= self._grad_clip / norm
        if scale != 1:
            gradient *= scale
        if self._world.size > 1:
            self._sum_over_ranks(gradient)
        if self._max_grad_norm:
            norm = native.norm(size, gradient) if use_kernels else gradient.norm().item()
            gradient *= self._max_grad_norm / max(norm, self._max_grad_norm)

    def _sum_over_ranks(self, vector: Tensor | np.ndarray) -> None:
        """Replace a vector by its sum over the ranks, on whichever device it is. Collective."""
        world = self._world
        if isinstance(vector, np.ndarray):
            world.allreduce(vector)
        elif vector.is_cpu:
            world.allreduce(vector.numpy())
        elif vector.is_cuda and world.cuda_aware:
            torch.cuda.synchronize(vector.device)  # MPI knows nothing of torch's streams
            world.sum_on_device(vector)
        else:
            vector.copy_(torch.from_numpy(world.allreduce(vector.cpu().numpy())))

    def _apply_adam(self, use_kernels: bool) -> None:
        self._steps += 1
        beta1, beta2 = self._betas
        if self._decoupled_decay:
            self._weights.mul_(1 - self.lr * self._decoupled_decay)
        if use_kernels:
            weights, gradient, mean, mean_square = self._arrays
            numbers = self.lr, beta1, beta2, self._eps, self._l2_penalty, self._steps
            native.adam(len(weights), weights, gradient, mean, mean_square, *numbers)
            return
        # torch.optim.Adam would make this call too, after seconds spent importing the compiler.
        torch._fused_adam_(
            [self._weights],
            [self._gradient],
            [self._mean],
            [self._mean_square],
            [],
            [torch.tensor(self._steps, dtype=torch.float32, device=self._weights.device)],
            lr=self.lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=self._l2_penalty,
            eps=self._eps,
            amsgrad=False,
            maximize=False,
        )

    def _log_norm(self, norm: float, grad_clip: float) -> None:
        """Log the gradient's norm, and whether it was clipped.

        The values enter the means over all optimizers and, given a `log_name`, this one's own.
        """
        for suffix in ("", f"/{self.log_name}") if self.log_name else ("",):
            logger.logkv_mean(f"gradnorm{suffix}", norm)
            if grad_clip != math.inf:
                logger.logkv_mean(f"gradclipfrac{suffix}", float(norm > grad_clip))

    def _set_gradient(self, gradients: Iterable[Tensor | None]) -> None:
        """Copy the parameters' gradients into one flat vector, unless they are there already."""
        triples = zip(self.parameters, self._gradient_views, gradients, strict=True)
        for parameter, view, gradient in triples:
            if gradient is None:
                view.zero_()
            elif gradient is not view:
                view.copy_(gradient.to_dense())
            parameter.grad = view

    def _split_by_parameter(self, vector: Tensor) -> list[Tensor]:
        pieces = vector.split([p.numel() for p in self.parameters])
        return [piece.view(p.shape) for piece, p in zip(pieces, self.parameters, strict=True)]

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        """The weights, the gradient and Adam's moments, as the C kernels take them."""
        return [v.numpy() for v in (self._weights, self._gradient, self._mean, self._mean_square)]

    @cached_property
    def _rank_share(self) -> float:
        """This rank's weight in the gradient's average over the ranks, as a fraction.

        It is collective, so it is computed only at the first step.
        """
        total = self._world.allreduce(np.array([self._rank_weight], dtype=float)).item()
        if total == 0:
            raise ValueError("at least one rank needs a positive weight")
        return self._rank_weight / total


class _ParameterGroup:
    """A view of an `MpiOptimizer` as one of torch's parameter groups, with "params" and "lr"."""

    def __init__(self, optimizer: MpiOptimizer) -> None:
        self._optimizer = optimizer

    def __getitem__(self, key: str) -> Any:
        return {"params": self._optimizer.parameters, "lr": self._optimizer.lr}[key]

    def __setitem__(self, key: str, value: float) -> None:
        if key != "lr":
            raise KeyError(f"of an MpiOptimizer's parameter group, only lr can be set, not {key}")
        self._optimizer.lr = value
