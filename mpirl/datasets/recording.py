"""Records the episodes that are played in an environment, by whomever."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium
import numpy as np

from mpirl.datasets.episodes import Episodes
from mpirl.envs.actions import Actions, actions_of
from mpirl.envs.making import Env
from mpirl.envs.spaces import ObservationLayout


def one_episode(
    layout: ObservationLayout,
    space: Actions,
    observations: Sequence[Any],
    actions: Any,
    rewards: Sequence[float] | None,
    infos: Sequence[Mapping[str, Any]],
    *,
    terminated: bool,
) -> Episodes:
    """Of `info`, it keeps the single numbers that every step reports."""
    last = np.arange(len(actions)) == len(actions) - 1
    numbers = int | float | np.number | np.bool_
    keys = [key for key in infos[0] if all(isinstance(info.get(key), numbers) for info in infos)]
    return Episodes(
        layout=layout,
        action_space=space,
        observations=[
            np.array([reduce(getitem, leaf.path, obs) for obs in observations], leaf.dtype).reshape(
                len(observations), *leaf.shape
            )
            for leaf in layout.leaves
        ],
        actions=np.array(actions, space.dtype).reshape(len(actions), *space.shape),
        rewards=None if rewards is None else np.array(rewards, dtype=float).reshape(len(actions)),
        terminations=last & terminated,
        truncations=last & (not terminated),
        infos={str(key): np.array([info[key] for info in infos]) for key in keys},
    )


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Passes each episode to `keep`, once it is ended by `finish` or by the next reset."""

    def __init__(self, env: Env, keep: Callable[[Episodes], None]) -> None:
        super().__init__(env)
        self._keep = keep
        self._spaces = ObservationLayout.of(env.observation_space), actions_of(env.action_space)
        self._observations: list[Any] = []
        self._steps: list[tuple[Any, ...]] = []
        self._task: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.finish()
        observation, info = self.env.reset(seed=seed, options=options)
        self._observations, self._task = [deepcopy(observation)], info.get("task_id")
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, terminated, _, info = result = self.env.step(action)
        self._observations.append(deepcopy(observation))
        self._steps.append((deepcopy(action), reward, dict(info or {}), terminated))
        return result

    def finish(self) -> None:
        steps, self._steps = self._steps, []
        if steps:
            actions, rewards, infos, ends = zip(*steps, strict=True)
            episode = one_episode(
                *self._spaces,
                self._observations,
                actions,
                rewards,
                infos,
                terminated=bool(ends[-1]),
            )
            task_ids = None if self._task is None else np.array([self._task])
            self._keep(replace(episode, task_ids=task_ids))
