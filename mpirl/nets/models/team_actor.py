"""One actor for each robot, which sees only its own part of the observation, and the goal."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.nets.actor_critic import Actor


class TeamActor(Actor):
    """`views` holds each member's places in the inputs. They share the actions equally."""

    kind = "tanh_team"

    def __init__(
        self, sizes: Sequence[int], rng: np.random.Generator | None = None, *, views: Any
    ) -> None:
        nn.Module.__init__(self)
        self.sizes, self.views = list(sizes), [list(view) for view in views]
        _, *hidden, actions = sizes
        self.members = nn.ModuleList(
            Actor([len(view), *hidden, actions // len(views)], rng) for view in views
        )
        for member, view in zip(self.members, views, strict=True):
            member.register_buffer("places", torch.tensor(view), persistent=False)

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"views": self.views}

    def forward(self, obs: Tensor) -> Tensor:
        members: Any = self.members
        return torch.cat([member(obs.index_select(1, member.places)) for member in members], dim=1)
