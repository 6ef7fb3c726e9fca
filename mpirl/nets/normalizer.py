"""From flat observations to what the networks see, by statistics pooled over all workers."""

from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.envs.spaces import ObservationLayout
from mpirl.memory import reserve
from mpirl.mpi import mpi_moments
from mpirl.mpi.world import World

_BYTES_PER_VALUE = 24  # a mean and a variance in float64, and a normalizer's shift and scale


class RunningMoments(nn.Module):
    """Mean and variance, in float64, of every row that any rank has added."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        reserve(_BYTES_PER_VALUE * size, f"the statistics of {size:,} inputs")
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))

    def add(self, rows: np.ndarray, world: World) -> None:
        """Merge in each rank's new rows. Collective."""
        self.merge(*mpi_moments(rows, comm=world))

    def merge(self, their_mean: np.ndarray, their_std: np.ndarray, count: int) -> None:
        """Chan et al. 1979."""
        mean, std = (torch.as_tensor(x, device=self.mean.device) for x in (their_mean, their_std))
        self.count += count
        share, shift = count / self.count, mean - self.mean
        self.mean += share * shift
        self.variance.lerp_(std.square(), share).add_(share * (1 - share) * shift.square())

    def root_mean_square(self) -> float:
        """Over all values. It is 1 until there is a value other than 0."""
        return (self.variance + self.mean.square()).mean().sqrt().item() or 1.0


@dataclass(frozen=True)
class InputRules:
    """The settings of the same names. A policy file holds them."""

    normalize_observations: bool
    norm_eps: float
    norm_clip: float
    clip_obs: float | None
    relative_goals: bool
    observe_achieved_goal: bool

    @classmethod
    def of(cls, settings: object) -> "InputRules":
        return cls(*(getattr(settings, rule.name) for rule in fields(cls)))


class Normalizer(nn.Module):
    """Arranges the goals, clips, standardizes and clips again."""

    shift: Tensor
    scale: Tensor

    def __init__(self, layout: ObservationLayout, rules: InputRules) -> None:
        super().__init__()
        self.layout, self.rules = layout, rules
        self.size = layout.size - (0 if rules.observe_achieved_goal else layout.goal_size)
        self.moments = RunningMoments(self.size)
        self.register_buffer("shift", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))

    def describe(self) -> dict[str, Any]:
        return asdict(self.rules)

    def forward(self, obs: Tensor) -> Tensor:
        """[..., layout.size] to [..., size]."""
        inputs = self._arrange(obs)
        if not self.rules.normalize_observations:
            return inputs
        limit = self.rules.norm_clip
        return (inputs - self.shift).div_(self.scale).clamp_(-limit, limit)

    def add(self, obs: np.ndarray, world: World) -> None:
        """Learn from each rank's new observations. Collective."""
        if self.rules.normalize_observations:
            self.merge(*mpi_moments(self.arranged(obs), comm=world))

    def arranged(self, obs: np.ndarray) -> np.ndarray:
        """What the statistics are of."""
        return self._arrange(torch.from_numpy(obs)).numpy()

    def merge(self, mean: np.ndarray, std: np.ndarray, count: int) -> None:
        if self.rules.normalize_observations:
            self.moments.merge(mean, std, count)
            self.shift.copy_(self.moments.mean)
            self.scale.copy_(self.moments.variance.sqrt().clamp(min=self.rules.norm_eps))

    def statistics(self) -> dict[str, float]:
        """Averages over the observation's values and the goal's, under baselines' keys."""
        split = self.size - self.layout.goal_size
        parts = {"stats_o": slice(0, split), "stats_g": slice(split, self.size)}
        return {
            f"{name}/{statistic}": values[part].mean().item()
            for name, part in parts.items()
            for statistic, values in (("mean", self.shift), ("std", self.scale))
            if part.start < part.stop
        }

    def _arrange(self, obs: Tensor) -> Tensor:
        layout, rules = self.layout, self.rules
        if rules.relative_goals or self.size < layout.size:
            goal = obs[..., layout.desired]
            if rules.relative_goals:
                goal = goal - obs[..., layout.achieved]
            obs = torch.cat([obs[..., : self.size - layout.goal_size], goal], dim=-1)
        return obs if rules.clip_obs is None else obs.clamp(-rules.clip_obs, rules.clip_obs)
