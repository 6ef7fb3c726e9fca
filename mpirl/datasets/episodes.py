"""The in-memory form of a dataset: whole episodes, in the environment's own units."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpirl.envs.actions import ActionChoice, Actions
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.envs.success import SUCCESS_KEYS
from mpirl.errors import UsageError

# The most observation values that are converted to float32 at a time, which bounds the memory.
VALUES_AT_ONCE = 2**22
# The field of `infos` that marks a terminal step whose source did not hold its next observation.
NEXT_MISSING = "next_observation_missing"


def observation_keys(layout: ObservationLayout) -> list[str]:
    """Return the key under which a dataset file stores each array of an observation."""
    keys: list[str] = []
    for leaf in layout.leaves:
        key = ".".join(["observations", *map(str, leaf.path)])
        while key in keys:  # {"a": {"b": ...}} beside {"a.b": ...}
            key += "'"
        keys.append(key)
    return keys


def in_declared_type(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Return the values as `dtype`, or unchanged if that type cannot hold all of them exactly."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        typed = values.astype(dtype)
    return typed if np.array_equal(typed, values) else values


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """A dataset of N steps in E episodes, stored as arrays with the episodes end to end.

    An episode ends at a step that terminates or is truncated. A leaf is one array of an
    observation: a Dict or Tuple space has several.
    """

    layout: ObservationLayout
    action_space: Actions
    observations: Sequence[np.ndarray]  # for each leaf [N + E, ...]: an episode has one more
    actions: np.ndarray  # [N, ...]
    rewards: np.ndarray | None  # [N]; None if they are unknown
    terminations: np.ndarray  # [N]
    truncations: np.ndarray  # [N]
    task_ids: np.ndarray | None = None  # [E]
    infos: Mapping[str, np.ndarray] = field(default_factory=dict)  # each [N]
    env: str | None = None
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    eval_env_kwargs: Mapping[str, Any] = field(default_factory=dict)  # what differs in tests

    def __len__(self) -> int:
        return len(self.terminations)

    @cached_property
    def last(self) -> np.ndarray:
        """For each step, whether it is the last of its episode. Shape [N]."""
        return np.logical_or(self.terminations, self.truncations)

    @cached_property
    def ends(self) -> np.ndarray:
        """For each episode, the index one past its last step. Shape [E]."""
        return np.flatnonzero(self.last) + 1

    @cached_property
    def episode_of(self) -> np.ndarray:
        """For each step, the index of its episode. Shape [N]."""
        return np.cumsum(self.last) - self.last

    def successes(self) -> np.ndarray | None:
        """Return whether each episode ended in success, or None if no step reports success."""
        for key in SUCCESS_KEYS:
            if key in self.infos:
                return self.infos[key][self.last] != 0
        return None

    @property
    def nbytes(self) -> int:
        """The size of all of the dataset's arrays, in bytes."""
        return sum(values.nbytes for values in self.arrays().values())

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the dataset's arrays, under the names that they have in an episode file."""
        arrays = dict(zip(observation_keys(self.layout), self.observations, strict=True))
        for name in ("actions", "rewards", "terminations", "truncations", "task_ids"):
            if getattr(self, name) is not None:
                arrays[name] = getattr(self, name)
        return arrays | {f"infos.{key}": values for key, values in self.infos.items()}

    def flat_obs(self, indices: np.ndarray) -> np.ndarray:
        """Return the observations at these indices as flat float32 vectors, one in each row."""
        pairs = zip(self.layout.leaves, self.observations, strict=True)
        return np.hstack([replace(leaf, path=()).encode(values[indices]) for leaf, values in pairs])

    def transitions(self, steps: np.ndarray) -> dict[str, np.ndarray]:
        """Return the steps at these indices as rows of a replay buffer. Unknown rewards are 0."""
        indices = steps + self.episode_of[steps]  # each earlier episode has one more observation
        rewards = np.zeros(len(steps)) if self.rewards is None else self.rewards[steps]
        return {
            "obs": self.flat_obs(indices),
            "next_obs": self.flat_obs(indices + 1),
            "action": self.action_space.from_env(self.actions[steps]),
            "reward": rewards[:, None].astype(np.float32),
            "terminated": self.terminations[steps, None].astype(np.float32),
        }

    def chunks(self, steps: range) -> Iterator[np.ndarray]:
        """Split a range of steps into arrays of indices that are small enough to read at once."""
        size = max(1, VALUES_AT_ONCE // self.layout.size)
        return (np.arange(first, min(first + size, steps.stop)) for first in steps[::size])

    def first(self, steps: int) -> "Episodes":
        """Return a dataset of the first `steps` steps. A cut episode counts as truncated."""
        steps = min(steps, len(self))
        count = self.episode_of[steps - 1] + 1
        truncations = self.truncations[:steps].copy()
        truncations[-1] |= not self.last[steps - 1]
        return replace(
            self,
            observations=[values[: steps + count] for values in self.observations],
            actions=self.actions[:steps],
            rewards=None if self.rewards is None else self.rewards[:steps],
            terminations=self.terminations[:steps],
            truncations=truncations,
            task_ids=None if self.task_ids is None else self.task_ids[:count],
            infos={key: values[:steps] for key, values in self.infos.items()},
        )

    def checked(self, source: object, first_episode: int = 0) -> "Episodes":
        """Validate the dataset, and return it with its terminations and truncations as bool.

        An error names `source`, the faulty array and the episode, counted from `first_episode`.
        """
        try:
            self._check(first_episode)
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None
        ended = {name: getattr(self, name) != 0 for name in ("terminations", "truncations")}
        return replace(self, **ended)

    def _check(self, first_episode: int) -> None:
        arrays = self.arrays()
        for name, values in arrays.items():
            if values.dtype.kind not in "biuf" or values.ndim == 0:
                raise UsageError(f"{name} must be an array of numbers, not {values.dtype}")
        if len(self) == 0:
            raise UsageError("it holds no steps")
        for name in ("terminations", "truncations"):
            _require_shape(name, arrays[name], (len(self),))
        if not self.last[-1]:
            raise UsageError(f"episode {len(self.ends)} ends with no termination or truncation")
        count = len(self.ends)
        leaves = dict(zip(observation_keys(self.layout), self.layout.leaves, strict=True))
        shapes = {name: (len(self) + count, *leaf.shape) for name, leaf in leaves.items()}
        shapes |= {"actions": (len(self), *self.action_space.shape), "task_ids": (count,)}
        # For the arrays that do not have a row per step: the row at which each episode ends.
        ends = dict.fromkeys(leaves, self.ends + np.arange(1, count + 1))
        ends["task_ids"] = np.arange(1, count + 1)
        for name, values in arrays.items():
            _require_shape(name, values, shapes.get(name, (len(self),)))
            if name.startswith("infos."):
                continue
            action_space = self.action_space if name == "actions" else None
            wrong, fault = _faults(values, leaves.get(name), action_space)
            if wrong.any():
                row = wrong.reshape(len(values), -1).any(axis=1).argmax()
                episode = np.searchsorted(ends.get(name, self.ends), row, side="right")
                raise UsageError(f"{name} holds {fault} in episode {first_episode + episode}")


def _faults(
    values: np.ndarray, leaf: Leaf | None, actions: Actions | None
) -> tuple[np.ndarray, str]:
    """Find the invalid values or rows of a dataset's array. Return their mask and a description.

    `leaf` is given if the array holds observations, and `actions` if it holds actions.
    """
    if isinstance(actions, ActionChoice):
        index = (values - actions.start).reshape(len(values), -1)
        fits = (index >= 0) & (index < actions.counts) & (index % 1 == 0)
        return ~fits, f"a value outside {actions}"
    if leaf and leaf.classes:
        index = values.reshape(len(values), -1) - np.array(leaf.first_class)
        return ~((index >= 0) & (index < leaf.classes)), "a value outside its discrete space"
    if values.dtype.kind != "f":
        return np.zeros(1, bool), ""
    # Each row's extremes, since a copy of all values may not fit in memory.
    rows = values.reshape(len(values), -1)
    largest = np.finfo(np.float32).max
    fits = (rows.min(axis=1, initial=0) >= -largest) & (rows.max(axis=1, initial=0) <= largest)
    return ~fits, "NaN or infinity"


def _require_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise UsageError(f"{name} has the shape {list(values.shape)} in place of {list(shape)}")


def kept_info_keys(infos: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys of `info` that a dataset keeps: those that all of `infos` have.

    A key for success is kept if any has it, since success counts as false where it is absent.
    """
    keys = [key for key in infos[0] if all(key in info for info in infos)]
    reported = [key for key in SUCCESS_KEYS if any(key in info for info in infos)]
    return list(dict.fromkeys(keys + reported))


def join_episodes(parts: Sequence[Episodes]) -> Episodes:
    """Concatenate datasets into one, which has the environment and the spaces of the first."""

    def of_all(name: str) -> Any:
        arrays = [getattr(part, name) for part in parts]
        return None if any(values is None for values in arrays) else np.concatenate(arrays)

    def info_of_all(key: str) -> np.ndarray:
        return np.concatenate([part.infos.get(key, np.zeros(len(part), bool)) for part in parts])

    keys = kept_info_keys([part.infos for part in parts])
    by_leaf = zip(*(part.observations for part in parts), strict=True)
    return replace(
        parts[0],
        observations=[np.concatenate(arrays) for arrays in by_leaf],
        infos={key: info_of_all(key) for key in keys},
        **{
            name: of_all(name)
            for name in ("actions", "rewards", "terminations", "truncations", "task_ids")
        },
    )


def with_last_observations(obs: np.ndarray, next_obs: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Merge the observations before and after each step into T + 1 for each episode of T steps.

    `last` marks the steps that end an episode.
    """
    obs = obs.astype(np.result_type(obs, next_obs), copy=False)
    return np.insert(obs, np.flatnonzero(last) + 1, next_obs[last], axis=0)
