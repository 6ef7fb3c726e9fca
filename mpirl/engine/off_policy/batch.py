"""The batch that an off-policy learner's `update` gets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mpirl.accel.recording import branch_on, record_call
from mpirl.engine.learner import BaseBatch
from mpirl.rollout.exploration import Rngs


@dataclass(frozen=True)
class Batch(BaseBatch):
    """A training batch of transitions from a rank's replay buffers, with normalized observations.

    With `--n_step`, `reward` is the discounted sum over up to n steps, and `next_obs` and
    `terminated` are those of the last of them. `bootstrap` takes that into account.
    """

    obs: Tensor  # [B, inputs]
    action: Tensor  # [B, actions], in [-1, 1] or one-hot
    reward: Tensor  # [B], or [rewards, B] where each reward has a critic
    next_obs: Tensor  # [B, inputs]
    terminated: Tensor  # [B], bool; false at a time limit, which does not end the task
    rngs: Rngs = ()  # of the workers, each of which gave an equal part of the rows, in this order
    # What a reward of 1 has become through --reward_scale and --normalize_rewards.
    reward_unit: Tensor = field(default_factory=lambda: torch.ones(()))
    # With `sparse_rewards`, the c for which each reward of the environment is 0 or -c.
    step_cost: Tensor = field(default_factory=lambda: torch.ones(()))

    # With demonstrations.
    demo: Tensor | None = None  # [B], 1 for a demonstration and else 0
    # With prioritized replay.
    weight: Tensor | None = None  # [B], the importance weights that undo its bias
    report_errors: Callable[[Tensor], None] | None = None  # sets the rows' priorities from [B]
    # With n-step returns over k <= n steps.
    discount: Tensor | None = None  # [B], gamma^(k-1)
    one_step: "Batch | None" = None  # the same rows with their 1-step returns
    # On the learner's request: see `SampleContents`.
    between_obs: Tensor | None = None  # [B, n - 1, inputs], the states that the k steps pass
    between_discount: Tensor | None = None  # [B, n - 1]: gamma^i for the i-th, and 0 from the k-th
    served_obs: Tensor | None = None  # `obs`, with a goal that `action` was for or led up to
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # from `Learner.prepare`

    @property
    def sparse_rewards(self) -> bool:
        """Whether every reward so far, on any rank, was 0 or -1, after any normalization."""
        return branch_on(lambda batch: batch.facts.sparse_rewards, self)

    def bootstrap(self, next_value: Tensor, gamma: float) -> Tensor:
        """Return the target r + gamma (1 - terminated) next_value.

        `next_value` is shaped like `reward`, or has one more axis, as the quantiles [B, K] have.
        """
        shape = next_value.shape
        if shape[:-1] == self.reward.shape and shape[-1] > 1:
            return self._bootstrap(next_value.movedim(-1, 0), gamma).movedim(0, -1)
        if shape != self.reward.shape:
            raise ValueError(f"next_value has shape {tuple(shape)}, not [B] or [B, outputs]")
        return self._bootstrap(next_value, gamma)

    def next_weight(self, gamma: float) -> Tensor:
        """Return the factor [B] that `bootstrap` puts on the next value: gamma (1 - terminated)."""
        discount = torch.ones_like(self.reward) if self.discount is None else self.discount
        return gamma * discount.masked_fill(self.terminated, 0.0)

    def _bootstrap(self, next_value: Tensor, gamma: float) -> Tensor:
        if self.discount is not None:
            next_value = next_value * self.discount
        return self.reward + gamma * next_value.masked_fill(self.terminated, 0.0)

    def mean(self, losses: Tensor) -> Tensor:
        """Average per-sample losses [B] over the batch, with prioritized replay's weights if any.

        For losses [critics, B], it returns the sum of the critics' means.
        """
        return (losses if self.weight is None else losses * self.weight).sum() / len(self.obs)

    def mean_loss(self, error: Tensor, loss: Callable[[Tensor], Tensor] = torch.square) -> Tensor:
        """Return the `mean` of the `loss` of TD errors, which are [B] or [critics, B].

        Under prioritized replay, an update's first call also sets the priorities of the rows.
        """
        if self.report_errors is not None:
            sizes = error.detach().abs().view(-1, len(self.obs))
            record_call(self.report_errors, sizes.sum(dim=0) / len(sizes))
        return self.mean(loss(error))

    def noise(self, like: Tensor | None = None) -> Tensor:
        """Return fresh standard normal noise, shaped like `action` or like `like`.

        Each row comes from its worker's generator, so it does not depend on the number of ranks.
        """
        noise = torch.empty((self.action if like is None else like).shape, dtype=torch.float32)
        record_call(_fill_with_noise, self.rngs, np.split(noise.numpy(), len(self.rngs)))
        return noise.to(self.action.device)


def _fill_with_noise(rngs: Rngs, parts: list[np.ndarray]) -> None:
    for rng, part in zip(rngs, parts, strict=True):
        rng.standard_normal(dtype=np.float32, out=part)
