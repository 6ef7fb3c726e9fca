"""Trust region policy optimization (Schulman et al. 2015), and the same with curiosity."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mpirl.algorithms.job import Job
from mpirl.algorithms.learner import Kit
from mpirl.algorithms.on_policy.curious import CuriositySettings
from mpirl.algorithms.on_policy.stage import OnPolicyStage, Rollout, RolloutLearner
from mpirl.algorithms.stage import Stage
from mpirl.errors import TrainingError
from mpirl.mpi.progress import heartbeat
from mpirl.nets.arithmetic import PLAIN, computing_with
from mpirl.nets.kernels.tape import Tapes
from mpirl.nets.stochastic import StochasticActor
from mpirl.rollout.exploration import Streams
from mpirl.settings import NonNegative, Positive, PositiveCount, setting

Product = Callable[[np.ndarray], np.ndarray]
FISHER_EVERY = 5  # samples
TRIALS, KL_SLACK = 10, 1.5  # of the line search
VALUE_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class TRPO(CuriositySettings):
    """Trust region policy optimization. As trpo_mpi, it takes num_timesteps for the total."""

    lam = 0.98
    # The policy takes natural steps, whose length is set by max_kl whatever the gradient's.
    grad_clip: Positive | None = setting(
        None,
        "Largest norm of a rank's gradient, for the value network and curiosity, not the policy.",
    )
    weight_decay: NonNegative = setting(
        0.0, "L2 penalty inside Adam, for the value network and curiosity, not the policy."
    )
    max_kl: Positive = setting(0.01, "Size of the trust region.")
    cg_iters: PositiveCount = setting(10, "Steps of conjugate gradients.")
    cg_damping: NonNegative = setting(0.1, "Added to the diagonal of the Fisher matrix.")
    vf_stepsize: Positive = setting(1e-3, "The value network's learning rate.")
    vf_iters: PositiveCount = setting(5, "Its passes over a rollout.")

    def stages(self, job: Job) -> list[Stage]:
        earlier, shapers = self.curiosity_parts(job)
        return [*earlier, OnPolicyStage(job, TRPOLearner, shapers)]


@dataclass(frozen=True, kw_only=True)
class CuriousTRPO(TRPO):
    """TRPO with an intrinsic curiosity module."""

    env = "mpirl/MountainCarGoal-v0"
    curiosity = "icm"


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Not by BLAS, whose rounding differs between CPUs, so that all ranks get the same bits."""
    return float((a * b).sum())


def conjugate_gradient(product: Product, b: np.ndarray, iterations: int) -> np.ndarray:
    """Solves A x = b, given v -> A v."""
    x, residual, direction = np.zeros_like(b), b, b
    for _ in range(iterations):
        size = _dot(residual, residual)
        if size <= 1e-10 * _dot(b, b):
            break
        image = product(direction)
        length = size / _dot(direction, image)
        x, residual = x + length * direction, residual - length * image
        direction = residual + _dot(residual, residual) / size * direction
    return x


def natural_step(
    gradient: np.ndarray, fisher: Product, max_kl: float, iterations: int
) -> np.ndarray:
    """The step along F^-1 g whose quadratic estimate of the KL is `max_kl`."""
    direction = conjugate_gradient(fisher, gradient, iterations)
    return direction * np.sqrt(2 * max_kl / _dot(direction, fisher(direction)))


def _flat_gradient(value: Tensor, actor: StochasticActor, **options: Any) -> Tensor:
    parts = torch.autograd.grad(value, [*actor.parameters()], materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


def fisher_product(actor: StochasticActor, obs: Tensor) -> Product:
    """v -> F v, where F is the Hessian of the mean KL from the policy as it is now."""
    head = actor.head(obs)
    slope = _flat_gradient(actor.kl(head.detach(), head).mean(), actor, create_graph=True)

    def product(vector: np.ndarray) -> np.ndarray:
        along = slope @ torch.from_numpy(vector).to(slope)
        return _flat_gradient(along, actor, retain_graph=True).double().cpu().numpy()

    return product


class TRPOLearner(RolloutLearner):
    recent_episodes = 40
    aliases: ClassVar[dict[str, str]] = {
        "EpRewMean": "train/recent_return",
        "EpLenMean": "train/recent_length",
        "EpThisIter": "train/rollout_episodes",
        "EpisodesSoFar": "train/episode",
        "TimestepsSoFar": "total/steps",
        "TimeElapsed": "total/seconds",
        "ev_tdlam_before": "train/explained_variance",
    }

    def __init__(self, job: Job, kit: Kit) -> None:
        super().__init__(job, kit)
        assert isinstance(job.settings, TRPO)
        self.settings = job.settings
        self.optimizer = kit.optimizer(self.critic.parameters(), self.settings.vf_stepsize)
        self._tapes = Tapes()

    def improve(self, rollout: Rollout, streams: Streams, progress: float) -> dict[str, float]:
        with computing_with(PLAIN):  # the kernels give no second derivatives
            metrics = self._improve_policy(rollout)
        settings, losses = self.settings, []
        for _ in range(settings.vf_iters):
            for batch in rollout.minibatches(settings.minibatch_count(VALUE_BATCH), streams):
                losses.append(
                    self._tapes.call(True, self._fit_value, batch.obs, batch.target).item()
                )
                heartbeat()
        return metrics | {"loss/value": float(np.mean(losses))}

    def _fit_value(self, obs: Tensor, target: Tensor) -> Tensor:
        loss = (self.critic.first(obs) - target).square().mean()
        self.optimizer.minimize(loss)
        return loss

    def _improve_policy(self, rollout: Rollout) -> dict[str, float]:
        """Each branch depends on means over all workers only. Collective."""
        settings, actor, batch, mean = self.settings, self.actor, rollout.flat(), self.job.mean
        old = actor.head(batch.obs).detach()
        old_log_prob = actor.log_prob(old, batch.action)

        def measures() -> Tensor:
            """The objective, the KL, the surrogate and the entropy."""
            heartbeat()
            head = actor.head(batch.obs)
            ratio = (actor.log_prob(head, batch.action) - old_log_prob).exp()
            gain, entropy = (ratio * batch.advantage).mean(), actor.entropy(head).mean()
            objective = gain + settings.ent_coef * entropy
            return torch.stack([objective, actor.kl(old, head).mean(), gain, entropy])

        def pooled(values: Tensor) -> np.ndarray:
            return mean(values.detach().double().cpu().numpy())

        start = measures()
        before, gradient = pooled(start), pooled(_flat_gradient(start[0], actor))
        if not np.isfinite(gradient).all():
            raise TrainingError("the policy's gradient is NaN or infinite")
        result, share = before, 0.0
        if not np.allclose(gradient, 0):
            local = fisher_product(actor, rollout.flat(FISHER_EVERY).obs)
            step = natural_step(
                gradient,
                lambda vector: mean(local(vector)) + settings.cg_damping * vector,
                settings.max_kl,
                settings.cg_iters,
            )
            weights = torch.nn.utils.parameters_to_vector(actor.parameters()).detach()
            with torch.no_grad():
                for share in 0.5 ** np.arange(TRIALS):
                    self._set_weights(weights + torch.from_numpy(share * step).to(weights))
                    result = pooled(measures())
                    if result[0] >= before[0] and result[1] <= KL_SLACK * settings.max_kl:
                        break
                else:
                    self._set_weights(weights)
                    result, share = before, 0.0
        names = "optimgain", "meankl", "surrgain", "entropy"
        return dict(zip(names, result.tolist(), strict=True)) | {"step_share": float(share)}

    def _set_weights(self, vector: Tensor) -> None:
        """In place, since a tape refers to their memory."""
        parts = [*self.actor.parameters()]
        for part, values in zip(parts, vector.split([p.numel() for p in parts]), strict=True):
            part.copy_(values.view_as(part))
