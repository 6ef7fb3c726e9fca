"""Reads D4RL's layout: arrays with a row for each step, in an .npz or in an HDF5 file."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mpirl.datasets.episodes import NEXT_MISSING, Episodes, with_last_observations
from mpirl.datasets.files import require_size
from mpirl.envs.actions import ActionChoice, Actions, ActionScale, actions_of
from mpirl.envs.spaces import Leaf, ObservationLayout
from mpirl.errors import UsageError, one_line
from mpirl.logger.formats import require_extra

D4rlArrays = dict[str, np.ndarray]
# A function that gives the environment's time limit, or None if no environment is known.
TimeLimitSource = Callable[[], int | None] | None

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_NAMES = (*_REQUIRED, "next_observations", "timeouts")
_INFOS = "infos/"


def read_hdf5(path: Path) -> D4rlArrays:
    """Read those arrays of an HDF5 file in D4RL's layout that a dataset keeps."""
    require_extra("h5py", "an HDF5 file", "minari")
    import h5py

    try:
        with h5py.File(path, "r", locking=False) as file:  # cluster file systems may lack locks
            stored = {name: file[name] for name in _NAMES if name in file}
            for name, part in stored.items():
                if not isinstance(part, h5py.Dataset):
                    raise UsageError(f"{path}: {name} must be one array, not a group")
            if isinstance(infos := file.get("infos"), h5py.Group):
                for name, part in infos.items():
                    if isinstance(part, h5py.Dataset) and part.shape[1:] in ((), (1,)):
                        stored[_INFOS + name] = part
            require_size(sum(part.nbytes for part in stored.values()), path)
            return {name: part[()] for name, part in stored.items()}
    except (OSError, KeyError, RuntimeError, MemoryError) as error:
        raise UsageError(f"cannot read the HDF5 file {path}: {one_line(error)}") from error


def from_d4rl(arrays: Mapping[str, Any], time_limit: TimeLimitSource) -> Episodes:
    """Convert arrays in D4RL's layout to episodes.

    `time_limit` is called only if neither `timeouts` nor `next_observations` shows where episodes
    end.
    """
    columns = _checked_columns(arrays)
    if "next_observations" in columns:
        columns = _ended_at_jumps(columns)
    else:
        columns = _with_next_observations(columns, time_limit)
    last = columns["terminals"] | columns["timeouts"]
    obs = with_last_observations(columns["observations"], columns["next_observations"], last)
    actions = columns["actions"]
    if actions.dtype.kind != "f":
        actions = _column(actions)
    elif actions.ndim == 1:
        actions = actions[:, None]
    return Episodes(
        layout=ObservationLayout((Leaf((), obs.shape[1:], str(obs.dtype)),)),
        action_space=_likely_space(actions),
        observations=[obs],
        actions=actions,
        rewards=_column(columns["rewards"]),
        terminations=columns["terminals"],
        truncations=columns["timeouts"],
        infos={k.removeprefix(_INFOS): v for k, v in columns.items() if k.startswith(_INFOS)},
    )


def _checked_columns(arrays: Mapping[str, Any]) -> D4rlArrays:
    """Validate a D4RL dataset's arrays, and return them with `terminals` and `timeouts` as bool."""
    columns = {name: np.atleast_1d(arrays[name]) for name in _NAMES if name in arrays}
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise UsageError(f"it lacks the key {missing[0]}")
    rows = len(columns["observations"])
    if rows == 0:
        raise UsageError("it holds no steps")
    for name, values in columns.items():
        if values.dtype.kind not in "biuf":
            raise UsageError(f"{name} must be an array of numbers, not {values.dtype}")
        if len(values) != rows:
            raise UsageError(f"{name} has {len(values)} rows, and observations {rows}")
        columns[name] = values.astype(values.dtype.newbyteorder("="), copy=False)
        if name in ("terminals", "timeouts"):
            if values.size != rows or np.isnan(values).any():
                raise UsageError(f"{name} must hold one true or false for each step")
            columns[name] = values.ravel() != 0
    for name in arrays:
        if name.startswith(_INFOS):
            values = _column(np.asarray(arrays[name]))
            if values.shape == (rows,) and values.dtype.kind in "biuf":
                columns[name] = values
    return columns


def _ended_at_jumps(columns: D4rlArrays) -> D4rlArrays:
    """Find a dataset's unmarked episode ends, and mark them as timeouts.

    An episode ends at each step whose next observation is not the next row's observation.
    """
    obs, next_obs = columns["observations"], columns["next_observations"]
    if obs.shape != next_obs.shape:
        raise UsageError(f"next_observations has the shape {next_obs.shape}, not {obs.shape}")
    if obs.dtype.kind == "f":
        rounding = 1e-12 if obs.dtype == next_obs.dtype == np.float64 else 1e-6
        same = np.isclose(obs[1:], next_obs[:-1], rtol=rounding, atol=0, equal_nan=True)
    else:
        same = obs[1:] == next_obs[:-1]
    goes_on = np.append(same.all(axis=tuple(range(1, obs.ndim))), False)
    jumps = ~goes_on & ~columns["terminals"]
    return columns | {"timeouts": jumps | columns.get("timeouts", False)}


def _with_next_observations(columns: D4rlArrays, time_limit: TimeLimitSource) -> D4rlArrays:
    """Add `next_observations`, by taking each step's from the row that follows it.

    No row holds the outcome of an episode's last step. At a timeout that step is dropped. A
    terminal step stays, since its reward counts and no value is bootstrapped from its outcome: it
    repeats its observation, and is marked in `infos`.
    """
    terminals = columns["terminals"]
    timeouts = columns["timeouts"] if "timeouts" in columns else _timeouts(terminals, time_limit)
    last = terminals | timeouts
    last[-1] = True
    is_kept = terminals | ~last
    if not is_kept.any():
        raise UsageError("it lacks next_observations, and no step is followed by another")
    steps = np.flatnonzero(is_kept)
    ends_here = terminals[steps]
    next_rows = np.where(ends_here, steps, steps + 1)
    kept = {name: values[steps] for name, values in columns.items()}
    kept["next_observations"] = columns["observations"][next_rows]
    kept["timeouts"] = timeouts[steps] | ~is_kept[next_rows]
    if ends_here.any():
        kept[_INFOS + NEXT_MISSING] = ends_here
    return kept


def _timeouts(terminals: np.ndarray, time_limit: TimeLimitSource) -> np.ndarray:
    """Mark the steps at which the time limit ended an episode, by counting from each terminal."""
    if time_limit is None:
        raise UsageError(
            "it has neither next_observations nor timeouts, so nothing tells where a time limit "
            "ended an episode: add timeouts, or name the --env, whose limit is then counted"
        )
    limit = time_limit()
    if limit is None:
        return np.zeros_like(terminals)
    rows = np.arange(len(terminals))
    starts = np.maximum.accumulate(np.where(np.roll(terminals, 1), rows, 0))
    return ((rows - starts + 1) % limit == 0) & ~terminals


def _column(values: np.ndarray) -> np.ndarray:
    """Return an array of the shape [N, 1] as [N], and any other as it is."""
    return values[:, 0] if values.shape[1:] == (1,) else values


def _likely_space(actions: np.ndarray) -> Actions:
    """Guess the action space from the actions, for a dataset whose environment is unknown.

    Integers are choices. Other actions get symmetric bounds that hold all of them, and at least
    [-1, 1].
    """
    if actions.ndim == 1:
        first = min(int(actions.min()), 0)
        return actions_of(ActionChoice(int(actions.max()) - first + 1, first).space())
    bound = np.maximum(np.abs(np.nan_to_num(actions, posinf=0, neginf=0)).max(axis=0), 1)
    return ActionScale(-bound, bound, "float32")
