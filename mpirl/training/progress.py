"""Shows a progress bar with the time left in training, if the output goes to a terminal."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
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
    for parent in psutil.Process().parents():
        if parent.name().startswith(_LAUNCHERS):
            return os.path.realpath(f"/proc/{parent.pid}/fd/1").startswith(("/dev/pts", "/dev/tty"))
    return sys.stdout.isatty()


@contextmanager
def progress_bar(stage: Stage, world: World) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Show a training progress bar on rank 0; yield a function that updates it from a log row."""
    shown = [stage.job.prefix + key for key in _SHOWN]
    with tqdm(
        total=stage.budget,
        initial=stage.done,
        disable=world.rank > 0 or not on_a_terminal(),
        file=sys.stdout,  # with the tables, since a launcher reorders two streams
        ncols=80,
        smoothing=0.05,
        bar_format="{percentage:3.0f}% |{bar}| {elapsed}, {remaining} left{postfix}",
    ) as bar:

        def show(row: Mapping[str, Any]) -> None:
            bar.set_postfix({key: row[key] for key in shown if key in row}, refresh=False)
            bar.update(stage.done - bar.n)

        yield show
