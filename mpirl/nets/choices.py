"""What the actors for discrete actions have in common: one-hot choices, in parts, under a mask."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpirl.nets.actor_critic import Actor

# The logit or the value of a forbidden action. It is finite, so that 0 times it is 0.
FORBIDDEN = -1e9


class DiscreteActor(Actor):
    """The base of actors that give a score to each discrete choice, and take the highest.

    `counts` holds the number of choices in each part of an action, if it has several. `mask_start`
    is the position among the inputs of the mask of allowed choices, if there is one.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        rng: np.random.Generator | None = None,
        *,
        counts: Sequence[int] | None = None,
        mask_start: int | None = None,
    ) -> None:
        super().__init__(sizes, rng)
        self.counts = list(counts or sizes[-1:])
        self.mask_start = mask_start

    def describe(self) -> dict[str, Any]:
        description = super().describe() | ({"counts": self.counts} if self.counts[1:] else {})
        return description | ({} if self.mask_start is None else {"mask_start": self.mask_start})

    def allowed(self, obs: Tensor) -> Tensor:
        """Tell which choices [B, choices] are allowed, from raw or normalized observations."""
        if self.mask_start is None:
            return obs.new_ones(obs.shape[0], sum(self.counts), dtype=torch.bool)
        return obs[:, self.mask_start : self.mask_start + sum(self.counts)] > 0

    def masked(self, scores: Tensor, obs: Tensor) -> Tensor:
        """Return `scores` [B, choices], with `FORBIDDEN` for those that the mask rules out."""
        if self.mask_start is None:
            return scores
        return torch.where(self.allowed(obs), scores, FORBIDDEN)

    def best(self, scores: Tensor) -> Tensor:
        """Return one-hot rows [B, choices] that mark the highest of `scores` in each part."""
        one_hots = [
            part.argmax(dim=-1, keepdim=True) == torch.arange(part.shape[-1], device=part.device)
            for part in scores.split(self.counts, dim=-1)
        ]
        return (torch.cat(one_hots, dim=-1) if one_hots[1:] else one_hots[0]).float()
