"""A neural process over transitions (Garnelo et al. 2018), whose latent z stands for the task."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from mpirl.envs.spaces import ObservationLayout
from mpirl.memory import reserve
from mpirl.nets.mlp import MLP
from mpirl.nets.normalizer import Normalizer, RunningMoments
from mpirl.nets.policy_state import ObservationAugmenter, Transition

Aggregation = Literal["mean", "sum", "tanh"]
LOG_VARIANCE_RANGE = (-20.0, 4.0)
MIN_STD = 1e-4


def row_of(step: Transition) -> Tensor:
    """Return transitions as the rows that a neural process models: [s, a, s' - s, r]."""
    return torch.cat([step.obs, step.action, step.next_obs - step.obs, step.reward], dim=-1)


class NeuralProcess(ObservationAugmenter):
    """A neural process that infers the task's latent vector z from an episode's transitions, and
    appends its estimate to the policy's observations.

    It appends the posterior's mean and variance, or with `samples` above 0 so many samples of z.
    Its state holds the episode's number of steps, and then the sum of their encodings.
    """

    kind = "neural_process"
    adapts = True
    draws: Tensor  # stand in for the noise outside training, so that the policy is deterministic

    def __init__(
        self,
        obs_size: int,
        action_size: int,
        hidden: Sequence[int],
        latent_size: int,
        aggregation: Aggregation,
        samples: int,
        rng: np.random.Generator | None = None,
    ) -> None:
        sizes = {"obs_size": obs_size, "action_size": action_size, "latent_size": latent_size}
        super().__init__(**sizes, hidden=list(hidden), aggregation=aggregation, samples=samples)
        self.aggregation, self.samples = aggregation, samples
        self.size = 1 + hidden[-1]
        self.noise_size = samples * latent_size
        appended = samples * latent_size if samples else 2 * latent_size
        self.layout = ObservationLayout.flat(obs_size + appended)
        self.inputs_size = obs_size + action_size  # the part of a row that the decoder is given
        row_size = self.inputs_size + obs_size + 1
        self.moments = RunningMoments(row_size)
        self.encoder = MLP([row_size, *hidden, hidden[-1]], rng=rng)
        self.head = MLP([hidden[-1], *hidden, 2 * latent_size], rng=rng)
        self.decoder = MLP([latent_size + self.inputs_size, *hidden, obs_size + 1], rng=rng)
        reserve(12 * self.noise_size, "the samples of z", "lower --latent_samples")
        draws = rng.standard_normal(self.noise_size) if rng else np.zeros(self.noise_size)
        self.register_buffer("draws", torch.from_numpy(draws).float()[None])

    def standardized(self, rows: Tensor) -> Tensor:
        """Standardize concatenated transitions by the training data's mean and deviation."""
        scale = self.moments.variance.sqrt().float().clamp(min=MIN_STD)
        return (rows - self.moments.mean.float()) / scale

    def infer(self, context: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and variance of each task's latent vector z, given a context of
        its transitions.

        `context` holds standardized rows [tasks, N, width]. `mask` [tasks, N, 1] is 1 for the rows
        that count.
        """
        encoded = self.encoder(context.flatten(0, 1)).view(*context.shape[:2], -1)
        return self.posterior(torch.cat([mask.sum(dim=1), (encoded * mask).sum(dim=1)], dim=1))

    def posterior(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the posterior mean and variance of the task's latent vector z, given the count and
        the sum of the encoded transitions.
        """
        count, total = state[:, :1], state[:, 1:]
        if self.aggregation == "mean":
            aggregate = total / count.clamp(min=1)
        elif self.aggregation == "tanh":
            aggregate = total.tanh()
        else:
            aggregate = total
        mean, log_variance = self.head(aggregate).squeeze(0).chunk(2, dim=1)
        return mean, log_variance.clamp(*LOG_VARIANCE_RANGE).exp()

    def errors(self, z: Tensor, rows: Tensor) -> Tensor:
        """Return the decoder's errors in predicting each transition's change of state and reward,
        given each task's latent vector z.

        `rows` are standardized, [tasks, N, width]. The result is [tasks, N, obs_size + 1].
        """
        given = z[:, None].expand(-1, rows.shape[1], -1), rows[..., : self.inputs_size]
        predicted = self.decoder(torch.cat(given, dim=-1).flatten(0, 1))
        return predicted.view(*rows.shape[:2], -1) - rows[..., self.inputs_size :]

    def augmented(self, state: Tensor, obs: Tensor, noise: Tensor | None = None) -> Tensor:
        mean, variance = self.posterior(state)
        if not self.samples:
            return torch.cat([obs, mean, variance], dim=1)
        spread = variance.sqrt().repeat(1, self.samples) * (self.draws if noise is None else noise)
        return torch.cat([obs, mean.repeat(1, self.samples) + spread], dim=1)

    def after(self, state: Tensor, step: Transition, normalizer: Normalizer | None) -> Tensor:
        encoded = self.encoder(self.standardized(row_of(step))).squeeze(0)
        return (state + torch.cat([torch.ones_like(step.done), encoded], dim=1)) * (1 - step.done)
