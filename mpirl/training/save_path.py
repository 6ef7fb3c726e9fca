"""Writes the copy of a run's final policy that `--save_path` asks for, sparing other files.

The copy records the settings that made it. A later launch replaces it only if it repeats or
continues that experiment, so no other run's policy and no file of the user's is ever lost.
"""

import hashlib
import json
import os
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from mpirl.config.files import PARAMS, plain
from mpirl.errors import UsageError
from mpirl.files import require_writable
from mpirl.policy.policy import LATEST_POLICY, POLICY_FILE, Policy
from mpirl.settings import Settings
from mpirl.training.folder import belongs_to_run, experiment_settings

_MADE_BY = "made_by"  # the entry of the policy file that holds the record
_STARTING_POINTS = ("load_path", "init_from")


class SavePath:
    """Checks and writes the copy of a run's final policy at `settings.save_path`.

    Create it before the launch writes to the folder, while that still tells a resume from a start.
    """

    def __init__(self, folder: Path, settings: Settings) -> None:
        assert settings.save_path is not None
        self._path = Path(settings.save_path)
        self._folder = folder
        self._settings = settings
        self._is_resumed = settings.resume and (folder / PARAMS).exists()
        self._is_latest_policy = _located(self._path) == _located(folder / LATEST_POLICY)
        values = plain(settings)
        # Digests, since policies are passed around, and settings hold paths and private options.
        self._experiment = {
            name: hashlib.sha256(json.dumps(values[name], sort_keys=True).encode()).hexdigest()[:16]
            for name in (*experiment_settings(settings), *_STARTING_POINTS)
        }

    def require_harmless(self) -> None:
        """Refuse a --save_path at which the final policy would overwrite something else."""
        if self._is_latest_policy:  # which gets the final policy anyway
            return
        if self._path.is_dir():
            raise UsageError(f"save_path must name a file, but {self._path} is a folder")
        if loss := self._what_would_be_lost():
            raise UsageError(f"save_path {self._path} {loss}: choose another name")

    def prepare(self) -> None:
        """Check before training that the final policy can be written to --save_path.

        If the file there is the run's own but has no record of its settings, it is given one.
        """
        self.require_harmless()
        if self._is_latest_policy:
            return
        require_writable(self._path)
        content = _read_policy(self._path)
        if content is not None and _MADE_BY not in content:
            # It equals the run's latest policy only until training goes on.
            self._write(content, done=0)

    def save(self, policy: Policy, done: int) -> None:
        """Write the final policy to --save_path. `done` is how many steps it was trained for."""
        if not self._is_latest_policy:
            self._write(policy.snapshot(), done)

    def _write(self, content: dict[str, Any], done: int) -> None:
        budget = self._settings.num_timesteps
        record = {"experiment": self._experiment, "budget": budget, "done": done}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        POLICY_FILE.write(self._path, content | {_MADE_BY: record}, self._is_own)

    def _what_would_be_lost(self) -> str | None:
        """Say what writing the policy to --save_path would destroy, or return None if nothing."""
        path = _located(self._path)
        folder = self._folder.resolve()
        if path.is_relative_to(folder) and belongs_to_run(path.relative_to(folder)):
            return "is a name that the run needs for its own files"
        if not os.path.lexists(path):
            return None
        for name, source in self._inputs().items():
            if path.exists() and source.exists() and path.samefile(source):
                return f"is also the run's {name}, which is never replaced"
        if self._is_own(path):
            return None
        return "holds another run's policy" if _read_policy(path) else "exists and is not a policy"

    def _inputs(self) -> dict[str, Path]:
        """Return the paths that the run reads, by the names of their settings."""
        names = (setting.name for setting in fields(self._settings) if setting.metadata.get("path"))
        paths = {name: getattr(self._settings, name) for name in names if name != "save_path"}
        return {name: Path(path) for name, path in paths.items() if path is not None}

    def _is_own(self, path: Path) -> bool:
        """Tell whether the policy file at `path` is of this same experiment, and may be replaced.

        It is if this launch repeats or continues the run that wrote it.
        """
        content = _read_policy(path)
        if content is None:
            return False
        if _MADE_BY not in content:  # as in the files of the first release
            latest = _read_policy(self._folder / LATEST_POLICY)
            return latest is not None and _equal_weights(content["weights"], latest["weights"])
        record = content[_MADE_BY]
        budget = self._settings.num_timesteps
        # A setting that is newer than the file has a default that does what that run did.
        shared = record["experiment"].keys() & self._experiment.keys()
        if any(record["experiment"][name] != self._experiment[name] for name in shared):
            return False
        return bool(record["done"] <= budget if self._is_resumed else record["budget"] == budget)


def _located(path: Path) -> Path:
    """Resolve the symbolic links among a path's folders, but not a link at the path itself.

    Such a link would be replaced by a write, and not followed.
    """
    return path.parent.resolve() / path.name


def _read_policy(path: Path) -> dict[str, Any] | None:
    try:
        return POLICY_FILE.read(path) if path.is_file() else None
    except UsageError:
        return None


def _equal_weights(ours: dict[str, torch.Tensor], theirs: dict[str, torch.Tensor]) -> bool:
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
