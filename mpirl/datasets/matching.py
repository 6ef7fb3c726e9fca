"""Checks a dataset against an environment, and fills in what only the environment knows."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mpirl.datasets.episodes import Episodes, key_of
from mpirl.datasets.files import read_header
from mpirl.envs.actions import ActionScale
from mpirl.envs.goals import GoalTask
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError

STAND_IN = f"{__name__}:StandIn"


def in_spaces_of(episodes: Episodes, env: FlatEnv, name: str, source: object) -> Episodes:
    def shapes(layout: ObservationLayout) -> str:
        return ", ".join(f"{key_of(leaf)}{list(leaf.shape)}" for leaf in layout.leaves)

    if shapes(episodes.layout) != shapes(env.layout):
        raise UsageError(
            f"{source} has {shapes(episodes.layout)}, but {name} gives {shapes(env.layout)}"
        )
    actions = episodes.actions
    if {actions.shape[1:], env.actions.shape} == {(), (1,)}:  # a column, or a plain list
        actions = actions.reshape(-1, *env.actions.shape)
    matched = replace(episodes, layout=env.layout, action_space=env.actions, actions=actions)
    return matched.checked(f"{source}, for {name}")


def clipping_notes(episodes: Episodes, source: object) -> list[str]:
    space, actions = episodes.action_space, episodes.actions
    if isinstance(space, ActionScale):
        share = ((actions < space.low - 1e-6) | (actions > space.high + 1e-6)).mean()
        if share:
            return [f"{share:.2%} of the action values in {source} are clipped to {space}"]
    return []


def require_recorded_in(episodes: Episodes, name: str, source: object) -> None:
    """A dataset that names no environment passes, and any passes for a stand-in."""
    if episodes.env and name != STAND_IN and episodes.env.split(":")[-1] != name.split(":")[-1]:
        raise UsageError(
            f"{source} was recorded in the env {episodes.env}, not in {name}; to use it all "
            f"the same, run: mpirl convert {source} OUT.npz --env={name}"
        )


def info_rows(episodes: Episodes, steps: np.ndarray, task: GoalTask) -> np.ndarray:
    """What the task's functions read of `info`, for these steps."""
    if not task.info_fields.size:
        return np.zeros((len(steps), 0), dtype=np.float32)
    if missing := sorted(task.info_fields.asked - episodes.infos.keys()):
        raise UsageError(f"compute_reward reads info[{missing[0]!r}], which the dataset lacks")
    infos = ({key: values[step] for key, values in episodes.infos.items()} for step in steps)
    return np.stack([*map(task.info_fields.encode, infos)])


def with_rewards(episodes: Episodes, task: GoalTask) -> Episodes:
    """Each step's reward is that of the goal achieved after it."""
    layout, rewards = episodes.layout, []
    for steps in episodes.chunks(range(len(episodes))):
        after = episodes.flat_obs(steps + episodes.episode_of[steps] + 1)
        goals = after[:, layout.achieved], after[:, layout.desired]
        rewards.append(task.reward(*goals, info_rows(episodes, steps, task)))
    return replace(episodes, rewards=np.concatenate(rewards))


def space_of(leaves: tuple[Leaf, ...], depth: int = 0) -> spaces.Space[Any]:
    """A space that has this layout."""
    if len(leaves[0].path) == depth:
        leaf = leaves[0]
        if leaf.classes and not leaf.shape:
            return spaces.Discrete(leaf.classes[0], start=leaf.first_class[0])
        if leaf.classes:
            counts, start = (np.reshape(x, leaf.shape) for x in (leaf.classes, leaf.first_class))
            return spaces.MultiDiscrete(counts, np.dtype(leaf.dtype).type, start=start)
        kind = np.dtype(leaf.dtype)
        low, high = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(kind.kind) or (
            np.iinfo(kind).min,
            np.iinfo(kind).max,
        )
        return spaces.Box(low, high, leaf.shape, kind.type)
    parts: dict[Any, spaces.Space[Any]] = {
        key: space_of(tuple(leaf for leaf in leaves if leaf.path[depth] == key), depth + 1)
        for key in dict.fromkeys(leaf.path[depth] for leaf in leaves)
    }
    return spaces.Tuple(parts.values()) if 0 in parts else spaces.Dict(parts)


class StandIn(gymnasium.Env[Any, Any]):
    """The spaces of a dataset, for a run that has no environment."""

    def __init__(self, path: str) -> None:
        header = read_header(Path(path))
        self.observation_space = space_of(header["layout"].leaves)
        self.action_space = header["action_space"].space()

    def reset(self, **_: Any) -> Any:
        raise UsageError("episodes need an environment: name one with --env")
