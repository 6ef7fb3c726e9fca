"""DQN's network, which gives a value for each discrete action."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mpirl.nets.choices import DiscreteActor


class QNetwork(DiscreteActor):
    """A network of the values of discrete actions. Called, it returns the best action, one-hot.

    With `dueling`, it computes Q = V + A - mean A from a state value V and advantages A (Wang et
    al. 2016).
    """

    kind = "q"

    def __init__(
        self,
        sizes: Sequence[int],
        rng: np.random.Generator | None = None,
        *,
        dueling: bool,
        mask_start: int | None = None,
    ) -> None:
        *others, actions = sizes
        outputs = actions + 1 if dueling else actions
        super().__init__([*others, outputs], rng, counts=[actions], mask_start=mask_start)
        self.sizes = list(sizes)
        self.dueling = dueling

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"dueling": self.dueling}

    def values(self, obs: Tensor) -> Tensor:
        """Return the value of each action, shape [B, actions]. A forbidden one has -1e9."""
        values = self.mlp(obs).squeeze(0)
        if self.dueling:
            value, advantages = values.split([1, self.sizes[-1]], dim=-1)
            values = value + advantages - advantages.sum(dim=-1, keepdim=True) / self.sizes[-1]
        return self.masked(values, obs)

    def forward(self, obs: Tensor) -> Tensor:
        return self.best(self.values(obs))
