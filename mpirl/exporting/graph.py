"""A policy as one torch module, from raw observations to actions in the environment's units."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.actions import ActionChoice, ActionScale
from mpirl.envs.spaces import Leaf
from mpirl.nets.policy import Policy


def input_name(leaf: Leaf) -> str:
    return ".".join(map(str, leaf.path)) or "observation"


def output_name(leaves: tuple[Leaf, ...]) -> str:
    return "next_action" if "action" in map(input_name, leaves) else "action"


class _Scale(nn.Module):
    """`ActionScale.to_env`."""

    low: Tensor
    high: Tensor
    middle: Tensor
    half_range: Tensor

    def __init__(self, actions: ActionScale) -> None:
        super().__init__()
        low, high = actions.low, actions.high
        half_range = (high.astype(float) - low) / 2
        scale = {"low": low, "high": high, "middle": low + half_range, "half_range": half_range}
        for name, values in scale.items():
            self.register_buffer(name, torch.from_numpy(np.array(values, dtype=low.dtype)))

    def forward(self, unit: Tensor) -> Tensor:
        unit = unit.reshape(unit.shape[0], *self.low.shape).to(self.low.dtype)
        return (self.middle + self.half_range * unit).maximum(self.low).minimum(self.high)


class _Choice(nn.Module):
    """`ActionChoice.to_env`."""

    def __init__(self, actions: ActionChoice) -> None:
        super().__init__()
        self.start = actions.start

    def forward(self, one_hot: Tensor) -> Tensor:
        return one_hot.argmax(dim=-1) + self.start


class PolicyGraph(nn.Module):
    """Takes a batch of each array of the observation, in the layout's order."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.normalizer, self.actor = copy.deepcopy((policy.normalizer, policy.actor))
        actions = policy.actions
        self.to_env = _Scale(actions) if isinstance(actions, ActionScale) else _Choice(actions)
        self.cpu().eval().requires_grad_(False)

    def forward(self, *arrays: Tensor) -> Tensor:
        leaves = self.normalizer.layout.leaves
        obs = torch.cat([_encode(*pair) for pair in zip(leaves, arrays, strict=True)], dim=1)
        return self.to_env(self.actor(self.normalizer(obs)))


def _encode(leaf: Leaf, array: Tensor) -> Tensor:
    """`Leaf.encode`, in operations that can be exported."""
    values = array.float().reshape(array.shape[0], -1)
    if not leaf.classes:
        return values
    one_hots = [
        values[:, i, None] == torch.arange(first, first + count, dtype=torch.float32)
        for i, (first, count) in enumerate(zip(leaf.first_class, leaf.classes, strict=True))
    ]
    return torch.cat(one_hots, dim=1).float()
