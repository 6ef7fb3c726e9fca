"""Turns flat observations into the networks' inputs, by statistics pooled over all workers."""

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
_LEAST_RELATIVE_STD = 1e-6  # of a value's size; what varies less than that is float32's rounding
_IGNORED = 2.0**80  # the scale of a value that has never varied, so no weight was trained on it


class RunningMoments(nn.Module):
    """The running mean and variance, in float64, of all rows that any rank has added."""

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
        """Update the running mean and variance from each rank's new rows [N, size]. Collective."""
        with np.errstate(invalid="ignore"):  # no rank may have a row
            mean, std, count = mpi_moments(rows, comm=world)
        if count:
            self.merge(mean, std, count)

    def merge(self, their_mean: np.ndarray, their_std: np.ndarray, count: int) -> None:
        """Merge the mean and std of `count` more rows into the running ones (Chan et al. 1979)."""
        mean, std = (torch.as_tensor(x, device=self.mean.device) for x in (their_mean, their_std))
        fraction = 1 / self.count.add_(count).item() * count
        shift = mean - self.mean
        self.mean.add_(fraction * shift)
        self.variance.lerp_(std.square(), fraction).add_(fraction * (1 - fraction) * shift.square())

    def root_mean_square(self) -> float:
        """Return the root mean square of all values so far, or 1 as long as all of them were 0."""
        return (self.variance + self.mean.square()).mean().sqrt().item() or 1.0


@dataclass(frozen=True)
class InputRules:
    """The settings for normalizing and clipping observations, as a policy file holds them."""

    normalize_observations: bool
    norm_eps: float | None
    norm_clip: float
    clip_obs: float | None
    relative_goals: bool
    observe_achieved_goal: bool
    goal_quaternion: int | None = None

    @classmethod
    def of(cls, settings: object) -> "InputRules":
        """Take the options of observation normalization from a run's settings."""
        return cls(*(getattr(settings, rule.name) for rule in fields(cls)))

    @property
    def relative_quaternion(self) -> int | None:
        """The index in a goal of the quaternion that is made relative, if there is one."""
        return self.goal_quaternion if self.relative_goals else None


class Normalizer(nn.Module):
    """The module that turns raw flat observations into the inputs of the networks.

    As its `rules` say, it drops the achieved goal or makes the desired goal relative, clips the
    raw values, standardizes them by running statistics, and clips the result. An action mask
    stays as it is. Values with the same number in `groups`, such as the pixels of one colour, are
    standardized by their common statistics.
    """

    shift: Tensor
    scale: Tensor

    def __init__(
        self, layout: ObservationLayout, rules: InputRules, groups: np.ndarray | None = None
    ) -> None:
        super().__init__()
        self.layout, self.rules = layout, rules
        self.size = layout.size if rules.observe_achieved_goal else layout.size - layout.goal_size
        self._groups = None if groups is None else groups[: self.size]
        self.moments = RunningMoments(self.size)
        self.register_buffer("shift", torch.zeros(self.size))
        self.register_buffer("scale", torch.ones(self.size))

    def describe(self) -> dict[str, Any]:
        """Return the settings of observation normalization as plain data, for a policy file."""
        described = asdict(self.rules)
        if self.rules.relative_quaternion is None:  # so that earlier releases can read the file
            del described["goal_quaternion"]
        return described

    def forward(self, obs: Tensor) -> Tensor:
        """Normalize raw observations [..., layout.size] into network inputs [..., size]."""
        inputs = self._arrange(obs)
        if not self.rules.normalize_observations:
            return inputs
        limit = self.rules.norm_clip
        return (inputs - self.shift).div_(self.scale).clamp_(-limit, limit)

    def add(self, obs: np.ndarray, world: World) -> None:
        """Update the running mean and std from each rank's new raw observations. Collective."""
        if self.rules.normalize_observations:
            self.merge(*mpi_moments(self.arranged(obs), comm=world))

    def arranged(self, obs: np.ndarray) -> np.ndarray:
        """Return observations with their goals rearranged and clipped, but not standardized."""
        return self._arrange(torch.from_numpy(obs)).numpy()

    def merge(self, mean: np.ndarray, std: np.ndarray, count: int) -> None:
        """Update the normalization from the mean and std of `count` further observations.

        Those must be in the form that `arranged` returns.
        """
        if self.rules.normalize_observations and count:
            self.moments.merge(*self._pooled(mean, std), count)
            self.shift.copy_(self.moments.mean)
            self.scale.copy_(self._scale_of_moments())
            if self.layout.mask is not None:
                self.shift[self.layout.mask], self.scale[self.layout.mask] = 0, 1

    def _pooled(self, mean: np.ndarray, std: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Replace each value's mean and standard deviation by those of its whole group."""
        groups = self._groups
        if groups is None:
            return mean, std
        sizes = np.bincount(groups)[groups]
        common = np.bincount(groups, mean)[groups] / sizes
        return common, np.sqrt(np.bincount(groups, std**2 + (mean - common) ** 2)[groups] / sizes)

    def blinded(self, obs: np.ndarray) -> np.ndarray:
        """Return raw observations [B, size] with zeros for all but the action mask."""
        blank = np.zeros_like(obs)
        if self.layout.mask is not None:
            blank[:, self.layout.mask] = obs[:, self.layout.mask]
        return blank

    @property
    def is_blank(self) -> bool:
        """Whether observations are to be standardized, but none has been added yet."""
        return self.rules.normalize_observations and not self.moments.count.item()

    @property
    def spread(self) -> Tensor:
        """The standard deviation by which each input is divided, or 0 if it has never varied."""
        return torch.where(self.scale == _IGNORED, 0.0, self.scale)

    def statistics(self) -> dict[str, float]:
        """Return the average mean and std of observations and of goals, under baselines' keys."""
        split = self.size - self.layout.goal_size
        parts = {"stats_o": slice(0, split), "stats_g": slice(split, self.size)}
        return {
            f"{name}/{statistic}": values[part].mean().item()
            for name, part in parts.items()
            for statistic, values in (("mean", self.shift), ("std", self.spread))
            if part.start < part.stop
        }

    def _scale_of_moments(self) -> Tensor:
        std, size = self.moments.variance.sqrt(), self.moments.mean.abs()
        if self.rules.norm_eps is not None:
            return std.clamp(min=self.rules.norm_eps)
        has_varied = std > 1e-12 * size  # more than the rounding of the mean
        return torch.where(has_varied, std.maximum(_LEAST_RELATIVE_STD * size), _IGNORED)

    def _arrange(self, obs: Tensor) -> Tensor:
        """Prepare raw observations for standardizing, as far as the settings ask for it.

        It drops the achieved goal, makes the desired goal relative, and clips.
        """
        layout, rules = self.layout, self.rules
        if rules.relative_goals or self.size < layout.size:
            goal = obs[..., layout.desired]
            if rules.relative_goals:
                goal = _relative(goal, obs[..., layout.achieved], rules.goal_quaternion)
            obs = torch.cat([obs[..., : self.size - layout.goal_size], goal], dim=-1)
        return obs if rules.clip_obs is None else obs.clamp(-rules.clip_obs, rules.clip_obs)


def _relative(desired: Tensor, achieved: Tensor, quaternion: int | None) -> Tensor:
    """Return the desired minus the achieved goal, but for a quaternion the rotation between them.

    That rotation is the product d a*. It keeps its sign, since some tasks tell q from -q. If the
    quaternion's scalar comes last, the result is the same rotation in the object's own frame.
    """
    difference = desired - achieved
    if quaternion is None:
        return difference
    end = quaternion + 4
    dw, dx, dy, dz = desired[..., quaternion:end].split(1, dim=-1)
    aw, ax, ay, az = achieved[..., quaternion:end].split(1, dim=-1)
    rotation = (
        dw * aw + dx * ax + dy * ay + dz * az,
        dx * aw - dw * ax + dz * ay - dy * az,
        dy * aw - dw * ay + dx * az - dz * ax,
        dz * aw - dw * az + dy * ax - dx * ay,
    )
    return torch.cat([difference[..., :quaternion], *rotation, difference[..., end:]], dim=-1)
