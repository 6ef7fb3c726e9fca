"""A dataset in memory: whole episodes, in the environment's own observations and actions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpirl.envs.actions import ActionChoice, Actions
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.envs.success import SUCCESS_KEYS
from mpirl.errors import UsageError

VALUES_AT_ONCE = 2**22  # of observations, when they are turned into float32
# The field of `infos` that marks a terminal step whose source did not hold its next observation.
NEXT_MISSING = "next_observation_missing"


def observation_keys(layout: ObservationLayout) -> list[str]:
    """The name that each array of an observation has in an episode file."""
    keys: list[str] = []
    for leaf in layout.leaves:
        key = ".".join(["observations", *map(str, leaf.path)])
        while key in keys:  # {"a": {"b": ...}} beside {"a.b": ...}
            key += "'"
        keys.append(key)
    return keys


def in_declared_type(values: np.ndarray, dtype: Any) -> np.ndarray:
    """The values in the type of their space, unless that would change one of them."""
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        typed = values.astype(dtype)
    return typed if np.array_equal(typed, values) else values


@dataclass(frozen=True, kw_only=True)
class Episodes:
    """N steps in E episodes. An episode ends where a step terminates or is truncated."""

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
        return np.logical_or(self.terminations, self.truncations)

    @cached_property
    def ends(self) -> np.ndarray:
        """For each episode, one past its last step."""
        return np.flatnonzero(self.last) + 1

    @cached_property
    def episode_of(self) -> np.ndarray:
        return np.cumsum(self.last) - self.last

    def successes(self) -> np.ndarray | None:
        """Whether each episode succeeded, or None if no step reports success."""
        for key in SUCCESS_KEYS:
            if key in self.infos:
                return self.infos[key][self.last] != 0
        return None

    @property
    def nbytes(self) -> int:
        return sum(values.nbytes for values in self.arrays().values())

    def arrays(self) -> dict[str, np.ndarray]:
        """By the names that they have in the file."""
        arrays = dict(zip(observation_keys(self.layout), self.observations, strict=True))
        for name in ("actions", "rewards", "terminations", "truncations", "task_ids"):
            if getattr(self, name) is not None:
                arrays[name] = getattr(self, name)
        return arrays | {f"infos.{key}": values for key, values in self.infos.items()}

    def flat_obs(self, places: np.ndarray) -> np.ndarray:
        pairs = zip(self.layout.leaves, self.observations, strict=True)
        return np.hstack([replace(leaf, path=()).encode(values[places]) for leaf, values in pairs])

    def transitions(self, steps: np.ndarray) -> dict[str, np.ndarray]:
        """These steps as a buffer's rows. Unknown rewards read as 0."""
        places = steps + self.episode_of[steps]
        rewards = np.zeros(len(steps)) if self.rewards is None else self.rewards[steps]
        return {
            "obs": self.flat_obs(places),
            "next_obs": self.flat_obs(places + 1),
            "action": self.action_space.from_env(self.actions[steps]),
            "reward": rewards[:, None].astype(np.float32),
            "terminated": self.terminations[steps, None].astype(np.float32),
        }

    def chunks(self, steps: range) -> Iterator[np.ndarray]:
        size = max(1, VALUES_AT_ONCE // self.layout.size)
        return (np.arange(first, min(first + size, steps.stop)) for first in steps[::size])

    def first(self, steps: int) -> "Episodes":
        """An episode that this cuts short counts as truncated."""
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
        """The dataset with its ends as bool, or an error that names the field and the episode."""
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
        ends = dict.fromkeys(leaves, self.ends + np.arange(1, count + 1))
        ends["task_ids"] = np.arange(1, count + 1)
        for name, values in arrays.items():
            _require_shape(name, values, shapes.get(name, (len(self),)))
            if name.startswith("infos."):
                continue
            wrong, fault = _faults(
                values, leaves.get(name), name == "actions" and self.action_space
            )
            if wrong.any():
                row = wrong.reshape(len(values), -1).any(axis=1).argmax()
                episode = np.searchsorted(ends.get(name, self.ends), row, side="right")
                raise UsageError(f"{name} holds {fault} in episode {first_episode + episode}")


def _faults(values: np.ndarray, leaf: Leaf | None, actions: object) -> tuple[np.ndarray, str]:
    if isinstance(actions, ActionChoice):
        return ~np.isin(values, actions.start + np.arange(actions.size)), f"other than {actions}"
    if leaf and leaf.classes:
        index = values.reshape(len(values), -1) - np.array(leaf.first_class)
        return ~((index >= 0) & (index < leaf.classes)), "a value outside its discrete space"
    if values.dtype.kind != "f":
        return np.zeros(1, bool), ""
    # Each row's extremes, since a copy of all values may not fit in memory.
    rows, largest = values.reshape(len(values), -1), np.finfo(np.float32).max
    fits = (rows.min(axis=1, initial=0) >= -largest) & (rows.max(axis=1, initial=0) <= largest)
    return ~fits, "NaN or infinity"


def _require_shape(name: str, values: np.ndarray, shape: tuple[int, ...]) -> None:
    if values.shape != shape:
        raise UsageError(f"{name} has the shape {list(values.shape)} in place of {list(shape)}")


def kept_info_keys(infos: Sequence[Mapping[str, Any]]) -> list[str]:
    """The fields that all of `infos` have, and success if any has it: where absent, it is false."""
    keys = [key for key in infos[0] if all(key in info for info in infos)]
    reported = [key for key in SUCCESS_KEYS if any(key in info for info in infos)]
    return list(dict.fromkeys(keys + reported))


def joined(parts: Sequence[Episodes]) -> Episodes:
    """Several datasets as one, with the environment and the spaces of the first."""

    def of_all(name: str) -> Any:
        arrays = [getattr(part, name) for part in parts]
        return None if any(values is None for values in arrays) else np.concatenate(arrays)

    def info_of_all(key: str) -> np.ndarray:
        return np.concatenate([part.infos.get(key, np.zeros(len(part), bool)) for part in parts])

    keys = kept_info_keys([part.infos for part in parts])
    return replace(
        parts[0],
        observations=[*map(np.concatenate, zip(*(p.observations for p in parts), strict=True))],
        infos={key: info_of_all(key) for key in keys},
        **{
            name: of_all(name)
            for name in ("actions", "rewards", "terminations", "truncations", "task_ids")
        },
    )


def with_last_observations(obs: np.ndarray, next_obs: np.ndarray, last: np.ndarray) -> np.ndarray:
    """From an observation before and after each step to T + 1 for each episode."""
    obs = obs.astype(np.result_type(obs, next_obs), copy=False)
    return np.insert(obs, np.flatnonzero(last) + 1, next_obs[last], axis=0)
