"""Finding runs, and reading their logs under mpirl's keys, whichever library wrote them."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from mpirl.errors import UsageError
from mpirl.results import monitors
from mpirl.results.curves import Curve, trailing_mean
from mpirl.results.keys import (
    DEFAULT_SCORES,
    EPISODES,
    FOREIGN_NAMES,
    ROW_COUNTERS,
    SECONDS,
    STEPS,
    UPDATES,
    normalized,
)
from mpirl.results.row_order import chronological_order, continued
from mpirl.results.tables import LogColumns, has_rows, opened, read_columns, read_keys
from mpirl.results.text import note, printable, setting_text

# What measures how far a run has come, in order of preference.
_PROGRESS_KEYS = (STEPS, EPISODES, "epoch")
_BASELINES_HER_KEY = "test/episode"  # no other library logs it
# Keys that give away baselines' HER, PPO and DDPG, whose counts are those of one rank.
_KEYS_OF_PER_RANK_LOGS = (_BASELINES_HER_KEY, "eprewmean", "total/duration")
# Keys that give away mpirl and baselines' TRPO, which also log eprewmean, but count all ranks.
_KEYS_OF_TOTAL_LOGS = (SECONDS, "TimestepsSoFar")
_ENV_ID = re.compile(r"[A-Z][a-z][A-Za-z0-9]*-v\d+")  # such as HalfCheetah-v5


class LoggedRun:
    """One training run as its files record it: its settings, and the curves in its log.

    `files` is either one progress file, or the monitor files of a run that has no other log.
    `keys` lists what the run can give curves of. A key may be asked for in any letter case.
    """

    def __init__(self, path: Path, files: list[Path]) -> None:
        self.path = path
        self.log_file = files[0]
        self._folder = self.log_file.parent
        header = read_keys(self.log_file)
        if monitors.is_monitor_header(header):
            self._monitors = files
            header = []
        else:
            self._monitors = monitors.find_monitors(self._folder)
        self._logged = {normalized(name): name for name in header}
        self._column_names = self._name_columns(header)
        self._monitor_keys = self._find_monitor_keys()
        self.keys = sorted({*self._column_names, *self._monitor_keys})

    @property
    def location(self) -> Path:
        """The run's absolute path. For a file named progress.*, that is the path of its folder."""
        absolute = Path(os.path.abspath(self.path))
        return absolute.parent if absolute.stem == "progress" else absolute

    @property
    def name(self) -> str:
        """The name of the run's folder or file, in printable characters."""
        return printable(self.location.name)

    @property
    def params(self) -> dict[str, Any]:
        """The settings in the run's params.json. They are empty unless mpirl made the run."""
        return self._any_params if "format_version" in self._any_params else {}

    @property
    def is_offline(self) -> bool:
        """Whether the run learned from a dataset, so that its updates stand in for steps."""
        return bool(self.params.get("dataset"))

    @cached_property
    def env(self) -> str | None:
        """The environment's name, from the run's files or else from the names of its folders."""
        if self.params:
            return setting_text(self.params.get("env"))
        name = self._any_params.get("env_name")  # baselines' HER writes it
        if not name and self._monitors:
            name = monitors.monitor_env(self._monitors[0])
        if not name:
            in_path = _ENV_ID.findall("/".join(self.location.parts[-3:]))
            name = in_path[-1] if in_path else None
        return setting_text(name) if name else None

    def has(self, key: str) -> bool:
        """Tell whether the run has logged this key."""
        return self._find_key(key) is not None

    def curves(
        self, keys: Sequence[str], axes: Sequence[str], smooth: int = 1
    ) -> dict[tuple[str, str], Curve]:
        """Read the run's curve of each logged key against each x axis, such as steps or seconds.

        Rows that lack either value are left out. Each value is the mean of the last `smooth` that
        were logged.
        """
        own_key = {key: self._require_key(key) for key in (*axes, *keys)}
        in_progress = [key for key in own_key.values() if key in self._column_names]
        progress = self._read_progress(in_progress) if in_progress else {}
        needs_monitors = len(in_progress) < len(own_key)
        episodes = monitors.read_episodes(self._monitors) if needs_monitors else {}
        curves = {}
        for key in keys:
            columns = progress if own_key[key] in progress else episodes
            y = columns[own_key[key]]
            for axis in axes:
                x = columns.get(own_key[axis], np.full_like(y, np.nan))
                rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
                rows = rows[np.argsort(x[rows], kind="stable")]
                curves[key, axis] = Curve(x[rows], trailing_mean(y[rows], smooth))
        return curves

    @cached_property
    def _any_params(self) -> dict[str, Any]:
        """The contents of params.json, whichever library wrote it."""
        path = self._folder / "params.json"
        try:
            params = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot read {path}: {error}") from error
        return params if isinstance(params, dict) else {}

    def _find_key(self, key: str) -> str | None:
        """Return the run's own spelling of a logged key, whatever the letter case, or None."""
        if key in self.keys:
            return key
        return next((own for own in self.keys if normalized(own) == normalized(key)), None)

    def _require_key(self, key: str) -> str:
        found = self._find_key(key)
        if found is None:
            raise UsageError(f"{self.path} never logged {key}; it has {', '.join(self.keys)}")
        return found

    def _first_logged(self, names: Iterable[str]) -> str | None:
        """Return the first of `names` that is a column of the run's log, as the file spells it."""
        return next(filter(None, (self._logged.get(normalized(name)) for name in names)), None)

    def _name_columns(self, header: list[str]) -> dict[str, str]:
        """Map each of mpirl's metric names to the column of the run's log that holds it."""
        columns = {name: name for name in header}
        for key in (*FOREIGN_NAMES, *_PROGRESS_KEYS, UPDATES):
            column = self._first_logged([key, *FOREIGN_NAMES.get(key, ())])
            if key not in columns and column is not None:
                if normalized(column) == key:
                    del columns[column]
                columns[key] = column
        if self.is_offline and UPDATES in columns:
            columns[STEPS] = columns[UPDATES]
        if STEPS not in columns and EPISODES in columns and self._episode_length:
            columns[STEPS] = columns[EPISODES]
        return columns

    def _find_monitor_keys(self) -> list[str]:
        """Return the metrics that the run's per-episode monitor files add to its main log."""
        # mpirl logs all of them itself, and baselines' HER mixes test episodes into its monitors.
        if self._logged and (self.params or self._first_logged([_BASELINES_HER_KEY])):
            return []
        return monitors.monitor_keys(self._monitors)

    @cached_property
    def _episode_length(self) -> float | None:
        """The steps in each episode of baselines' HER, which logs only its count of episodes."""
        length = monitors.episode_length(self._monitors)
        text_log = self._folder / "log.txt"
        if length is None and text_log.is_file():
            with opened(text_log) as file:  # it begins with the settings, of which T is the length
                found = re.search(r"(?m)^T: (\d+)$", "".join(islice(file, 200)))
            length = float(found[1]) if found else None
        return length

    def _read_progress(self, keys: list[str]) -> LogColumns:
        """Read `keys` from the run's main log, in order of time, with counters that only rise."""
        names = self._column_names
        columns = self._read_in_order([names[key] for key in keys])
        by_key = {key: columns[name] for key, name in names.items() if name in columns}

        ranks = self._ranks_to_add_up()
        for key in by_key.keys() & {STEPS, EPISODES}:
            by_key[key] = by_key[key] * ranks
        if STEPS in by_key and names[STEPS] == names.get(EPISODES):
            by_key[STEPS] = by_key[STEPS] * self._episode_length
        if SECONDS in by_key and STEPS in by_key:
            by_key[SECONDS] = _interpolate_gaps(by_key[SECONDS], by_key[STEPS])
        return by_key

    def _read_in_order(self, wanted: list[str]) -> LogColumns:
        """Read columns of the run's log in order of time, with counters continued over restarts."""
        names = self._column_names
        progress = next((names[key] for key in _PROGRESS_KEYS if key in names), None)
        if progress is None:
            return read_columns(self.log_file, wanted)
        row_counter = self._first_logged(ROW_COUNTERS) or progress
        columns = read_columns(self.log_file, [*wanted, progress, row_counter])
        counted = np.flatnonzero(np.isfinite(columns[progress]))
        row_numbers = None if row_counter == progress else columns[row_counter][counted]
        order, restarts = chronological_order(
            self.log_file, columns[progress][counted], row_numbers
        )
        columns = {name: values[counted[order]] for name, values in columns.items()}
        for name in columns.keys() & {progress, row_counter, names.get(SECONDS)}:
            columns[name] = continued(columns[name], restarts)
        return columns

    def _ranks_to_add_up(self) -> int:
        """Return the factor that turns a log's step counts into totals over all MPI ranks."""
        counts_one_rank = (
            not self.params
            and self._first_logged(_KEYS_OF_PER_RANK_LOGS)
            and not self._first_logged(_KEYS_OF_TOTAL_LOGS)
        )
        return 1 + len(list(self._folder.glob("log-rank*.txt"))) if counts_one_rank else 1


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[LoggedRun]:
    """Return the runs at `paths`, each once.

    A path is a run folder, a log file, or a folder with runs somewhere below it.
    """
    found: dict[Path, LoggedRun] = {}
    for given in paths:
        path = Path(given).expanduser()
        if not os.path.exists(path):
            raise UsageError(f"{path} does not exist")
        files = _log_files(path) if path.is_dir() else [path]
        runs = [LoggedRun(path, files)] if files else list(_runs_below(path))
        if not runs:
            raise UsageError(
                f"{path} is no run and holds none: found no rows in a progress.csv, "
                "progress.json or monitor.csv"
            )
        for run in runs:
            if not run.keys:
                raise UsageError(f"{run.path} has no finished episode yet")
            found.setdefault(run.log_file.resolve(), run)
    return list(found.values())


def shared_scores(runs: Sequence[LoggedRun]) -> list[str]:
    """Return the success rates and returns that every run has logged, the most telling first."""
    scores = [key for key in DEFAULT_SCORES if all(run.has(key) for run in runs)]
    if scores:
        return scores
    common = [key for key in runs[0].keys if all(run.has(key) for run in runs)]
    raise UsageError(
        "found no return or success rate that every run has logged; "
        f"choose a --key from those that all have: {', '.join(common) or 'none'}"
    )


def progress_key(runs: Sequence[LoggedRun]) -> str:
    """Return the key that says how far each run has come: steps, or else episodes or epochs."""
    return next((key for key in _PROGRESS_KEYS if all(run.has(key) for run in runs)), STEPS)


def _runs_below(root: Path) -> Iterator[LoggedRun]:
    for folder, subfolders, _ in os.walk(root):
        subfolders.sort()
        if files := _log_files(Path(folder)):
            subfolders.clear()  # a log below a run is no second run, but an abandoned start
            if any(map(has_rows, files)):
                yield LoggedRun(Path(folder), files)
            else:
                note(f"left out {folder}, which has logged nothing yet")


def _interpolate_gaps(seconds: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Interpolate the seconds of log rows that have none, as Stable-Baselines3's test scores."""
    is_known = np.isfinite(seconds)
    if not is_known.any():
        return seconds
    return np.where(is_known, seconds, np.interp(steps, steps[is_known], seconds[is_known]))


def _log_files(folder: Path) -> list[Path]:
    """Return a run folder's log: its progress file, or its monitor files if only they have rows."""
    candidates = [folder / "progress.csv", folder / "progress.json"]
    progress = [path for path in candidates if os.path.isfile(path)][:1]
    if progress and has_rows(progress[0]):
        return progress
    monitor_files = monitors.find_monitors(folder)
    return [path for path in monitor_files if has_rows(path)] or progress or monitor_files
