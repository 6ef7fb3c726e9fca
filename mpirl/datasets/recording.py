"""Records the episodes that are played in an environment, by a policy, a script or a person."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np

from mpirl.datasets.episodes import Episodes, in_declared_type, kept_info_keys
from mpirl.envs.actions import Actions, actions_of
from mpirl.envs.layers import Env
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.envs.success import SUCCESS_KEYS


def episode_from_steps(
    layout: ObservationLayout,
    space: Actions,
    observations: Sequence[Any],
    actions: Any,
    rewards: Sequence[float] | None,
    infos: Sequence[Mapping[str, Any]],
    *,
    terminated: bool,
) -> Episodes:
    """Build a dataset of one episode from T + 1 observations and T actions, rewards and infos.

    Unless it `terminated`, the episode counts as truncated.
    """
    last = np.arange(len(actions)) == len(actions) - 1
    return Episodes(
        layout=layout,
        action_space=space,
        observations=[
            _stacked([reduce(getitem, leaf.path, obs) for obs in observations], leaf)
            for leaf in layout.leaves
        ],
        actions=_stacked(actions, space),
        rewards=None if rewards is None else np.array(rewards, dtype=float),
        terminations=last & terminated,
        truncations=last & (not terminated),
        infos={k: np.array([info.get(k, False) for info in infos]) for k in kept_info_keys(infos)},
    )


def _stacked(values: Sequence[Any], space: Leaf | Actions) -> np.ndarray:
    """Stack the steps' values into one array, in the shape and if possible the type of `space`."""
    rows = np.array([np.asarray(value).reshape(space.shape) for value in values])
    return in_declared_type(rows, space.dtype)


def scalar_fields(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return copies of those fields of an `info` that hold one number each."""
    arrays = {
        str(key): np.asarray(value)
        for key, value in info.items()
        if key in SUCCESS_KEYS or isinstance(value, int | float | np.generic | np.ndarray)
    }
    return {k: v.flat[0] for k, v in arrays.items() if v.size == 1 and v.dtype.kind in "biuf"}


class EpisodeRecorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """A wrapper that records every episode, and passes it to `keep` as a dataset.

    An episode is passed on when `finish` is called or at the next reset. Copies are stored, since
    an environment may reuse its arrays.
    """

    def __init__(self, env: Env, keep: Callable[[Episodes], None]) -> None:
        super().__init__(env)
        self._keep = keep
        self._layout = ObservationLayout.of(env.observation_space)
        self._actions = actions_of(env.action_space)
        self._observations: list[Any] = []
        self._steps: list[tuple[Any, ...]] = []
        self._task: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        """Reset the environment and record a new episode, after handing the last one to `keep`."""
        self.finish()
        observation, info = self.env.reset(seed=seed, options=options)
        self._observations = [deepcopy(observation)]
        self._task = scalar_fields(info).get("task_id")
        return observation, info

    def step(self, action: Any) -> Any:
        """Take a step in the environment, and record it."""
        taken = deepcopy(action)
        result = self.env.step(action)
        observation, reward, terminated, _, info = result
        self._observations.append(deepcopy(observation))
        reward = np.asarray(reward, dtype=float).item()
        self._steps.append((taken, reward, scalar_fields(info or {}), bool(terminated)))
        return result

    def finish(self) -> None:
        """Hand the episode recorded so far to the callback `keep`, as a dataset.

        Unless its last step terminated, the episode counts as truncated.
        """
        steps, self._steps = self._steps, []
        if steps:
            actions, rewards, infos, ends = zip(*steps, strict=True)
            episode = episode_from_steps(
                self._layout,
                self._actions,
                self._observations,
                actions,
                rewards,
                infos,
                terminated=ends[-1],
            )
            task_ids = None if self._task is None else np.array([self._task])
            self._keep(replace(episode, task_ids=task_ids))
