"""Starts and ends the child processes that send a run's log to its trackers."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mpirl import logger
from mpirl.mpi.launcher import child_environment
from mpirl.mpi.processes import kill_tree

SERVICES = "wandb", "mlflow"
FOLDER = "tracking"  # within the run folder
GRACE_SECONDS = 60  # for the last rows, once training is over
FINISHED = b"f"  # what a child reads last if the run has spent its budget


@dataclass(frozen=True)
class TrackedRun:
    """All that a tracker is told of a run, beside the rows of its log."""

    folder: str
    name: str
    settings: dict[str, Any]
    step_key: str  # the column that is the x-axis

    @property
    def own_folder(self) -> Path:
        """The subfolder that holds the run's ids and the trackers' files."""
        return Path(self.folder, FOLDER)


@contextmanager
def tracking(
    run: TrackedRun, services: Sequence[str], is_finished: Callable[[], bool]
) -> Iterator[None]:
    """Send the log to these services during the block, and what is left of it at the end."""
    children: dict[str, subprocess.Popen[bytes]] = {}
    for service in services:
        try:
            children[service] = _start(service, run)
        except OSError as error:
            logger.warn(f"cannot start the tracker {service}: {error}")
    try:
        yield
    finally:
        for child in children.values():
            assert child.stdin is not None
            # Closing its input tells it to end, as this process's death would.
            with suppress(OSError), child.stdin:
                child.stdin.write(FINISHED if is_finished() else b"")
        for service, child in children.items():
            if child.poll() is None:
                logger.log(f"sending the last rows to {service}, for at most {GRACE_SECONDS} s")
            with suppress(subprocess.TimeoutExpired):
                child.wait(GRACE_SECONDS + 5)
            if child.returncode != 0:
                kill_tree(child)
                logger.warn(f"{service} may lack some rows; a --resume of the run sends them")


def _start(service: str, run: TrackedRun) -> subprocess.Popen[bytes]:
    child = subprocess.Popen(
        [sys.executable, "-m", "mpirl.tracking", service],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        env=child_environment(),
        start_new_session=True,  # a signal that stops the run must leave it time to finish
    )
    assert child.stdin is not None
    child.stdin.write(json.dumps(asdict(run)).encode() + b"\n")
    child.stdin.flush()
    return child
