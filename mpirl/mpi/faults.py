"""Turns a fault on any rank into one report and the end of the whole job.

A failing rank cannot call a collective, since the others may be anywhere. So it sends each of them
a notice, and listens briefly for theirs. That tells it whether all ranks failed alike, and elects
the one rank that reports and aborts.
"""

from __future__ import annotations

import faulthandler
import os
import socket
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import TracebackType
from typing import TYPE_CHECKING, NoReturn, TypeVar

from mpirl.errors import TrainingError, UsageError
from mpirl.mpi.launcher import launcher_rank, launcher_size

if TYPE_CHECKING:
    from mpi4py import MPI

    from mpirl.mpi.world import World

E = TypeVar("E", bound=BaseException)

_NOTICE_TAG = 1
_USAGE = "usage"

_world: World | None = None  # both stay None in a job of one rank
_channel: MPI.Intracomm | None = None
report_descriptor = 2  # stderr, unless mpirl.launch collects the report in a file


def protect(world: World, channel: MPI.Intracomm) -> None:
    """From now on an uncaught exception ends the job, rather than leave the other ranks waiting."""
    global _world, _channel
    _world, _channel = world, channel
    sys.excepthook = _on_uncaught


def protect_without_notices() -> None:
    """The same for a job that only gives us subcommunicators. Every failing rank reports."""
    if _world is None:
        sys.excepthook = lambda kind, error, trace: end_job(describe(error))


def channel_for_threads(world: World) -> MPI.Intracomm | None:
    """The communicator for messages about faults, if a second thread may use it."""
    if world is not _world:
        return None
    mpi = sys.modules["mpi4py.MPI"]
    return _channel if mpi.Query_thread() == mpi.THREAD_MULTIPLE else None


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
    """Run a block that holds no collective, then agree on its outcome, however late a rank is."""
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
        end_job(describe(error))
    if any(failed):
        _await_the_end("another rank failed during start-up")


@contextmanager
def abort_on_error() -> Iterator[None]:
    """End the whole job on any exception, unless it is alone in it or a shared UsageError."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, SystemExit):  # even sys.exit(0) in an environment is a failed run
            blame(error, *_this_rank())
        if _has_peers(error) and "shared" not in vars(error):
            _end_job_unless_all(_USAGE if isinstance(error, UsageError) else None, error)
            vars(error)["shared"] = True
        raise


def run_main(main: Callable[[], int]) -> NoReturn:
    """Run a command, and exit with its status or with one report of what went wrong."""
    if not faulthandler.is_enabled():
        faulthandler.enable(report_descriptor)
    try:
        status = main()
    except BaseException as error:
        status = _settle(error)
    sys.exit(status)


def fail(error: BaseException) -> NoReturn:
    """End the job now, with one report even if other ranks are failing too."""
    if _has_peers(error):
        _end_job_unless_all(None, error)
    end_job(describe(error))


def describe(error: BaseException) -> str:
    """The report of a fault: a traceback if it helps, then the line that users grep for."""
    rank, host = vars(error).get("culprit") or _this_rank()
    if isinstance(error, UsageError | TrainingError):
        notes = "".join(f"{note}\n" for note in getattr(error, "__notes__", []))
        if isinstance(error, UsageError) and error.__cause__:  # on one rank, it is no mere typo
            notes += "".join(traceback.format_exception(error.__cause__, chain=False))
        return notes + rank_line(rank, host, str(error))
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    return "".join(traceback.format_exception(error)) + rank_line(rank, host, cause)


def rank_line(rank: int, host: str, cause: str) -> str:
    return f"mpirl: rank {rank} on {host}: {_one_line(cause)}\n"


def end_job(report: str) -> NoReturn:
    """Write a report and end every rank, from any thread."""
    try:
        _write(report)
        _kill_children()
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.size > 1:
            time.sleep(0.3)  # the launcher drops output that it has not forwarded yet
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # MPI's own message would bury ours
            mpi.COMM_WORLD.Abort(1)
            # MPICH's Abort returns. Exiting now would race with the launcher's clean-up, and if we
            # outlive the wait, that clean-up has failed.
            time.sleep(1.5)
            _kill_neighbours()
    finally:
        os._exit(1)


def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    status = _settle(error)  # returns only if all ranks are here
    sys.stdout.flush()
    sys.modules["mpi4py.MPI"].Finalize()
    os._exit(status)  # a hook has no other way to choose the status


def _settle(error: BaseException) -> int:
    """The exit status, if all ranks stop for the same plain reason. Otherwise end the job."""
    if isinstance(error, SystemExit) and "culprit" not in vars(error):
        if not error.code:
            return 0
        if isinstance(error.code, int):
            if _has_peers(error):
                _end_job_unless_all(f"exit {error.code}", error)
            return error.code
    if not isinstance(error, UsageError):
        fail(error)
    if _has_peers(error):
        _end_job_unless_all(_USAGE, error)
    if _this_rank()[0] == 0:
        _write(f"mpirl: {_one_line(str(error))}\n")
    elif _world is None:
        time.sleep(3)  # a lone copy: some launchers kill the first copy when this one exits
    return 2


def _has_peers(error: BaseException) -> bool:
    """Whether other ranks exist. Joins them if need be, as they may be waiting in MPI_Init."""
    if _world is None and launcher_size() > 1 and "mpi4py.MPI" not in sys.modules:
        from mpirl.mpi.processes import kill_tree
        from mpirl.mpi.world import get_world

        # MPI_Init holds the GIL, for ever if the others have left, so the timer is a process.
        script = 'sleep 30 >/dev/null 2>&1; printf %s "$1" >&2; kill -9 $PPID'
        timer = subprocess.Popen(["sh", "-c", script, "sh", describe(error)[-10_000:]])
        with suppress(UsageError):
            get_world()
        kill_tree(timer)
    return _world is not None


def _end_job_unless_all(reason: str | None, error: BaseException) -> None:
    """Return only if every rank fails about now for this same reason, which None never is."""
    assert _world is not None and _channel is not None
    others = [rank for rank in range(_world.size) if rank != _world.rank]
    # A rank that was beaten to it never reports: the first may have stopped listening by now.
    late = any(_channel.iprobe(tag=_NOTICE_TAG) for _ in range(10 * _world.size))
    notices = {_world.rank: (late, reason)}
    sent = [_channel.isend((late, reason), rank, _NOTICE_TAG) for rank in others]
    seconds = 0.3 if reason is None else 30 if "shared" in vars(error) else 3
    deadline = time.monotonic() + seconds
    while len(notices) < _world.size and time.monotonic() < deadline:
        time.sleep(0.005)
        for rank in others:
            if rank not in notices and _channel.iprobe(rank, _NOTICE_TAG):
                notices[rank] = _channel.recv(source=rank, tag=_NOTICE_TAG)
    if reason and [theirs for _, theirs in notices.values()] == [reason] * _world.size:
        sent[0].waitall(sent)
    elif not late and _world.rank == min(rank for rank in notices if not notices[rank][0]):
        end_job(describe(error))
    else:
        _await_the_end(f"{type(error).__name__}: {error}")


def _await_the_end(cause: str) -> NoReturn:
    """Leave the report to another rank, but do not rely on it."""
    _kill_children()
    time.sleep(6)
    end_job(rank_line(*_this_rank(), cause))


def _kill_children() -> None:
    """Launchers end the ranks and their process groups, but miss children that left the group."""
    from mpirl.mpi.processes import kill_descendants

    kill_descendants(os.getpid())
    for pid, created in _world.local_processes if _world else []:
        kill_descendants(pid, created)


def _kill_neighbours() -> None:
    from mpirl.mpi.processes import kill_process

    for pid, created in _world.local_processes if _world else []:
        if pid != os.getpid():
            kill_process(pid, created)


def _this_rank() -> tuple[int, str]:
    return (_world.rank if _world else launcher_rank()), socket.gethostname()


def _one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.splitlines() if line.strip())


def _write(report: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    # Straight to the descriptor, in one piece: sys.stderr may be redirected into memory.
    with open(report_descriptor, "ab", closefd=False) as file:
        file.write(report.encode(errors="replace"))
