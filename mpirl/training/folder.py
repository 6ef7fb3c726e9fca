"""These functions decide which run may use a folder, and keep the policy files in it."""

import itertools
import os
import re
import shlex
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from mpirl.algorithms import MODEL_FILES
from mpirl.config.files import PARAMS, plain, read_config, with_newer_settings
from mpirl.errors import UsageError
from mpirl.files import LOCK_FILE, STOP_FILE
from mpirl.mpi import signals
from mpirl.policy.policy import BEST_POLICY, LATEST_POLICY, POLICY_FILE, Policy
from mpirl.rollout.episodes import Scores
from mpirl.settings import Settings
from mpirl.storage.state import Stateful
from mpirl.tracking.children import FOLDER as TRACKING_FOLDER
from mpirl.training.lock import locked

SWEEP_PLAN = "sweep.json"  # the file that marks a sweep's folder
_RESULTS = re.compile(
    r"log(-rank\d+)?\.txt|progress(-rank\d+)?\.(csv|json)|tb(-rank\d+)?|.*monitor\.csv"
    r"|policy_(best|latest|\d+)\.pt|progress\.png|videos|" + "|".join(map(re.escape, MODEL_FILES))
)
_BOOKKEEPING = (PARAMS, LOCK_FILE, STOP_FILE, "checkpoints", "heartbeats", TRACKING_FOLDER)


def belongs_to_run(path: Path) -> bool:
    """Tell whether `path`, relative to a run folder, is a name that the run uses for its files."""
    return (
        not path.parts or path.parts[0] in _BOOKKEEPING or bool(_RESULTS.fullmatch(path.parts[0]))
    )


def _results(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if _RESULTS.fullmatch(path.name)]


def _sign_of_use(folder: Path) -> Path | None:
    """Return a file of earlier results in a folder, which a new run would alter, or None.

    A script may have pointed the logger here already, so text and empty files do not count.
    """
    files = (path for path in _results(folder) if path.suffix != ".txt" and path.is_file())
    filled = [path for path in files if path.stat().st_size]
    return next(filter(Path.exists, [folder / "checkpoints", *filled]), None)


def require_no_sweep(folder: Path) -> None:
    """Refuse to begin a single run in a sweep's folder, or in a folder of one setting's seeds."""
    if os.path.exists(folder / PARAMS):
        return
    is_group = os.path.exists(folder.parent / SWEEP_PLAN) and any(folder.glob("seed=*"))
    if is_group or os.path.exists(folder / SWEEP_PLAN):
        sweep = shlex.quote(str(folder.parent if is_group else folder))
        raise UsageError(
            f"{folder} holds a sweep's runs: choose another --log_path, "
            f"or continue the sweep with mpirl sweep --log_path={sweep} --resume"
        )


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make and lock a run folder for the block, and watch it for a stop file.

    A new folder is removed again if it stays empty.
    """
    require_no_sweep(folder)
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), signals.watching(folder / STOP_FILE):
        try:
            yield
        finally:
            if is_new and _holds_only_its_lock(folder):
                shutil.rmtree(folder, ignore_errors=True)


def _holds_only_its_lock(folder: Path) -> bool:
    return [path.name for path in folder.rglob("*") if path.is_file()] == [LOCK_FILE]


def experiment_settings(settings: Settings) -> list[str]:
    """Return the names of the settings that define the experiment, which a resume cannot change."""
    return [
        setting.name
        for setting in fields(settings)
        if not setting.metadata.get("may_change_on_resume")
    ]


def changed_settings(folder: Path, settings: Settings) -> dict[str, tuple[Any, Any]]:
    """Compare `settings` with those of the run in `folder`; return each change as (old, new).

    Only settings that define the experiment count.
    """
    old = with_newer_settings(read_config(folder / PARAMS))
    new = plain(settings)
    fixed = experiment_settings(settings)
    # A setting that is newer than the run takes the value that does what the run did.
    return {name: (old[name], new[name]) for name in fixed if old.get(name, new[name]) != new[name]}


def require_usable(folder: Path, settings: Settings) -> None:
    """Refuse a folder in which a run with these settings would harm another run."""
    if settings.resume and (folder / PARAMS).exists():
        changes = changed_settings(folder, settings)
        if changes:
            listed = "; ".join(f"{name} from {a} to {b}" for name, (a, b) in changes.items())
            raise UsageError(
                f"a resume cannot change {listed}: "
                f"fork the run with --init_from={shlex.quote(str(folder))}"
            )
    elif (folder / PARAMS).exists():
        raise UsageError(
            f"{folder} already holds a run: add --resume, or choose another --log_path"
        )
    elif used := _sign_of_use(folder):
        raise UsageError(
            f"{folder} already holds a run's {used.name}, and has no {PARAMS} to resume: "
            "choose another --log_path"
        )


def set_results_aside(folder: Path) -> Path | None:
    """Move the results of a run that has no checkpoint into a subfolder, and return that.

    The run then starts again, and nothing is deleted. Return None if there is nothing to move.
    """
    results = _results(folder)
    if not results or not (folder / PARAMS).exists():
        return None
    candidates = (folder / f"abandoned-{number}" for number in itertools.count(1))
    aside = next(path for path in candidates if not path.exists())
    aside.mkdir()
    for path in results:
        path.rename(aside / path.name)
    return aside


class PolicyFiles(Stateful):
    """Writes a run's latest, best and numbered policy files.

    Every rank tracks the best policy, but only the one with `is_writer` touches files.
    """

    saved = ("_best_score", "_best")

    def __init__(self, folder: Path, interval: int, *, is_writer: bool) -> None:
        self._folder = folder
        self._interval = interval
        self._is_writer = is_writer
        self._best_score: list[float] = []
        self._best: dict[str, Any] = {}

    def forget_best(self) -> None:
        """Forget the best test score so far, so that the next policy is saved as the best."""
        self._best_score = []

    def add(self, policy: Policy | None, epoch: int, scores: Scores) -> None:
        """Save an epoch's policy as the latest, and as the best or a numbered one if due.

        The best has the highest success rate, then the highest return, then came last.
        """
        if policy is None:
            return
        score = [scores.get("success_rate", 0.0), scores.get("return", 0.0)]
        snapshot = policy.snapshot()
        names = [LATEST_POLICY]
        if score >= self._best_score:
            self._best_score = score
            self._best = snapshot
            names.append(BEST_POLICY)
        if self._interval and epoch % self._interval == 0:
            names.append(f"policy_{epoch}.pt")
        for name in names:
            self._write(name, snapshot)

    def write_current(self, policy: Policy | None) -> None:
        """Rewrite the latest and best policy files to match a checkpoint just saved or loaded."""
        if policy is not None:
            latest = policy.snapshot()
            self._write(LATEST_POLICY, latest)
            # Not all of it: a checkpoint gives the spaces back with lists for tuples.
            best = {part: self._best[part] for part in ("network", "weights")}
            self._write(BEST_POLICY, latest | best)

    def _write(self, name: str, snapshot: dict[str, Any]) -> None:
        if self._is_writer:
            POLICY_FILE.write(self._folder / name, snapshot)
