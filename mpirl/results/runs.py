"""A run's log and settings under mpirl's names, whether mpirl, baselines or SB3 wrote them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mpirl.errors import UsageError
from mpirl.results.curves import Curve, trailing_mean
from mpirl.results.tables import Columns, NoRowsError, has_rows, read_columns, read_keys
from mpirl.results.text import note, printable

STEPS, SECONDS = "total/steps", "total/seconds"
UPDATES = "total/updates"
SCORES = ("test/success_rate", "test/return", "train/success_rate", "train/return")
_FOREIGN_NAMES = {
    STEPS: ("time/total_timesteps", "misc/total_timesteps", "total_timesteps", "TimestepsSoFar"),
    SECONDS: (
        *("time/time_elapsed", "misc/time_elapsed", "time_elapsed"),
        *("TimeElapsed", "total/duration"),
    ),
    "test/return": ("eval/mean_reward", "eval/return", "eval_eprewmean"),
    "test/success_rate": ("eval/success_rate",),
    "train/return": ("rollout/ep_rew_mean", "rollout/return", "eprewmean", "EpRewMean"),
    "train/success_rate": ("rollout/success_rate",),
}
_EPISODES = "train/episode"  # all that baselines' HER says of its steps
# Keys that give away baselines' HER, PPO and DDPG, whose counts are those of one rank.
_COUNTS_PER_RANK = {"test/episode", "eprewmean", "total/duration"}
_EPISODES_AVERAGED = 100  # as both libraries do for the return that they log


class Run:
    """`files` is one log, or the monitor files of a run that has no other."""

    def __init__(self, path: Path, files: list[Path]) -> None:
        self.path, self._files, self._folder = path, files, files[0].parent
        self._logged = read_keys(files[0])
        self._is_monitor = {"r", "l", "t"} <= set(self._logged)
        self._sources = self._find_sources()
        self.keys = sorted(self._sources)

    @property
    def place(self) -> Path:
        """Its absolute path, which for a progress file is the folder's."""
        absolute = Path(os.path.abspath(self.path))
        return absolute.parent if absolute.stem == "progress" else absolute

    @property
    def name(self) -> str:
        return printable(self.place.name)

    @cached_property
    def params(self) -> dict[str, Any]:
        """Empty unless mpirl made the run."""
        path = self._folder / "params.json"
        try:
            params = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {error}") from error
        return params if isinstance(params, dict) and "format_version" in params else {}

    @property
    def is_offline(self) -> bool:
        """Then its updates stand in for steps."""
        return bool(self.params.get("dataset"))

    def curves(
        self, keys: Sequence[str], axes: Sequence[str], smooth: int = 1
    ) -> dict[tuple[str, str], Curve]:
        """Each key against each axis, from one reading. Rows without a finite value drop out."""
        for key in (*axes, *keys):
            if key not in self._sources:
                raise UsageError(f"{self.path} never logged {key}; it has {', '.join(self.keys)}")
        columns = self._read([*axes, *keys])
        curves = {}
        for axis in axes:
            order = np.argsort(columns[axis], kind="stable")  # a spreadsheet may have sorted them
            for key in keys:
                x, y = columns[axis][order], columns[key][order]
                known = np.isfinite(x) & np.isfinite(y)
                curves[key, axis] = Curve(x[known], trailing_mean(y[known], smooth))
        return curves

    def _find_sources(self) -> dict[str, str]:
        """The column behind each key."""
        if self._is_monitor:
            return {STEPS: "l", SECONDS: "t", "train/return": "r"}
        sources = {key: key for key in self._logged}
        for key, names in _FOREIGN_NAMES.items():
            if key not in sources and (name := next((n for n in names if n in sources), None)):
                sources[key] = name
        if self.is_offline and UPDATES in sources:
            sources[STEPS] = UPDATES
        if STEPS not in sources and _EPISODES in sources and _monitor_files(self._folder):
            sources[STEPS] = _EPISODES
        return sources

    def _read(self, keys: list[str]) -> Columns:
        if self._is_monitor:
            return _merge_monitors(self._files)
        if SECONDS in keys and STEPS in self._sources:
            keys = [*keys, STEPS]
        read = read_columns(self._files[0], [self._sources[key] for key in keys])
        columns = {key: read[self._sources[key]] for key in keys}
        if STEPS in columns:
            columns[STEPS] = columns[STEPS] * self._steps_per_count()
            if SECONDS in columns:
                columns[SECONDS] = _filled_in(columns[SECONDS], columns[STEPS])
        return columns

    def _steps_per_count(self) -> float:
        factor = 1.0
        if self._sources[STEPS] == _EPISODES:  # which are all of one length
            factor = read_columns(_monitor_files(self._folder)[0], ["l"])["l"][0]
        if not self.params and _COUNTS_PER_RANK & set(self._logged):
            factor *= 1 + len(list(self._folder.glob("log-rank*.txt")))
        return factor


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    """Each path is a run folder, a log file, or a folder with runs somewhere below it."""
    found: dict[Path, Run] = {}
    for path in (Path(path).expanduser() for path in paths):
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist")
        files = _log_files(path) if path.is_dir() else [path]
        runs = [Run(path, files)] if files else list(_runs_below(path))
        if not runs:
            raise UsageError(
                f"{path} is no run and holds none: found no rows in a progress.csv, "
                "progress.json or monitor.csv"
            )
        for run in runs:
            found.setdefault(run._files[0].resolve(), run)
    return list(found.values())


def shared_scores(runs: Sequence[Run]) -> list[str]:
    """Those of the usual scores that every run has, the most telling first."""
    if scores := [key for key in SCORES if all(key in run.keys for run in runs)]:
        return scores
    common = set.intersection(*(set(run.keys) for run in runs))
    raise UsageError(
        "found no return or success rate that every run has logged; "
        f"choose a --key from those that all have: {', '.join(sorted(common)) or 'none'}"
    )


def _runs_below(root: Path) -> Iterator[Run]:
    for folder, subfolders, _ in os.walk(root):
        subfolders.sort()
        if files := _log_files(Path(folder)):
            subfolders.clear()  # such as the log of an abandoned start
            if any(map(has_rows, files)):
                yield Run(Path(folder), files)
            else:
                note(f"left out {folder}, which has logged nothing yet")


def _filled_in(seconds: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """SB3 writes its test scores in rows that have no time."""
    known = np.flatnonzero(np.isfinite(seconds) & np.isfinite(steps))
    if not len(known):
        return seconds
    known = known[np.argsort(steps[known])]
    return np.where(np.isnan(seconds), np.interp(steps, steps[known], seconds[known]), seconds)


def _log_files(folder: Path) -> list[Path]:
    logs = [folder / "progress.csv", folder / "progress.json"]
    return [path for path in logs if os.path.isfile(path)][:1] or _monitor_files(folder)


def _monitor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*monitor.csv"))


def _merge_monitors(files: list[Path]) -> Columns:
    """The episodes of all workers, in the order in which they ended."""
    starts, parts = np.array([_start_time(path) for path in files]), []
    for path, start in zip(files, starts - starts.min(), strict=True):
        with suppress(NoRowsError):  # a worker that is still in its first episode
            part = read_columns(path, ["r", "l", "t"])
            parts.append(part | {"t": part["t"] + start})
    if not parts:
        raise NoRowsError(files[0])
    rewards, lengths, times = (np.concatenate([part[key] for part in parts]) for key in "rlt")
    order = np.argsort(times, kind="stable")
    return {
        STEPS: lengths[order].cumsum(),
        SECONDS: times[order],
        "train/return": trailing_mean(rewards[order], _EPISODES_AVERAGED),
    }


def _start_time(monitor: Path) -> float:
    with monitor.open("rb") as file:
        found = re.search(rb't_start"+: *(\d+\.?\d*)', file.readline())
    return float(found[1]) if found else 0.0
