"""PEARL's belief about the task, and the goal-setting policy that can stand on it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from mpirl.nets.actor_critic import GaussianActor
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import Normalizer
from mpirl.nets.policy_state import PolicyState, Transition

LEAST_VARIANCE = 1e-7


def evidence(mean: Tensor, variance: Tensor) -> Tensor:
    """A Gaussian as [precision, precision * mean], in which a product of Gaussians is a sum."""
    precision = variance.reciprocal()
    return torch.cat([precision, precision * mean], dim=-1)


def posterior(summed: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance that such a sum stands for."""
    precision, weighted = summed.chunk(2, dim=-1)
    return weighted / precision, precision.reciprocal()


def kl_from_prior(mean: Tensor, variance: Tensor) -> Tensor:
    """KL(N(mean, variance) || N(0, I)), summed over the last axis."""
    return (variance + mean.square() - 1 - variance.log()).sum(dim=-1) / 2


def context_of(step: Transition, normalizer: Normalizer, *, with_next: bool) -> Tensor:
    parts = [normalizer(step.obs), step.action, step.reward]
    return torch.cat(parts + [normalizer(step.next_obs)] * with_next, dim=-1)


class TaskBelief(PolicyState):
    """The first `infer_after` episodes explore, each with a fixed draw from the prior. Later ones
    take the posterior's mean. The memory holds that, the finished episodes and the summed evidence.
    """

    kind = "task_belief"
    adapts = True
    draws: Tensor
    places: Tensor

    def __init__(
        self,
        sizes: Sequence[int],
        with_next: bool,
        infer_after: int,
        episodes: int,
        rng: np.random.Generator | None = None,
    ) -> None:
        """`sizes` run from a context row to z."""
        super().__init__(
            sizes=list(sizes), with_next=with_next, infer_after=infer_after, episodes=episodes
        )
        self.with_next, self.infer_after, self.episodes = with_next, infer_after, episodes
        self.latent_size, self.size = sizes[-1], 3 * sizes[-1] + 1
        self.encoder = MLP([*sizes[:-1], 2 * sizes[-1]], rng=rng)
        draws = (rng or np.random.default_rng(0)).standard_normal((infer_after, sizes[-1]))
        self.register_buffer("draws", torch.from_numpy(draws).float())
        self.register_buffer("places", torch.arange(infer_after).float(), persistent=False)

    def evidence(self, context: Tensor) -> Tensor:
        """Of each row of [B, width]."""
        mean, spread = self.encoder(context).squeeze(0).chunk(2, dim=-1)
        return evidence(mean, softplus(spread).clamp(min=LEAST_VARIANCE))

    def infer(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """The `posterior` of each task, from [tasks, rows, width], in one pass."""
        return posterior(
            self.evidence(context.flatten(0, 1)).unflatten(0, context.shape[:2]).sum(1)
        )

    def inputs(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        z, ended, _ = memory.split([self.latent_size, 1, 2 * self.latent_size], dim=1)
        return torch.cat([normalizer(obs), z + (ended == self.places).float() @ self.draws], dim=1)

    def after(self, memory: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        assert normalizer is not None
        z, ended, summed = memory.split([self.latent_size, 1, 2 * self.latent_size], dim=1)
        ended = ended + step.done
        summed = summed + self.evidence(context_of(step, normalizer, with_next=self.with_next))
        is_due = step.done * ended >= self.infer_after
        return torch.cat([torch.where(is_due, posterior(summed)[0], z), ended, summed], dim=1)


def goal_inputs(obs: Tensor, target: Tensor, normalizer: Normalizer, reach: float) -> Tensor:
    """What a goal-reaching actor sees: the state, and the way that is left, in units of `reach`."""
    return torch.cat([normalizer(obs), (target - obs) / reach], dim=-1)


class GoalSetter(PolicyState):
    """Every `interval` steps, a policy on z sets a target state within `reach` of the present one.

    The memory holds the target's age, the target, and the memory of the belief.
    """

    kind = "goal_setter"
    adapts = True

    def __init__(self, belief: Any, actor: Any, interval: int, reach: float) -> None:
        """`belief` and `actor` are the networks, or what rebuilds them."""
        belief = belief if isinstance(belief, TaskBelief) else TaskBelief(**belief)
        actor = actor if isinstance(actor, GaussianActor) else GaussianActor(actor)
        super().__init__(
            belief=belief.description, actor=actor.sizes, interval=interval, reach=reach
        )
        self.belief, self.actor, self.interval, self.reach = belief, actor, interval, reach
        self._parts = [1, actor.sizes[-1], belief.size]
        self.size, self.episodes = sum(self._parts), belief.episodes

    def inputs(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        return goal_inputs(obs, self._target(memory, obs, normalizer), normalizer, self.reach)

    def after(self, memory: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        assert normalizer is not None
        age, _, believed = memory.split(self._parts, dim=1)
        age = (age + 1) * (age + 1 < self.interval) * (1 - step.done)
        target = self._target(memory, step.obs, normalizer)
        return torch.cat([age, target, self.belief.after(believed, step, normalizer)], dim=1)

    def _target(self, memory: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        age, target, believed = memory.split(self._parts, dim=1)
        fresh = obs + self.reach * self.actor(self.belief.inputs(believed, obs, normalizer))
        return torch.where(age == 0, fresh, target)
