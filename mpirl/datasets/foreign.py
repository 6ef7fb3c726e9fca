"""Reads any file that `mpirl convert` takes, among them baselines' HER demonstrations."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.datasets.d4rl import TimeLimitSource, from_d4rl, read_hdf5
from mpirl.datasets.episodes import Episodes, joined
from mpirl.datasets.files import is_hdf5, load_episodes, needs_pickle, opened
from mpirl.datasets.recording import one_episode, single_numbers
from mpirl.envs.actions import actions_of
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError


def read_any(path: Path, *, allow_pickle: bool, time_limit: TimeLimitSource = None) -> Episodes:
    """The episodes of a file, whose content says which format it has."""
    source = (
        nullcontext(read_hdf5(path)) if is_hdf5(path) else opened(path, allow_pickle=allow_pickle)
    )
    with source as arrays:
        if "header" in arrays:
            return load_episodes(path)
        if "acs" in arrays and not allow_pickle:
            raise needs_pickle(path)
        try:
            episodes = _from_baselines(arrays) if "acs" in arrays else from_d4rl(arrays, time_limit)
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
        infos = (
            [{}] * len(actions) if all_infos is None else [*map(single_numbers, all_infos[number])]
        )
        try:
            clipped = np.array(list(actions), dtype=float).clip(-1, 1)
            parts.append(one_episode(layout, space, obs, clipped, None, infos, terminated=False))
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"obs or acs of episode {number} do not fit: {error}") from error
    return joined(parts)
