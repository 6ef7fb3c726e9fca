"""One network that acts for every agent of a team, each on its own observation."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class PerAgent(nn.Module):
    """A network whose weights all agents share. It gets an agent's view and its number, one-hot.

    `views` holds, for each agent, the indices of the inputs that it sees. The agents' outputs are
    joined in that order.
    """

    indices: Tensor
    numbers: Tensor

    def __init__(self, network: nn.Module, views: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.network, self.views = network, [list(view) for view in views]
        self.register_buffer("indices", torch.tensor(self.views).flatten(), persistent=False)
        self.register_buffer("numbers", torch.eye(len(views)), persistent=False)

    def forward(self, obs: Tensor) -> Tensor:
        """Return the outputs of all agents, [1, B, agents * outputs]."""
        rows, agents = obs.shape[0], len(self.views)
        seen = obs.index_select(1, self.indices).view(rows, agents, len(self.views[0]))
        inputs = torch.cat([seen, self.numbers.expand(rows, -1, -1)], dim=2)
        return self.network(inputs.flatten(0, 1)).reshape(1, rows, -1)
