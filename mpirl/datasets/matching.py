"""Checks a dataset against an environment, and fills in what only the environment knows."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from mpirl.datasets.episodes import Episodes, observation_keys
from mpirl.datasets.files import convert_command, read_header
from mpirl.envs.actions import ActionScale
from mpirl.envs.goals import GoalTask
from mpirl.envs.spaces import MASK_KEY, Leaf, ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.errors import UsageError
from mpirl.settings import STAND_IN


def match_spaces(episodes: Episodes, env: FlatEnv, name: str, source: object) -> Episodes:
    """Return the dataset with the spaces of `env`, or refuse it if its arrays do not fit them.

    Errors call the environment `name`, and the dataset `source`.
    """

    def shapes(layout: ObservationLayout) -> str:
        pairs = zip(observation_keys(layout), layout.leaves, strict=True)
        return ", ".join(sorted(f"{key}{list(leaf.shape)}" for key, leaf in pairs))

    if shapes(episodes.layout) != shapes(env.layout):
        lacks_masks = env.layout.mask is not None and not holds_masks(episodes.layout)
        raise UsageError(
            f"{source} has {shapes(episodes.layout)}, but {name} gives {shapes(env.layout)}"
            + "; to learn without masks, give --action_masks=false" * lacks_masks
        )
    actions = episodes.actions
    # Single numbers are the same actions, whether they are stored as [N] or as [N, 1].
    if {actions.shape[1:], env.actions.shape} == {(), (1,)}:
        actions = actions.reshape(-1, *env.actions.shape)
    by_key = dict(zip(observation_keys(episodes.layout), episodes.observations, strict=True))
    observations = [by_key[key] for key in observation_keys(env.layout)]
    spaces_of_env: dict[str, Any] = {"layout": env.layout, "action_space": env.actions}
    matched = replace(episodes, observations=observations, actions=actions, **spaces_of_env)
    matched = matched.checked(f"{source}, for {name}")
    _require_allowed_actions(matched, source)
    return matched


def holds_masks(layout: ObservationLayout) -> bool:
    """Tell whether a dataset's observations were recorded with their action masks."""
    return any(leaf.path == (MASK_KEY,) for leaf in layout.leaves)


def _require_allowed_actions(episodes: Episodes, source: object) -> None:
    """Refuse a dataset with an action that its mask forbids, since no policy could learn it."""
    for leaf, masks in zip(episodes.layout.leaves, episodes.observations, strict=True):
        for steps in episodes.chunks(range(len(episodes))) if leaf.is_mask else ():
            taken = episodes.action_space.from_env(episodes.actions[steps])
            is_forbidden = (taken > masks[steps + episodes.episode_of[steps]]).any(axis=1)
            if is_forbidden.any():
                episode = episodes.episode_of[steps[is_forbidden.argmax()]]
                raise UsageError(
                    f"{source} has an action that its mask forbids, in episode {episode}; "
                    "to learn without masks, give --action_masks=false"
                )


def clipping_notes(episodes: Episodes, source: object) -> list[str]:
    """Return a note for the user if some of the dataset's actions lie outside their bounds."""
    space = episodes.action_space
    actions = episodes.actions
    if isinstance(space, ActionScale):
        share = ((actions < space.low - 1e-6) | (actions > space.high + 1e-6)).mean()
        if share:
            return [f"{share:.2%} of the action values in {source} are clipped to {space}"]
    return []


def is_recorded_in(episodes: Episodes, name: str) -> bool:
    """Tell whether the dataset names the environment `name`. A `module:` prefix is ignored."""
    return episodes.env is not None and episodes.env.split(":")[-1] == name.split(":")[-1]


def is_same_task(kwargs: Mapping[str, Any], others: Mapping[str, Any]) -> bool:
    """Tell whether two sets of `env_kwargs` are equal but for the time limit and the rendering."""

    def deciding(options: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in options.items() if k not in ("max_episode_steps", "render_mode")}

    return deciding(kwargs) == deciding(others)


def require_recorded_in(episodes: Episodes, name: str, source: object) -> None:
    """Refuse a dataset that was recorded in another environment than `name`.

    A dataset that names no environment passes, and so does any in a run that has no environment.
    """
    if episodes.env and name != STAND_IN and not is_recorded_in(episodes, name):
        raise UsageError(
            f"{source} was recorded in the env {episodes.env}, not in {name}; to use it all "
            f"the same, run: {convert_command(source, f'--env={name}')}"
        )


def info_rows(episodes: Episodes, steps: np.ndarray, task: GoalTask) -> np.ndarray:
    """Return the values of `info` that `compute_reward` reads, for these steps of a dataset."""
    if not task.info_fields.size:
        return np.zeros((len(steps), 0), dtype=np.float32)
    if missing := sorted(task.info_fields.asked - episodes.infos.keys()):
        raise UsageError(f"compute_reward reads info[{missing[0]!r}], which the dataset lacks")
    infos = ({key: values[step] for key, values in episodes.infos.items()} for step in steps)
    return np.stack([task.info_fields.encode(info) for info in infos])


def with_rewards(episodes: Episodes, task: GoalTask) -> Episodes:
    """Return the dataset with its rewards recomputed by the task's `compute_reward`.

    A step is judged against the goal that was observed before it. The exception is a task that
    moves its goal first and then judges the step, which shows in the rewards that were recorded.
    """
    rewards = _goal_rewards(episodes, task, goal_offset=0)
    recorded = episodes.rewards
    if recorded is None:
        return replace(episodes, rewards=rewards)
    agrees = np.isclose(rewards, recorded, rtol=1e-6, atol=0)
    if not agrees.all():
        by_next_goal = _goal_rewards(episodes, task, goal_offset=1)
        next_agrees = np.isclose(by_next_goal, recorded, rtol=1e-6, atol=0)
        if next_agrees.all():
            rewards, agrees = by_next_goal, next_agrees
    # A recorded reward that is confirmed keeps the digits that float32 lacks.
    return replace(episodes, rewards=np.where(agrees, recorded, rewards))


def _goal_rewards(episodes: Episodes, task: GoalTask, goal_offset: int) -> np.ndarray:
    """Compute each step's reward in a dataset, for the goal seen before (offset 0) or after (1)."""
    count = 2 * len(task.layout.goal_leaves)
    pairs = zip(task.layout.leaves[-count:], episodes.observations[-count:], strict=True)
    goals = np.hstack([replace(leaf, path=()).encode(values, float) for leaf, values in pairs])
    achieved, desired = np.split(goals, 2, axis=1)
    rewards = []
    for steps in episodes.chunks(range(len(episodes))):
        before = steps + episodes.episode_of[steps]  # the indices of the steps' observations
        info = info_rows(episodes, steps, task)
        rewards.append(task.reward(achieved[before + 1], desired[before + goal_offset], info))
    return np.concatenate(rewards)


def space_from_leaves(leaves: tuple[Leaf, ...], depth: int = 0) -> spaces.Space[Any]:
    """Build a gymnasium space whose observations consist of these arrays.

    A Box gets the widest bounds of its type. `depth` is the level of nesting, for the recursion.
    """
    if len(leaves[0].path) == depth:
        leaf = leaves[0]
        if leaf.classes and not leaf.shape:
            return spaces.Discrete(leaf.classes[0], start=leaf.first_class[0])
        if leaf.classes:
            counts, start = (np.reshape(x, leaf.shape) for x in (leaf.classes, leaf.first_class))
            return spaces.MultiDiscrete(counts, np.dtype(leaf.dtype).type, start=start)
        kind = np.dtype(leaf.dtype)
        return spaces.Box(*_bounds_of_type(kind), leaf.shape, kind.type)
    parts: dict[Any, spaces.Space[Any]] = {
        key: space_from_leaves(tuple(leaf for leaf in leaves if leaf.path[depth] == key), depth + 1)
        for key in dict.fromkeys(leaf.path[depth] for leaf in leaves)
    }
    is_tuple = list(parts) == list(range(len(parts)))
    return spaces.Tuple(parts.values()) if is_tuple else spaces.Dict(parts)


def _bounds_of_type(dtype: np.dtype[Any]) -> tuple[float, float]:
    """Return the lowest and the highest value that an array of this type can hold."""
    if dtype.kind == "f":
        return -np.inf, np.inf
    if dtype.kind == "b":
        return 0, 1
    return np.iinfo(dtype).min, np.iinfo(dtype).max


class StandIn(gymnasium.Env[Any, Any]):
    """An environment that only has a dataset's spaces, for a run that has no real environment."""

    def __init__(self, path: str) -> None:
        header = read_header(Path(path))
        self.observation_space = space_from_leaves(header["layout"].leaves)
        self.action_space = header["action_space"].space()

    def reset(self, **_: Any) -> Any:
        """Raise an error on reset: this placeholder for an environment cannot play episodes."""
        raise UsageError("playing episodes needs an environment: name one with --env")
