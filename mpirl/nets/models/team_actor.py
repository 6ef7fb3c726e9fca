"""The policy of a team of robots, each of which acts on its own part of the observation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor


class TeamActor(Actor):
    """An actor made of one actor per robot, whose actions it joins.

    `views` holds, for each robot, the indices of the inputs that it sees. Every robot has an equal
    part of the action.
    """

    kind = "tanh_team"

    def __init__(
        self,
        sizes: Sequence[int],
        rng: np.random.Generator | None = None,
        *,
        views: Sequence[Sequence[int]],
    ) -> None:
        nn.Module.__init__(self)
        self.sizes, self.views = list(sizes), [list(view) for view in views]
        _, *hidden, actions = sizes
        self.members = nn.ModuleList(
            Actor([len(view), *hidden, actions // len(views)], rng) for view in views
        )
        for robot, view in enumerate(views):
            self.register_buffer(f"view_{robot}", torch.tensor(view), persistent=False)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"views": self.views}

    def forward(self, obs: Tensor) -> Tensor:
        actions = [
            member(obs.index_select(1, getattr(self, f"view_{robot}")))
            for robot, member in enumerate(self.members)
        ]
        return torch.cat(actions, dim=1)
