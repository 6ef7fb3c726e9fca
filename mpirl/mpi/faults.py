"""Guards that turn a fault on any rank into one report and the end of the whole job.

`run_main` guards a command, `abort_on_error` a block that has collectives, and `together` a block
of start-up that has none. `abort.py` has the protocol by which failing ranks elect one to report.
"""

from __future__ import annotations

import faulthandler
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NoReturn, TypeVar

from mpirl.errors import UsageError
from mpirl.mpi import abort
from mpirl.mpi.launcher import launcher_size

if TYPE_CHECKING:
    from mpirl.mpi.world import World

E = TypeVar("E", bound=BaseException)


def blame(error: E, rank: int, host: str) -> E:
    """Mark an error as caused by a given rank, which need not be the one that raises it."""
    vars(error).setdefault("culprit", (rank, host))
    return error


def shared(error: UsageError) -> UsageError:
    """Mark an error as one that every rank is known to be raising."""
    vars(error)["shared"] = True
    return error


@contextmanager
def together(world: World) -> Iterator[None]:
    """Run a block without collectives on every rank, then agree on whether any rank failed in it.

    The ranks wait for each other, however late one is. A UsageError is raised if all ranks have
    one. Any other failure ends the job. Collective.
    """
    error = None
    try:
        yield
    except UsageError as caught:
        error = caught
    except BaseException as caught:
        if world.size > 1:
            fail(caught)
        raise
    failed = world.allgather(error is not None)
    if error is not None and all(failed):
        raise shared(error)
    if error is not None and world.rank == failed.index(True):
        abort.end_job(abort.describe(error))
    if any(failed):
        abort.await_the_end("another rank failed during start-up")


@contextmanager
def abort_on_error() -> Iterator[None]:
    """End the whole job if the block raises.

    The exception passes instead if the job has one rank, or if all ranks raise a UsageError.
    """
    try:
        yield
    except BaseException as error:
        if isinstance(error, SystemExit):  # even sys.exit(0) in an environment is a failed run
            blame(error, *abort.this_rank())
        _join_peers(error)
        if abort.has_peers() and "shared" not in vars(error):
            abort.end_job_unless_all(abort.USAGE if isinstance(error, UsageError) else None, error)
            vars(error)["shared"] = True
        raise


def run_main(main: Callable[[], int]) -> NoReturn:
    """Run a command, and exit with its status or with one report of what went wrong."""
    if not faulthandler.is_enabled():
        faulthandler.enable(abort.report_descriptor)
    try:
        status = main()
    except BaseException as error:
        if not abort.is_success(error):
            _join_peers(error)
        status = abort.exit_status(error)
    sys.exit(status)


def fail(error: BaseException) -> NoReturn:
    """End the job now, with one report even if other ranks are failing too or MPI is unstarted."""
    _join_peers(error)
    abort.end_job_for(error)


def _join_peers(error: BaseException) -> None:
    """Start MPI if this rank has failed before doing so: the others may be waiting in MPI_Init."""
    if not abort.has_peers() and launcher_size() > 1 and "mpi4py.MPI" not in sys.modules:
        from mpirl.mpi.processes import kill_tree
        from mpirl.mpi.world import get_world

        # MPI_Init holds the GIL, for ever if the others have left, so the timer is a process.
        script = 'sleep 30 >/dev/null 2>&1; printf %s "$1" >&2; kill -9 $PPID'
        timer = subprocess.Popen(["sh", "-c", script, "sh", abort.describe(error)[-10_000:]])
        with suppress(UsageError):
            get_world()
        kill_tree(timer)
