"""Saves and reads a run's checkpoints.

A checkpoint on disk is a numbered folder with one file for the learner and one per worker. A rank
with many workers writes one file for all of them.
"""

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from mpirl.errors import TrainingError, UsageError
from mpirl.mpi.faults import shared
from mpirl.mpi.watchdog import extended_timeout
from mpirl.mpi.world import World
from mpirl.storage.file_format import DamagedFileError, FileFormat
from mpirl.storage.migrations import checkpoint_from_format_1, checkpoint_from_format_2
from mpirl.storage.state import State

CHECKPOINT_FILE = FileFormat(
    "mpirl checkpoint file",
    version=3,
    upgrades={1: checkpoint_from_format_1, 2: checkpoint_from_format_2},
)
KEPT = 2  # the number of checkpoints that stay on disk
_LEARNER = "learner.pt"
_MOST_WORKER_FILES = 32  # of one rank


def _worker_files(workers: Mapping[int, State]) -> dict[str, State]:
    """Return the content of the files for a rank's workers, whose indices are consecutive."""
    if len(workers) <= _MOST_WORKER_FILES:
        return {f"worker-{index}.pt": state for index, state in workers.items()}
    return {f"workers-{min(workers)}-{max(workers)}.pt": {"workers": dict(workers)}}


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint as it was read from disk: the learner's state and that of some workers."""

    path: Path
    learner: State
    workers: dict[int, State]  # those that this rank asked for
    notes: list[str]  # a line for the user on each newer checkpoint that was damaged


class Checkpoints:
    """Saves a run's checkpoints, keeps the last ones and finds the newest that is whole."""

    def __init__(self, run_folder: Path, world: World) -> None:
        self.folder = run_folder / "checkpoints"
        self._world = world
        self._damaged: list[Path] = []

    def save(self, learner: State, workers: Mapping[int, State]) -> None:
        """Write a new checkpoint, and remove outdated ones. Collective.

        The checkpoint gets its number only once every rank's files are on disk.
        """
        world = self._world
        number = 1 + max((int(path.name) for path in self._listed()), default=0)
        # A new name each time, so that no host has cached what an earlier job left under it.
        name = world.broadcast_object(f"unfinished-{os.urandom(4).hex()}")
        unfinished = self.folder / name
        files = _worker_files(workers)
        if world.rank == 0:
            self._remove(self.folder.glob("unfinished-*"))
            files[_LEARNER] = learner
        world.barrier()
        try:
            unfinished.mkdir(parents=True, exist_ok=True)
            for file_name, state in files.items():
                with extended_timeout():
                    CHECKPOINT_FILE.write(unfinished / file_name, {"state": state})
        except OSError as error:
            self._remove([unfinished])
            raise TrainingError(
                f"cannot save a checkpoint in {self.folder}: {error.strerror}; "
                "the one before is whole"
            ) from error
        world.barrier()
        if world.rank == 0:
            self._publish(unfinished, self.folder / f"{number:06d}")
        world.barrier()

    def exist(self) -> bool:
        """Tell whether the run has saved any checkpoint, without reading one. Collective."""
        return bool(self._listed())

    def newest(self, workers: Iterable[int]) -> Checkpoint | None:
        """Read the newest checkpoint that is whole on all ranks, if there is one. Collective.

        `workers` are the indices of the workers whose states this rank needs.
        """
        world = self._world
        workers = list(workers)
        skipped: list[str] = []
        for path in reversed(self._listed()):
            checkpoint = None
            damage = None
            refusal = None
            try:
                states = self._read_workers(path, workers)
                notes = [f"{line}; used the older {path}" for line in skipped]
                checkpoint = Checkpoint(path, self._read(path / _LEARNER), states, notes)
            except DamagedFileError as error:
                damage = str(error)
            except UsageError as error:
                refusal = str(error)
            refusals, damages = zip(*world.allgather((refusal, damage)), strict=True)
            if any(refusals):
                raise shared(UsageError(next(filter(None, refusals))))
            if not any(damages):
                return checkpoint
            self._damaged.append(path)
            skipped.append(f"skipped a damaged checkpoint: {next(filter(None, damages))}")
        if skipped:
            raise shared(UsageError(f"no checkpoint in {self.folder} is whole; {skipped[0]}"))
        return None

    def _listed(self) -> list[Path]:
        """List the run's checkpoint folders as rank 0 sees them, oldest first. Collective."""
        found = (path for path in self.folder.glob("*") if path.name.isdecimal())
        return self._world.broadcast_object(sorted(found, key=lambda path: int(path.name)))

    def _read_workers(self, folder: Path, indices: list[int]) -> dict[int, State]:
        states: dict[int, State] = {}
        for file in folder.glob("workers-*-*.pt"):
            first, last = map(int, file.stem.split("-")[1:])
            if any(first <= index <= last for index in indices):
                states |= self._read(file)["workers"]
        return {
            i: states[i] if i in states else self._read(folder / f"worker-{i}.pt") for i in indices
        }

    def _read(self, path: Path) -> State:
        with extended_timeout():
            return CHECKPOINT_FILE.read(path)["state"]

    def _publish(self, unfinished: Path, final: Path) -> None:
        """Rename a fully written checkpoint to its number, and remove outdated or damaged ones."""
        _sync_folder(unfinished)
        unfinished.rename(final)
        _sync_folder(self.folder)
        numbered = {int(p.name): p for p in self.folder.glob("*") if p.name.isdecimal()}
        whole = [path for _, path in sorted(numbered.items()) if path not in self._damaged]
        # Renamed first, so that a kill cannot leave half a checkpoint under a valid name.
        outdated = [path for path in numbered.values() if path not in whole[-KEPT:]]
        self._remove([path.rename(path.with_name(f"unfinished-{path.name}")) for path in outdated])

    def _remove(self, paths: Iterable[Path]) -> None:
        with extended_timeout():
            for path in paths:
                shutil.rmtree(path, ignore_errors=True)


def read_newest_checkpoint(run_folder: Path, workers: Iterable[int] = ()) -> Checkpoint | None:
    """Read a run's newest whole checkpoint without MPI, and name on stderr any that was skipped."""
    checkpoint = Checkpoints(run_folder, World(None)).newest(workers)
    if checkpoint is not None:
        for note in checkpoint.notes:
            print(f"note: {note}", file=sys.stderr)
    return checkpoint


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
