"""Shows a progress bar with the time left in training, if the output goes to a terminal."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from tqdm import tqdm

from mpirl.engine.stage import Stage
from mpirl.mpi.world import World

_LAUNCHERS = ("mpirun", "mpiexec", "prterun", "orterun")
_SHOWN = ("test/success_rate", "test/return")


def on_a_terminal() -> bool:
    """Tell whether the job's output goes to a terminal.

    An MPI launcher gives its ranks pipes or terminals of its own, so its output decides.
    """
    with suppress(psutil.Error, OSError):  # a site may hide other users' processes
        process = psutil.Process()
        while process := process.parent():
            if process.name().startswith(_LAUNCHERS):
                return os.readlink(f"/proc/{process.pid}/fd/1").startswith(("/dev/pts", "/dev/tty"))
    return sys.stdout.isatty()


@contextmanager
def progress_bar(stage: Stage, world: World) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Show a training progress bar on rank 0; yield a function that updates it from a log row.

    Whatever goes wrong with the bar, training goes on without it.
    """
    shown = [stage.job.prefix + key for key in _SHOWN]
    bar = None
    with suppress(Exception):
        if world.rank == 0 and on_a_terminal():
            bar = tqdm(
                total=stage.budget,
                initial=stage.done,
                file=sys.stdout,  # with the tables, since a launcher reorders two streams
                ncols=80,
                smoothing=0.05,
                bar_format="{percentage:3.0f}% |{bar}| {elapsed}, {remaining} left{postfix}",
            )

    def show(row: Mapping[str, Any]) -> None:
        if bar is not None:
            with suppress(Exception):
                bar.set_postfix({key: row[key] for key in shown if key in row}, refresh=False)
                bar.update(stage.done - bar.n)

    try:
        yield show
    finally:
        if bar is not None:
            with suppress(Exception):
                bar.close()
