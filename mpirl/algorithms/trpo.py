"""Trust region policy optimization (Schulman et al. 2015)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mpirl.accel.backend import TORCH, computing_with
from mpirl.algorithms.curiosity.settings import CuriositySettings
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

MatrixProduct = Callable[[np.ndarray], np.ndarray]  # v -> A v, for a matrix A that is never built
FISHER_STRIDE = 5  # the Fisher matrix is estimated from every fifth sample, as in baselines
LINE_SEARCH_TRIALS = 10  # each halves the step
KL_SLACK = 1.5  # the line search accepts a KL divergence of up to this multiple of max_kl
VALUE_BATCH_SIZE = 64  # samples, over all workers, in a minibatch of the value network


@dataclass(frozen=True, kw_only=True)
class TRPO(CuriositySettings, OnPolicySettings):
    """Trust region policy optimization. Under baselines' name trpo_mpi, num_timesteps is the total
    over all workers.
    """

    lam = 0.98
    # The policy takes natural steps, whose length is set by max_kl whatever the gradient's.
    grad_clip: Positive | None = setting(
        None,
        "Largest norm of a rank's gradient for the value network and the curiosity model. TRPO's "
        "policy step is not clipped.",
    )
    weight_decay: NonNegative = setting(
        0.0,
        "L2 penalty inside Adam for the value network and the curiosity model. TRPO's policy has "
        "none.",
    )
    max_kl: Positive = setting(
        0.01, "Size of the trust region: the mean KL divergence that a step of the policy aims at."
    )
    cg_iters: PositiveCount = setting(
        10, "Conjugate gradient iterations that approximate the natural gradient."
    )
    cg_damping: NonNegative = setting(
        0.1, "Constant that is added to the diagonal of the Fisher matrix, for stability."
    )
    vf_stepsize: Positive = setting(1e-3, "The value network's learning rate.")
    vf_iters: PositiveCount = setting(
        5, "Passes of the value network's training over each rollout."
    )

    def stages(self, job: Job) -> list[Stage]:
        pretraining, bonuses = self.curiosity_parts(job)  # both are empty without --curiosity
        return [*pretraining, OnPolicyStage(job, TRPOLearner, bonuses)]


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return a dot product. It avoids BLAS, whose rounding differs between the ranks' CPUs."""
    return float((a * b).sum())


def conjugate_gradient(product: MatrixProduct, b: np.ndarray, iterations: int) -> np.ndarray:
    """Solve A x = b approximately, for a positive definite A that is given as v -> A v."""
    x = np.zeros_like(b)
    residual = direction = b
    for _ in range(iterations):
        squared_residual = _dot(residual, residual)
        if squared_residual <= 1e-10 * _dot(b, b):
            break
        a_direction = product(direction)
        step_size = squared_residual / _dot(direction, a_direction)
        x = x + step_size * direction
        residual = residual - step_size * a_direction
        direction = residual + _dot(residual, residual) / squared_residual * direction
    return x


def natural_step(
    gradient: np.ndarray, fisher: MatrixProduct, max_kl: float, iterations: int
) -> np.ndarray:
    """Return the step along the natural gradient F^-1 g whose estimated KL is `max_kl`."""
    direction = conjugate_gradient(fisher, gradient, iterations)
    return direction * np.sqrt(2 * max_kl / _dot(direction, fisher(direction)))


def _flat_gradient(value: Tensor, actor: StochasticActor, **options: Any) -> Tensor:
    parts = torch.autograd.grad(value, [*actor.parameters()], materialize_grads=True, **options)
    return torch.cat([part.reshape(-1) for part in parts])


def fisher_product(actor: StochasticActor, obs: Tensor) -> MatrixProduct:
    """Return v -> F v, where the Fisher matrix F is the Hessian of the mean KL divergence."""
    head = actor.head(obs)
    kl_gradient = _flat_gradient(actor.kl(head.detach(), head).mean(), actor, create_graph=True)

    def product(vector: np.ndarray) -> np.ndarray:
        directional = kl_gradient @ torch.from_numpy(vector).to(kl_gradient)
        return _flat_gradient(directional, actor, retain_graph=True).double().cpu().numpy()

    return product


class PolicyMeasures(NamedTuple):
    """The values by which TRPO's line search judges a candidate policy, as means over a rollout."""

    objective: float  # the surrogate plus the entropy bonus
    kl: float  # from the policy that took the steps
    surrogate: float  # the probability ratio times the advantage
    entropy: float


class TRPOLearner(OnPolicyLearner):
    """TRPO's learner, which trains a stochastic policy by natural gradient steps and a value
    network by Adam.
    """

    recent_episodes = 40
    # The log keys of baselines' trpo_mpi, and mpirl's keys whose values they repeat.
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
        self.settings = settings
        self._mean_over_workers = kit.job.mean_over_workers
        self.actor = kit.stochastic_actor()
        # Through a shared encoder, the value's steps would take the policy out of its trust region.
        self.critic = kit.critics(1, of_actions=False, own_encoder=True)
        self.optimizer = kit.optimizer(self.critic.parameters(), settings.vf_stepsize)

    def improve(self, rollout: Rollout, take_update: TakeUpdate) -> dict[str, float]:
        """Take one natural gradient step of the policy, and then fit the value network."""
        with computing_with(TORCH):  # the kernels give no second derivatives
            metrics = self._improve_policy(rollout)
        for _ in range(self.settings.vf_iters):
            for batch in rollout.minibatches(self.settings.minibatch_count(VALUE_BATCH_SIZE)):
                take_update(batch)
        return metrics

    @captured
    def update(self, batch: RolloutBatch) -> Metrics:
        """Step the value network on its squared error."""
        loss = (self.critic.first(batch.obs) - batch.target).square().mean()
        self.optimizer.minimize(loss)
        return {"loss/value": loss}

    def _improve_policy(self, rollout: Rollout) -> dict[str, float]:
        """Step the policy within the trust region, and return values to log. Collective.

        Every branch depends only on means over all workers, so all ranks take it alike.
        """
        settings, actor = self.settings, self.actor
        batch = rollout.as_batch()
        old_head = actor.head(batch.obs).detach()
        old_log_prob = actor.log_prob(old_head, batch.action)

        def measure() -> Tensor:
            """Return this rank's objective, KL, surrogate and entropy for the present policy."""
            heartbeat()
            head = actor.head(batch.obs)
            ratio = (actor.log_prob(head, batch.action) - old_log_prob).exp()
            surrogate = (ratio * batch.advantage).mean()
            entropy = actor.entropy(head).mean()
            objective = surrogate + settings.ent_coef * entropy
            return torch.stack([objective, actor.kl(old_head, head).mean(), surrogate, entropy])

        at_start = measure()
        before = PolicyMeasures(*self._averaged(at_start))
        gradient = self._averaged(_flat_gradient(at_start[0], actor))
        if not np.isfinite(gradient).all():
            raise TrainingError("the policy's gradient is NaN or infinite")
        after, step_fraction = before, 0.0
        if not np.allclose(gradient, 0):
            local_fisher = fisher_product(actor, rollout.as_batch(FISHER_STRIDE).obs)

            def damped_fisher(vector: np.ndarray) -> np.ndarray:
                return self._mean_over_workers(local_fisher(vector)) + settings.cg_damping * vector

            step = natural_step(gradient, damped_fisher, settings.max_kl, settings.cg_iters)
            after, step_fraction = self._line_search(step, measure, before)
        return {
            "optimgain": float(after.objective),
            "meankl": float(after.kl),
            "surrgain": float(after.surrogate),
            "entropy": float(after.entropy),
            "step_share": step_fraction,
        }

    @torch.no_grad()
    def _line_search(
        self, step: np.ndarray, measure: Callable[[], Tensor], before: PolicyMeasures
    ) -> tuple[PolicyMeasures, float]:
        """Halve `step` until the objective does not fall and the KL is small enough. Collective.

        Returns the measures at the new weights and the fraction of `step` that was taken. If no
        trial passes, the weights stay as they were, and the fraction is 0.
        """
        weights = torch.nn.utils.parameters_to_vector(self.actor.parameters())
        for trial in range(LINE_SEARCH_TRIALS):
            fraction = 0.5**trial
            self._set_weights(weights + torch.from_numpy(fraction * step).to(weights))
            after = PolicyMeasures(*self._averaged(measure()))
            if after.objective >= before.objective and after.kl <= KL_SLACK * self.settings.max_kl:
                return after, fraction
        self._set_weights(weights)
        return before, 0.0

    def _averaged(self, values: Tensor) -> np.ndarray:
        """Turn this rank's means into those over all workers, in float64. Collective."""
        return self._mean_over_workers(values.detach().double().cpu().numpy())

    def _set_weights(self, vector: Tensor) -> None:
        """Overwrite the actor's weights in place, since a captured graph refers to their memory."""
        parts = [*self.actor.parameters()]
        for part, values in zip(parts, vector.split([p.numel() for p in parts]), strict=True):
            part.copy_(values.view_as(part))
