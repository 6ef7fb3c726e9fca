"""Trust region policy optimization (Schulman et al. 2015)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from mpirl.accel.backend import TORCH, computing_with
from mpirl.algorithms.curiosity.bonus import CuriositySettings
from mpirl.engine.job import Job
from mpirl.engine.kit import Kit
from mpirl.engine.learner import Metrics, captured
from mpirl.engine.on_policy.learner import OnPolicyLearner, Rollout, RolloutBatch, TakeUpdate
from mpirl.engine.on_policy.stage import OnPolicyStage
from mpirl.engine.stage import Stage
from mpirl.errors import TrainingError
from mpirl.mpi.progress import heartbeat
from mpirl.nets.stochastic import StochasticActor
from mpirl.settings import NonNegative, Positive, PositiveCount, setting
from mpirl.settings.on_policy import OnPolicySettings

Product = Callable[[np.ndarray], np.ndarray]
FISHER_EVERY = 5  # samples
TRIALS, KL_SLACK = 10, 1.5  # of the line search
VALUE_BATCH = 64


@dataclass(frozen=True, kw_only=True)
class TRPO(CuriositySettings, OnPolicySettings):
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


class TRPOLearner(OnPolicyLearner):
    recent_episodes = 40
    log_aliases: ClassVar[dict[str, str]] = {
        "EpRewMean": "train/recent_return",
        "EpLenMean": "train/recent_length",
        "EpThisIter": "train/rollout_episodes",
        "EpisodesSoFar": "train/episode",
        "TimestepsSoFar": "total/steps",
        "TimeElapsed": "total/seconds",
        "ev_tdlam_before": "train/explained_variance",
    }

    def __init__(self, settings: TRPO, kit: Kit) -> None:
        self.settings, self._mean_over_workers = settings, kit.job.mean_over_workers
        self.actor = kit.stochastic_actor()
        self.critic = kit.critics(1, of_actions=False)
        self.optimizer = kit.optimizer(self.critic.parameters(), settings.vf_stepsize)

    def improve(self, rollout: Rollout, take_update: TakeUpdate) -> dict[str, float]:
        """Take one natural gradient step of the policy, and then fit the value network."""
        with computing_with(TORCH):  # the kernels give no second derivatives
            metrics = self._improve_policy(rollout)
        for _ in range(self.settings.vf_iters):
            for batch in rollout.minibatches(self.settings.minibatch_count(VALUE_BATCH)):
                take_update(batch)
        return metrics

    @captured
    def update(self, batch: RolloutBatch) -> Metrics:
        """Step the value network on its squared error."""
        loss = (self.critic.first(batch.obs) - batch.target).square().mean()
        self.optimizer.minimize(loss)
        return {"loss/value": loss}

    def _improve_policy(self, rollout: Rollout) -> dict[str, float]:
        """Each branch depends on means over all workers only. Collective."""
        settings, actor, batch, mean = (
            self.settings,
            self.actor,
            rollout.as_batch(),
            self._mean_over_workers,
        )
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
            local = fisher_product(actor, rollout.as_batch(FISHER_EVERY).obs)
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
        """In place, since a captured graph refers to their memory."""
        parts = [*self.actor.parameters()]
        for part, values in zip(parts, vector.split([p.numel() for p in parts]), strict=True):
            part.copy_(values.view_as(part))
