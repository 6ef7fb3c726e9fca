"""Reads any file that `mpirl convert` takes, among them baselines' HER demonstrations."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from mpirl.datasets.d4rl import TimeLimitSource, from_d4rl, read_hdf5
from mpirl.datasets.episodes import Episodes, join_episodes
from mpirl.datasets.files import is_hdf5, load_episodes, open_npz, pickle_refusal
from mpirl.datasets.recording import episode_from_steps, scalar_fields
from mpirl.envs.actions import actions_of
from mpirl.envs.spaces import ObservationLayout
from mpirl.errors import UsageError


def read_any_format(
    path: Path, *, allow_pickle: bool, time_limit: TimeLimitSource = None
) -> Episodes:
    """Read an episode file, a file in D4RL's layout, or baselines' demonstrations.

    The content, not the suffix, tells which it is. `time_limit` is for D4RL files that do not mark
    where their episodes end.
    """
    source: AbstractContextManager[Mapping[str, Any]]
    if is_hdf5(path):
        source = nullcontext(read_hdf5(path))
    else:
        source = open_npz(path, allow_pickle=allow_pickle)
    with source as arrays:
        if "header" in arrays:
            return load_episodes(path)
        if "acs" in arrays and not allow_pickle:
            raise pickle_refusal(path)
        try:
            episodes = _from_baselines(arrays) if "acs" in arrays else from_d4rl(arrays, time_limit)
        except UsageError as error:
            raise UsageError(f"{path}: {error}") from None
    return episodes.checked(path)


def _from_baselines(arrays: Mapping[str, Any]) -> Episodes:
    """Convert the demonstrations of baselines' HER, which hold `obs`, `acs` and `info`.

    Their actions were recorded before the environment clipped them, so they are clipped to [-1, 1]
    here.
    """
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
                f"episode {number} has {len(obs)} obs for {len(actions)} acs, "
                "but needs one more obs than acs"
            )
        infos: list[dict[str, Any]] = [{}] * len(actions)
        if all_infos is not None:
            infos = [scalar_fields(info) for info in all_infos[number]]
        try:
            clipped = np.array(list(actions), dtype=float).clip(-1, 1)
            parts.append(
                episode_from_steps(layout, space, obs, clipped, None, infos, terminated=False)
            )
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"obs or acs of episode {number} do not fit: {error}") from error
    return join_episodes(parts)
