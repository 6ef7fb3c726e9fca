"""Reads baselines' HER demonstrations, and arrays of transitions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.datasets.episodes import Episodes, joined, with_last_observations
from mpirl.datasets.files import load_episodes, needs_pickle, opened
from mpirl.datasets.recording import one_episode
from mpirl.envs.actions import ActionChoice, Actions, ActionScale, actions_of
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.errors import UsageError


def read_any(path: Path, *, allow_pickle: bool) -> Episodes:
    """The keys say which format it is."""
    with opened(path, allow_pickle=allow_pickle) as arrays:
        if "header" in arrays:
            return load_episodes(path)
        if "acs" in arrays and not allow_pickle:
            raise needs_pickle(path)
        try:
            episodes = (_from_baselines if "acs" in arrays else _from_arrays)(arrays)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    return episodes.checked(path)


def _from_baselines(arrays: Mapping[str, Any]) -> Episodes:
    """Its actions were recorded before the environment clipped them to [-1, 1]."""
    all_obs, all_actions, all_infos = arrays["obs"], arrays["acs"], arrays.get("info")
    if not 0 < len(all_obs) == len(all_actions):
        raise UsageError(f"obs holds {len(all_obs)} episodes, and acs {len(all_actions)}")
    box = {
        k: spaces.Box(-np.inf, np.inf, np.shape(v), np.float64) for k, v in all_obs[0][0].items()
    }
    layout = ObservationLayout.of(spaces.Dict(box))  # type: ignore[arg-type]
    space = actions_of(spaces.Box(-1, 1, np.shape(all_actions[0][0])))
    parts = []
    for number, (obs, actions) in enumerate(zip(all_obs, all_actions, strict=True)):
        if not 1 < len(obs) == len(actions) + 1:
            raise UsageError(
                f"episode {number} has {len(obs)} obs for {len(actions)} acs, not one more"
            )
        infos = [{}] * len(actions) if all_infos is None else all_infos[number]
        try:
            clipped = np.array(list(actions), dtype=float).clip(-1, 1)
            parts.append(one_episode(layout, space, obs, clipped, None, infos, terminated=False))
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"obs or acs of episode {number} do not fit: {error}") from error
    return joined(parts)


def _from_arrays(arrays: Mapping[str, Any]) -> Episodes:
    """An episode also ends where the next row does not go on from this one."""
    names = ["observations", "next_observations", "actions", "rewards", "terminals"]
    columns = {name: np.asarray(arrays[name]) for name in names}
    columns["timeouts"] = np.asarray(arrays.get("timeouts", np.zeros(len(columns["terminals"]))))
    obs, next_obs, actions, *per_step = columns.values()
    for name, values in columns.items():
        if values.dtype.kind not in "biuf":
            raise UsageError(f"{name} must be an array of numbers, not {values.dtype}")
        if len(values) != len(obs) or not len(obs):
            raise UsageError(f"{name} has {len(values)} rows, and observations {len(obs)}")
    if obs.shape != next_obs.shape:
        raise UsageError(f"next_observations has the shape {next_obs.shape}, not {obs.shape}")
    rewards, terminals, timeouts = map(_column, per_step)
    same = np.isclose(obs[1:], next_obs[:-1], rtol=1e-6, atol=0, equal_nan=True)
    goes_on = np.append(same.all(axis=tuple(range(1, obs.ndim))), False)
    truncations = (terminals == 0) & ((timeouts != 0) | ~goes_on)
    if actions.dtype.kind != "f":
        actions = _column(actions)
    elif actions.ndim == 1:
        actions = actions[:, None]
    return Episodes(
        layout=ObservationLayout((Leaf((), obs.shape[1:], str(obs.dtype)),)),
        action_space=_likely_space(actions),
        observations=[with_last_observations(obs, next_obs, truncations | (terminals != 0))],
        actions=actions,
        rewards=rewards,
        terminations=terminals,
        truncations=truncations,
    )


def _column(values: np.ndarray) -> np.ndarray:
    return values[:, 0] if values.shape[1:] == (1,) else values


def _likely_space(actions: np.ndarray) -> Actions:
    """Until an environment says better: what the data spans, and at least [-1, 1]."""
    if actions.ndim == 1:
        first = min(int(actions.min()), 0)
        return actions_of(ActionChoice(int(actions.max()) - first + 1, first).space())
    bound = np.maximum(np.abs(np.nan_to_num(actions, posinf=0, neginf=0)).max(axis=0), 1)
    return ActionScale(-bound, bound, "float32")
