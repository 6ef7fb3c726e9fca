"""Trains the runs of a sweep on this machine's cores, a few at a time."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from mpirl.errors import STOPPED_EARLY
from mpirl.mpi import signals
from mpirl.mpi.launcher import NO_BINDING, child_environment, mpirun_command
from mpirl.mpi.world import World
from mpirl.results.text import printable
from mpirl.sweeps.points import SweepPoint

OUTPUT = "output.log"
_PR_SET_PDEATHSIG = 1  # asks Linux to signal a process when its parent dies


class LocalRunner:
    """Trains a sweep's runs as child processes, `jobs` at a time, each on `ranks` ranks.

    `failed` collects the points that ended with an error. One stopped by a signal has not failed.
    """

    def __init__(self, ranks: int, jobs: int | None) -> None:
        cores = World(None).cores
        self.jobs = jobs or max(1, cores // ranks)
        threads = {"OMP_NUM_THREADS": str(max(1, cores // (self.jobs * ranks)))}
        self._environment = threads | child_environment()
        if self.jobs > 1:  # a site's binding would put every run on the same cores
            self._environment |= NO_BINDING
        self._launcher = mpirun_command(ranks) if ranks > 1 else []
        self.failed: list[SweepPoint] = []

    def run(self, points: Iterable[SweepPoint]) -> None:
        """Train the sweep's unfinished runs. On a signal, they save and stop, and no more start."""
        waiting = deque(point for point in points if not point.is_finished())
        running: dict[subprocess.Popen[bytes], SweepPoint] = {}
        told_to_stop = False
        while running or (waiting and not signals.received()):
            if signals.received() and not told_to_stop:
                told_to_stop = True
                for child in running:
                    child.send_signal(signal.SIGUSR1)
            while waiting and len(running) < self.jobs and not signals.received():
                point = waiting.popleft()
                running[self._start(point)] = point
            time.sleep(0.1)
            for child in [child for child in running if child.poll() is not None]:
                self._report(running.pop(child), child.returncode, told_to_stop, len(waiting))

    def _start(self, point: SweepPoint) -> subprocess.Popen[bytes]:
        """Start or resume one run of the sweep, appending its output to a file in its folder."""
        prctl = getattr(ctypes.CDLL(None), "prctl", None)  # only Linux has it
        train = [sys.executable, "-m", "mpirl.run", *point.flags]
        point.folder.mkdir(parents=True, exist_ok=True)
        with (point.folder / OUTPUT).open("ab") as output:
            child = subprocess.Popen(
                [*self._launcher, *train, f"--log_path={point.folder}", "--resume"],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C would have Open MPI kill ranks before they save
                # If the sweep is killed outright, its runs save and stop too.
                preexec_fn=partial(prctl, _PR_SET_PDEATHSIG, signal.SIGUSR1) if prctl else None,
            )
        print(f"started  {point.name}", flush=True)
        return child

    def _report(self, point: SweepPoint, status: int, told_to_stop: bool, waiting: int) -> None:
        """Print how one run of the sweep ended, and remember it if it failed."""
        if status == 0:
            print(f"finished {point.name}; {waiting} waiting", flush=True)
        elif status == STOPPED_EARLY or told_to_stop:  # maybe before it could catch the signal
            print(f"stopped  {point.name}", flush=True)
        else:
            self.failed.append(point)
            log = point.folder / OUTPUT
            cause = _last_error(log) or f"exit status {status}"
            print(printable(f"FAILED   {point.name}: {cause}; see {log}"), flush=True)


def _last_error(log: Path) -> str:
    """Return the last error line in the output of a sweep's run, or an empty text."""
    with log.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - 4000))
        lines = file.read().decode(errors="replace").splitlines()
    # The banner begins with "mpirl: " too, and names the preset.
    errors = [line for line in lines if line.startswith("mpirl: ") and ", preset " not in line]
    return errors[-1].removeprefix("mpirl: ") if errors else ""
