"""The run folder: who may write to it, and the policies in it."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from mpirl.errors import UsageError
from mpirl.nets.policy import BEST_POLICY, LATEST_POLICY, POLICY_FILE, Policy
from mpirl.rollout.episodes import Scores
from mpirl.settings import Settings
from mpirl.state import Stateful
from mpirl.training.config_files import PARAMS, plain, read_config
from mpirl.training.lock import LOCK_FILE, locked

_RESULTS = re.compile(
    r"(log(-rank\d+)?\.txt|progress(-rank\d+)?\.(csv|json)|tb(-rank\d+)?|.*monitor\.csv|policy_.*\.pt)"
    r"|videos|(object|dynamics|curiosity|pearl)_model\.pt"
)


def _results(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if _RESULTS.fullmatch(path.name)]


def _is_used(folder: Path) -> bool:
    """A script may have pointed the logger here already: text and empty files are no run."""
    rows = [path for path in _results(folder) if path.suffix != ".txt" and path.is_file()]
    started = (folder / PARAMS).exists() or (folder / "checkpoints").exists()
    return started or any(path.stat().st_size for path in rows)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make and lock the folder. One made for a run that is then refused goes again."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        try:
            yield
        finally:
            if is_new and [path.name for path in folder.rglob("*") if path.is_file()] == [
                LOCK_FILE
            ]:
                shutil.rmtree(folder, ignore_errors=True)


def changed_settings(folder: Path, settings: Settings) -> dict[str, tuple[Any, Any]]:
    """Old and new values of the settings that would alter the experiment in `folder`."""
    old, new = read_config(folder / PARAMS), plain(settings)
    fixed = (setting.name for setting in fields(settings) if not setting.metadata.get("free"))
    # A setting that is newer than the run has a default that does what the run did.
    return {name: (old[name], new[name]) for name in fixed if old.get(name, new[name]) != new[name]}


def require_usable(folder: Path, settings: Settings) -> None:
    """Refuse now what would harm another run, or fail when this one is over."""
    if settings.save_path is not None:
        file = Path(settings.save_path)
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.is_dir() or not os.access(file.parent, os.W_OK):
            raise UsageError(f"save_path must name a file that can be written, unlike {file}")
    if settings.resume and (folder / PARAMS).exists():
        changes = changed_settings(folder, settings)
        if changes:
            listed = "; ".join(f"{name} from {a} to {b}" for name, (a, b) in changes.items())
            raise UsageError(
                f"a resume cannot change {listed}: fork the run with --init_from={folder}"
            )
    elif _is_used(folder):
        cure = "it has no params.json to resume" if settings.resume else "add --resume"
        raise UsageError(f"{folder} already holds a run: {cure}, or choose another --log_path")


def set_results_aside(folder: Path) -> Path | None:
    """Clear the way for a run that has no checkpoint and starts again. Nothing is deleted."""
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
    """Keeps the latest, the best and the numbered policies. Only the writer touches files."""

    saved = ("_best_score", "_best")

    def __init__(self, folder: Path, interval: int, *, is_writer: bool) -> None:
        self._folder, self._interval, self._is_writer = folder, interval, is_writer
        self._best_score: list[float] = []
        self._best: dict[str, Any] = {}

    def forget_best(self) -> None:
        self._best_score = []

    def add(self, policy: Policy | None, epoch: int, scores: Scores) -> None:
        """The best has the highest success rate, then the highest return, then came last."""
        if policy is None:
            return
        score = [scores.get("success_rate", 0.0), scores.get("return", 0.0)]
        snapshot, names = policy.snapshot(), [LATEST_POLICY]
        if score >= self._best_score:
            self._best_score, self._best = score, snapshot
            names.append(BEST_POLICY)
        if self._interval and epoch % self._interval == 0:
            names.append(f"policy_{epoch}.pt")
        for name in names:
            self._write(name, snapshot)

    def write_current(self, policy: Policy | None) -> None:
        """Bring the latest and the best in line with a checkpoint, just saved or just loaded."""
        if policy is not None:
            self._write(LATEST_POLICY, policy.snapshot())
            self._write(BEST_POLICY, self._best)

    def _write(self, name: str, snapshot: dict[str, Any]) -> None:
        if self._is_writer:
            POLICY_FILE.write(self._folder / name, snapshot)
