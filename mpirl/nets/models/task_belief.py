"""PEARL's posterior over the task, and the goal-setting policy of its hierarchical variant."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from mpirl.nets.actor_critic import GaussianActor
from mpirl.nets.mlp import MLP
from mpirl.nets.models.goal_age import next_age
from mpirl.nets.normalizer import Normalizer
from mpirl.nets.policy_state import PolicyState, Transition

MIN_VARIANCE = 1e-7


def evidence(mean: Tensor, variance: Tensor) -> Tensor:
    """Convert a Gaussian to [precision, precision * mean], so that a product of Gaussians becomes a
    sum.
    """
    precision = variance.reciprocal()
    return torch.cat([precision, precision * mean], dim=-1)


def posterior(summed: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of a product of Gaussians, given the sum of their [precision,
    precision * mean].
    """
    precision, weighted = summed.chunk(2, dim=-1)
    return weighted / precision, precision.reciprocal()


def kl_from_prior(mean: Tensor, variance: Tensor) -> Tensor:
    """Return KL(N(mean, variance) || N(0, I)), summed over the last axis."""
    return (variance + mean.square() - 1 - variance.log()).sum(dim=-1) / 2


def context_of(step: Transition, normalizer: Normalizer, *, with_next: bool) -> Tensor:
    """Return transitions as inputs of PEARL's encoder: [s, a, r], and `with_next` also s'."""
    parts = [normalizer(step.obs), step.action, step.reward]
    if with_next:
        parts.append(normalizer(step.next_obs))
    return torch.cat(parts, dim=-1)


class TaskBelief(PolicyState):
    """PEARL's context encoder, with which a policy infers the task's latent vector z over several
    episodes.

    Each of the first `infer_after` episodes explores with a fixed draw from the prior. Later ones
    take the posterior's mean. The state holds that mean, the number of finished episodes, and the
    summed `evidence` of all steps.
    """

    kind = "task_belief"
    adapts = True
    draws: Tensor  # [infer_after, latent], the z of each exploring episode
    exploring_episodes: Tensor  # 0, 1, ..., infer_after - 1

    def __init__(
        self,
        sizes: Sequence[int],
        with_next: bool,
        infer_after: int,
        episodes: int,
        rng: np.random.Generator | None = None,
    ) -> None:
        """Build PEARL's context encoder, and draw the latent vectors of the exploring episodes.

        `sizes` are the encoder's layer widths, from one transition to the latent vector z.
        """
        super().__init__(
            sizes=list(sizes), with_next=with_next, infer_after=infer_after, episodes=episodes
        )
        self.with_next, self.infer_after, self.episodes = with_next, infer_after, episodes
        self.latent_size = sizes[-1]
        self._state_sizes = [self.latent_size, 1, 2 * self.latent_size]
        self.size = sum(self._state_sizes)
        self.encoder = MLP([*sizes[:-1], 2 * sizes[-1]], rng=rng)
        draws = (rng or np.random.default_rng(0)).standard_normal((infer_after, sizes[-1]))
        # Each second draw is the opposite of the one before, so that two seldom explore alike.
        draws[1::2] = -draws[: infer_after - 1 : 2]
        self.register_buffer("draws", torch.from_numpy(draws).float())
        self.register_buffer(
            "exploring_episodes", torch.arange(infer_after).float(), persistent=False
        )

    def evidence(self, context: Tensor) -> Tensor:
        """Encode each transition [B, width] as a Gaussian factor over the task's latent vector, in
        the form [precision, precision * mean].
        """
        mean, spread = self.encoder(context).squeeze(0).chunk(2, dim=-1)
        return evidence(mean, softplus(spread).clamp(min=MIN_VARIANCE))

    def infer(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and variance of each task's latent vector z, from its context
        of transitions [tasks, rows, width].
        """
        return posterior(
            self.evidence(context.flatten(0, 1)).unflatten(0, context.shape[:2]).sum(1)
        )

    def inputs(self, state: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        z, ended, _ = state.split(self._state_sizes, dim=1)
        # While episodes explore, z is 0 and this picks a draw. Afterwards it picks none.
        one_hot = (ended == self.exploring_episodes).float()
        return torch.cat([normalizer(obs), z + one_hot @ self.draws], dim=1)

    def after(self, state: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        assert normalizer is not None
        z, ended, summed = state.split(self._state_sizes, dim=1)
        ended = ended + step.done
        summed = summed + self.evidence(context_of(step, normalizer, with_next=self.with_next))
        is_due = (step.done > 0) & (ended >= self.infer_after)
        return torch.cat([torch.where(is_due, posterior(summed)[0], z), ended, summed], dim=1)


def goal_inputs(obs: Tensor, target: Tensor, normalizer: Normalizer, reach: float) -> Tensor:
    """Return a goal-reaching actor's input: the state, and the scaled offset to `target`."""
    return torch.cat([normalizer(obs), (target - obs) / reach], dim=-1)


class GoalSetter(PolicyState):
    """The high-level policy of hierarchical PEARL, which sets target states for a low-level actor.

    Every `interval` steps, its own actor picks a target within `reach` of the present state, given
    the task's latent vector z. The state holds the target's age in steps, the target, and the state
    of the task's inference.
    """

    kind = "goal_setter"
    adapts = True

    def __init__(self, belief: Any, actor: Any, interval: int, reach: float) -> None:
        """Build a high-level policy from a task encoder `belief` and a goal-choosing `actor`.

        Each is a network, or the description from which a policy file rebuilds it.
        """
        belief = belief if isinstance(belief, TaskBelief) else TaskBelief(**belief)
        actor = actor if isinstance(actor, GaussianActor) else GaussianActor(actor)
        super().__init__(
            belief=belief.description, actor=actor.sizes, interval=interval, reach=reach
        )
        self.belief, self.actor, self.interval, self.reach = belief, actor, interval, reach
        self._state_sizes = [1, actor.sizes[-1], belief.size]
        self.size = sum(self._state_sizes)
        self.episodes = belief.episodes

    def inputs(self, state: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        return goal_inputs(obs, self._target(state, obs, normalizer), normalizer, self.reach)

    def after(self, state: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        assert normalizer is not None
        age, _, belief_state = state.split(self._state_sizes, dim=1)
        age = next_age(age, self.interval, step.done)
        target = self._target(state, step.obs, normalizer)
        return torch.cat([age, target, self.belief.after(belief_state, step, normalizer)], dim=1)

    def _target(self, state: Tensor, obs: Tensor, normalizer: Normalizer) -> Tensor:
        """Return the low-level policy's target state, and choose a new one if it has expired."""
        age, target, belief_state = state.split(self._state_sizes, dim=1)
        fresh = obs + self.reach * self.actor(self.belief.inputs(belief_state, obs, normalizer))
        return torch.where(age == 0, fresh, target)
