"""Torch modules that compute a policy from raw observations to the environment's actions."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.actions import ActionChoice, ActionScale
from mpirl.envs.spaces import Leaf
from mpirl.nets.policy_state import Transition
from mpirl.policy.policy import Policy


class _ContinuousToEnv(nn.Module):
    """Scales actions from [-1, 1] to the environment's bounds, as `ActionScale.to_env` does."""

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
        """Scale the environment's actions back to flat ones within [-1, 1]."""
        half_range = torch.where(self.half_range > 0, self.half_range, 1)
        return ((action - self.middle) / half_range).clamp(-1, 1).flatten(1).float()


class _DiscreteToEnv(nn.Module):
    """Turns one-hot actions into the environment's integers, as `ActionChoice.to_env` does."""

    start: Tensor

    def __init__(self, actions: ActionChoice) -> None:
        super().__init__()
        self.counts, self.shape = list(actions.counts), actions.shape
        self.register_buffer("start", torch.tensor(np.ravel(actions.start)))

    def forward(self, one_hot: Tensor) -> Tensor:
        chosen = torch.stack([part.argmax(dim=1) for part in one_hot.split(self.counts, 1)], dim=1)
        return (chosen + self.start).reshape(one_hot.shape[0], *self.shape)

    def inverse(self, action: Tensor) -> Tensor:
        """Turn the environment's integers back into flat, one-hot actions."""
        chosen = action.reshape(action.shape[0], -1) - self.start
        parts = [chosen[:, i, None] == torch.arange(count) for i, count in enumerate(self.counts)]
        return torch.cat(parts, dim=1).float()


class _PolicyCopy(nn.Module):
    """The base of the exported graphs: a frozen copy of a policy's networks, on the CPU."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        parts = policy.normalizer, policy.actor, policy.policy_state
        self.normalizer, self.actor, self.policy_state = copy.deepcopy(parts)
        self.leaves = policy.layout.leaves
        actions = policy.actions
        self.to_env = (
            _ContinuousToEnv(actions)
            if isinstance(actions, ActionScale)
            else _DiscreteToEnv(actions)
        )
        self.cpu().eval().requires_grad_(False)

    def flat(self, arrays: Sequence[Tensor]) -> Tensor:
        """Join a batch of each array of the observation into flat observations [B, size]."""
        return torch.cat([_encode(*pair) for pair in zip(self.leaves, arrays, strict=True)], dim=1)


class PolicyGraph(_PolicyCopy):
    """A module to export, which maps raw observations to actions in the environment's units.

    It takes a batch of each array of the observation, in the layout's order, and then the memory if
    the policy has one.
    """

    def forward(self, *arrays: Tensor) -> Tensor:
        obs = self.flat(arrays[: len(self.leaves)])
        if self.policy_state is None:
            return self.to_env(self.actor(self.normalizer(obs)))
        return self.to_env(self.actor(self.policy_state.inputs(arrays[-1], obs, self.normalizer)))


class EncoderGraph(_PolicyCopy):
    """A module to export, which updates a stateful policy's memory from one transition.

    It takes the arguments of `Policy.observe` and the memory, and returns the next memory.
    """

    def forward(self, *arrays: Tensor) -> Tensor:
        assert self.policy_state is not None
        count = len(self.leaves)
        obs = self.flat(arrays[:count])
        action = self.to_env.inverse(arrays[count])
        reward = arrays[count + 1][:, None]
        next_obs = self.flat(arrays[count + 2 : -2])
        done, memory = arrays[-2:]
        step = Transition(obs, action, reward, next_obs, done[:, None].float())
        return self.policy_state.after(memory, step, self.normalizer)


def _encode(leaf: Leaf, array: Tensor) -> Tensor:
    """Flatten one array of the observation as `Leaf.encode` does, in operations that export."""
    values = (array[:, -1] if leaf.newest_frame else array).reshape(array.shape[0], -1)
    if leaf.origin:
        values = values.double() - torch.tensor(leaf.origin, dtype=torch.float64)
    values = values.float()
    if not leaf.classes:
        return values
    one_hots = [
        values[:, i, None] == torch.arange(first, first + count, dtype=torch.float32)
        for i, (first, count) in enumerate(zip(leaf.first_class, leaf.classes, strict=True))
    ]
    return torch.cat(one_hots, dim=1).float()
