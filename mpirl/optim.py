"""Adam on one flat vector, whose gradient is averaged over the ranks."""

import math
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl import logger
from mpirl.accel import native
from mpirl.accel.backend import current_backend
from mpirl.accel.capture import record_call
from mpirl.accel.mlp_pass import gradients_into
from mpirl.errors import TrainingError
from mpirl.mpi import check_synced
from mpirl.mpi.world import as_world
from mpirl.storage.state import Stateful

__all__ = ["MpiOptimizer"]

SYNC_CHECK_INTERVAL = 100


class MpiOptimizer(Stateful):
    """Data-parallel Adam for any torch model whose parameters share one dtype and device.

    Each rank's gradient is clipped to the norm `grad_clip`, and the ranks' gradients are averaged,
    each counting `weight`; `max_grad_norm` clips that average. The parameters become views into one
    flat tensor, so move the model to its device first. They must start equal on all ranks: see
    `mpirl.mpi.sync_from_root`.
    """

    saved = ("_steps", "_mean", "_mean_square")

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
        max_grad_norm: float | None = None,
        comm: Any = None,
    ) -> None:
        self._parameters = [p for p in dict.fromkeys(parameters) if p.requires_grad]
        if len({(p.dtype, p.device) for p in self._parameters}) != 1:
            raise ValueError("MpiOptimizer needs trainable parameters of one dtype and device")
        if self._parameters[0].dtype not in (torch.float32, torch.float64):
            raise ValueError("MpiOptimizer needs float32 or float64 parameters")
        if not (lr >= 0 and weight >= 0 and (grad_clip is None or grad_clip > 0)):
            raise ValueError("lr and weight must not be negative, and grad_clip must be positive")
        self.lr = lr
        self._grad_clip, self._weight, self._max_norm = grad_clip, weight, max_grad_norm
        self._adam: dict[str, Any] = {"beta1": betas[0], "beta2": betas[1], "eps": eps}
        self._adam["weight_decay"] = weight_decay
        self._world = as_world(comm)
        self._share: float | None = None  # of the total weight; found by the first step

        self._flat = torch.cat([p.detach().reshape(-1) for p in self._parameters])
        self._gradient, self._mean, self._mean_square = (
            torch.zeros_like(self._flat) for _ in range(3)
        )
        self._vectors = self._flat, self._gradient, self._mean, self._mean_square
        self._steps = 0
        self._flat_views = self._views(self._flat)
        self._bind_parameters()
        self._gradient_views = self._views(self._gradient)
        self._gather([p.grad for p in self._parameters])

    def zero_grad(self) -> None:
        self._gather([None] * len(self._parameters))

    def step(self) -> None:
        """Step along the gradient that `backward` left. Collective."""
        self._gather([p.grad for p in self._parameters])
        self._bind_parameters()
        record_call(self._step)

    def minimize(self, loss: Tensor) -> None:
        """Step down `loss`, computing no gradient for other parameters than these. Collective."""
        self._gather(gradients_into(self._gradient_views, loss, self._parameters))
        self._bind_parameters()
        record_call(self._step)

    def _views(self, flat: Tensor) -> list[Tensor]:
        pieces = flat.split([p.numel() for p in self._parameters])
        return [piece.view(p.shape) for piece, p in zip(pieces, self._parameters, strict=True)]

    def _bind_parameters(self) -> None:
        """Make each a view of the flat tensor: again, if another optimizer has taken it since."""
        for parameter, view in zip(self._parameters, self._flat_views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                parameter.data = view.copy_(parameter.detach())

    def _gather(self, gradients: Iterable[Tensor | None]) -> None:
        """Bring gradients into the flat vector, unless `backward` wrote them there already."""
        triples = zip(self._parameters, self._gradient_views, gradients, strict=True)
        for parameter, view, gradient in triples:
            if gradient is None:
                view.zero_()
            elif gradient is not view:
                view.copy_(gradient.to_dense())
            parameter.grad = view

    def _step(self) -> None:
        if self._steps % SYNC_CHECK_INTERVAL == 0:
            check_synced(self._flat, self._world, what=f"weights at optimizer step {self._steps}")
        fast = current_backend().isa and self._flat.dtype == torch.float32
        (self._step_natively if fast else self._step_with_torch)()

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        return [vector.numpy() for vector in self._vectors]

    def _step_natively(self) -> None:
        flat, gradient, mean, mean_square = self._arrays
        scale = self._clip_factor(native.norm(len(gradient), gradient)) * self._weight_share()
        if scale != 1:
            gradient *= scale
        self._world.allreduce(gradient)
        if self._max_norm:
            gradient *= self._max_norm / max(native.norm(len(gradient), gradient), self._max_norm)
        self._steps += 1
        numbers = self.lr, *self._adam.values(), self._steps
        native.adam(len(flat), flat, gradient, mean, mean_square, *numbers)

    def _step_with_torch(self) -> None:
        norm = math.sqrt(self._gradient.dot(self._gradient).item())
        scale = self._clip_factor(norm) * self._weight_share()
        if scale != 1:
            self._gradient.mul_(scale)
        if self._world.size > 1:
            self._sum_gradients()
        if self._max_norm:
            self._gradient.mul_(self._max_norm / max(self._gradient.norm().item(), self._max_norm))
        self._steps += 1
        # torch.optim.Adam would make this call too, after seconds spent importing the compiler.
        steps = torch.tensor(self._steps, dtype=torch.float32, device=self._flat.device)
        flat, gradient, mean, mean_square = ([vector] for vector in self._vectors)
        options = {"lr": self.lr, "amsgrad": False, "maximize": False, **self._adam}
        torch._fused_adam_(flat, gradient, mean, mean_square, [], [steps], **options)

    def _sum_gradients(self) -> None:
        gradient, world = self._gradient, self._world
        if gradient.is_cpu:
            world.allreduce(gradient.numpy())
        elif gradient.is_cuda and world.cuda_aware:
            torch.cuda.synchronize(gradient.device)  # MPI knows nothing of torch's streams
            world.sum_on_device(gradient)
        else:
            gradient.copy_(torch.from_numpy(world.allreduce(gradient.cpu().numpy())))

    def _clip_factor(self, norm: float) -> float:
        if not math.isfinite(norm):
            raise TrainingError(f"the gradient is NaN or infinite in update {self._steps + 1}")
        if self._grad_clip is None:
            return 1.0
        logger.logkv_mean("gradnorm", norm)
        if self._grad_clip == math.inf:
            return 1.0
        logger.logkv_mean("gradclipfrac", float(norm > self._grad_clip))
        return self._grad_clip / max(norm, self._grad_clip)

    def _weight_share(self) -> float:
        if self._share is None:
            total = self._world.allreduce(np.array([self._weight], dtype=float)).item()
            if total == 0:
                raise ValueError("at least one rank needs a positive weight")
            self._share = self._weight / total
        return self._share
