"""Reading monitor files, in which each worker of a run logs one line per finished episode."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np

from mpirl.results.curves import trailing_mean
from mpirl.results.keys import SECONDS, STEPS, TRAIN_RETURN, TRAIN_SUCCESS, normalized
from mpirl.results.row_order import chronological_order
from mpirl.results.tables import LogColumns, NoRowsError, has_rows, opened, read_columns, read_keys

_EPISODES_AVERAGED = 100  # as baselines and Stable-Baselines3 do for the return that they log
_SUCCESS_COLUMNS = ("is_success", "success")


def find_monitors(folder: Path) -> list[Path]:
    """List a folder's monitor files, which have a line for each training episode."""
    return sorted(folder.glob("*monitor.csv"))


def is_monitor_header(header: Sequence[str]) -> bool:
    """Tell whether a CSV header is a monitor file's, with an episode's return, length and time."""
    return {"r", "l", "t"} <= set(map(normalized, header))


def monitor_keys(files: Sequence[Path]) -> list[str]:
    """Return the names of the metrics that can be read from these per-episode monitor files."""
    keys = [STEPS, SECONDS, TRAIN_RETURN]
    headers = [set(map(normalized, read_keys(path))) for path in files if has_rows(path)]
    if not headers:
        return []
    if all(header.intersection(_SUCCESS_COLUMNS) for header in headers):
        keys.append(TRAIN_SUCCESS)
    return keys


def monitor_env(path: Path) -> str | None:
    """Return the environment id in a monitor file's header comment, or None if it has none."""
    name = _comment_field(path, "env_id")
    return None if name in (None, "None", "null") else name


def episode_length(files: Sequence[Path]) -> float | None:
    """Return the length of the first episode in these monitor files, or None if they hold none."""
    first = next(filter(has_rows, files), None)
    return None if first is None else float(read_columns(first, ["l"])["l"][0])


def read_episodes(files: Sequence[Path]) -> LogColumns:
    """Read all workers' monitor files into one table of episodes, in the order in which they ended.

    The return and the success rate are means over the last 100 episodes.
    """
    workers = []
    for path in files:
        with suppress(NoRowsError):  # the worker is still in its first episode
            workers.append(_read_worker(path))
    if not workers:
        raise NoRowsError(files[0])
    names = set.intersection(*map(set, workers))
    episodes = {name: np.concatenate([worker[name] for worker in workers]) for name in names}

    seconds = episodes["t"] + (episodes["start"] - episodes["start"].min())
    for job in range(1, int(episodes["job"].max()) + 1):
        # The file does not say when an appending job began, so it follows the one before at once.
        in_job = episodes["job"] == job
        seconds[in_job] = episodes["t"][in_job] + seconds[episodes["job"] == job - 1].max()
    order = np.argsort(seconds, kind="stable")

    returns = episodes["r"][order]
    has_return = np.isfinite(returns)  # one NaN would otherwise blank the next 100 means
    returns[has_return] = trailing_mean(returns[has_return], _EPISODES_AVERAGED)
    columns = {
        STEPS: np.nancumsum(episodes["l"][order]),
        SECONDS: seconds[order],
        TRAIN_RETURN: returns,
    }
    if "success" in episodes:
        # An episode that does not report success has failed, as in training.
        successes = np.nan_to_num(episodes["success"][order])
        columns[TRAIN_SUCCESS] = trailing_mean(successes, _EPISODES_AVERAGED)
    return columns


def _read_worker(path: Path) -> LogColumns:
    """Read the episodes of one worker's monitor file, in order of time.

    Two columns are added: `job`, which counts from 0 the jobs that appended to the file, and
    `start`, the file's start time.
    """
    if not has_rows(path):
        raise NoRowsError(path)
    columns = read_columns(path, ["r", "l", "t", *_SUCCESS_COLUMNS])
    if "is_success" in columns:
        columns["success"] = columns.pop("is_success")
    timed = np.flatnonzero(np.isfinite(columns["t"]))
    if not len(timed):
        raise NoRowsError(path)
    order, restarts = chronological_order(path, columns["t"][timed])
    columns = {name: values[timed[order]] for name, values in columns.items()}
    columns["job"] = np.searchsorted(restarts, np.arange(len(order)), side="right")
    start = re.match(r"\d+\.?\d*", _comment_field(path, "t_start") or "")
    columns["start"] = np.full(len(order), float(start[0]) if start else 0.0)
    return columns


def _comment_field(path: Path, name: str) -> str | None:
    """Return a field of a monitor file's JSON comment, even if a spreadsheet doubled its quotes."""
    with opened(path) as file:
        top = "".join(islice(file, 5))  # a spreadsheet may have put lines above it
    found = re.search(rf'{name}"+: *"*([^",;\t}}]+)', top, re.IGNORECASE)
    return found[1] if found else None
