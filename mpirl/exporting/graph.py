"""A policy as torch modules, on raw observations and actions in the environment's units."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.actions import ActionChoice, ActionScale
from mpirl.envs.spaces import Leaf
from mpirl.nets.policy import Policy
from mpirl.nets.recall import Transition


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

    def inverse(self, action: Tensor) -> Tensor:
        half_range = torch.where(self.half_range > 0, self.half_range, 1)
        return ((action - self.middle) / half_range).clamp(-1, 1).flatten(1).float()


class _Choice(nn.Module):
    """`ActionChoice.to_env`."""

    def __init__(self, actions: ActionChoice) -> None:
        super().__init__()
        self.start = actions.start

    def forward(self, one_hot: Tensor) -> Tensor:
        return one_hot.argmax(dim=-1) + self.start


class _Graph(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        parts = policy.normalizer, policy.actor, policy.recall
        self.normalizer, self.actor, self.recall = copy.deepcopy(parts)
        self.leaves, actions = policy.layout.leaves, policy.actions
        self.to_env = _Scale(actions) if isinstance(actions, ActionScale) else _Choice(actions)
        self.cpu().eval().requires_grad_(False)

    def flat(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.cat([_encode(*pair) for pair in zip(self.leaves, arrays, strict=True)], dim=1)


class PolicyGraph(_Graph):
    """Takes a batch of each array of the observation, in the layout's order; then any memory."""

    def forward(self, *arrays: Tensor) -> Tensor:
        obs = self.flat(arrays[: len(self.leaves)])
        if self.recall is None:
            return self.to_env(self.actor(self.normalizer(obs)))
        return self.to_env(self.actor(self.recall.inputs(arrays[-1], obs, self.normalizer)))


class EncoderGraph(_Graph):
    """`Policy.observe`: from its arguments and the memory, to the next memory."""

    def forward(self, *arrays: Tensor) -> Tensor:
        assert self.recall is not None and isinstance(self.to_env, _Scale)
        count, (done, memory) = len(self.leaves), arrays[-2:]
        obs, next_obs = self.flat(arrays[:count]), self.flat(arrays[count + 2 : -2])
        action, reward = self.to_env.inverse(arrays[count]), arrays[count + 1][:, None]
        step = Transition(obs, action, reward, next_obs, done[:, None].float())
        return self.recall.after(memory, step, self.normalizer)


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
