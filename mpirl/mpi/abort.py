"""Ends a failed job with one report, written by one rank. `faults.py` builds its guards on this.

A failing rank cannot call a collective, since the others may be anywhere. So it sends each of them
a notice, and listens briefly for theirs. That tells it whether all ranks failed alike, and elects
the one rank that reports and aborts.
"""

from __future__ import annotations

import os
import socket
import sys
import time
import traceback
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from mpirl.errors import TrainingError, UsageError
from mpirl.files import is_full_disk
from mpirl.mpi.launcher import launcher_rank

if TYPE_CHECKING:
    from mpi4py import MPI

_NOTICE_TAG = 1
USAGE = "usage"  # the reason in the notice of a UsageError


class Peers(NamedTuple):
    """What a failing rank must know to reach the other ranks of its job."""

    rank: int
    size: int
    channel: MPI.Intracomm  # carries messages about faults, and no others
    local_processes: list[tuple[int, float]]  # the pid and start time of each rank on this host


_peers: Peers | None = None  # stays None in a job of one rank
report_descriptor = 2  # stderr, unless mpirl.launch collects the report in a file


def protect(peers: Peers) -> None:
    """Install a hook by which an uncaught exception ends the MPI job, so that no rank hangs."""
    global _peers
    _peers = peers
    sys.excepthook = _on_uncaught


def protect_without_notices() -> None:
    """Make an uncaught exception end the MPI job, when mpirl was given only subcommunicators.

    There is no channel for notices then, so every failing rank reports.
    """
    if _peers is None:
        sys.excepthook = lambda kind, error, trace: end_job(describe(error))


def has_peers() -> bool:
    """Return whether this process has joined a job of several ranks."""
    return _peers is not None


def channel_for_threads(comm: MPI.Intracomm | None) -> MPI.Intracomm | None:
    """Return the communicator for failure messages, if the watchdog's thread may use it.

    That needs `comm` to be the whole job, and MPI to allow several threads. Otherwise return None.
    """
    if _peers is None:
        return None
    mpi = sys.modules["mpi4py.MPI"]
    usable = comm is mpi.COMM_WORLD and mpi.Query_thread() == mpi.THREAD_MULTIPLE
    return _peers.channel if usable else None


def describe(error: BaseException) -> str:
    """Format an error as a report: a traceback if it helps, then a line with rank and cause."""
    rank, host = vars(error).get("culprit") or this_rank()
    if is_full_disk(error) and error.filename:  # which call was the one to notice is of no use
        return rank_line(rank, host, f"cannot write to {error.filename}: {error.strerror}")
    if isinstance(error, UsageError | TrainingError):
        notes = "".join(f"{note}\n" for note in getattr(error, "__notes__", []))
        origin = error.__cause__
        # A UsageError on one rank alone is no mere typo, so its origin is shown.
        if isinstance(error, UsageError) and origin and not is_full_disk(origin):
            notes += "".join(traceback.format_exception(origin, chain=False))
        return notes + rank_line(rank, host, str(error))
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    return "".join(traceback.format_exception(error)) + rank_line(rank, host, cause)


def rank_line(rank: int, host: str, cause: str) -> str:
    """Return the last line of an error report, which names the rank, its host and the cause."""
    return f"mpirl: rank {rank} on {host}: {_one_line(cause)}\n"


def this_rank() -> tuple[int, str]:
    """Return this process's rank and host, whether or not MPI has started."""
    rank = _peers.rank if _peers else launcher_rank()
    return rank, socket.gethostname()


def end_job(report: str) -> NoReturn:
    """Write an error report and abort every rank of the MPI job. Any thread may call it."""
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


def end_job_for(error: BaseException) -> NoReturn:
    """End the job because of an error, with one report even if other ranks are failing too."""
    end_job_unless_all(None, error)
    end_job(describe(error))


def is_success(error: BaseException) -> bool:
    """Return whether an exception is a plain `sys.exit(0)`, and not marked as a rank's failure."""
    return isinstance(error, SystemExit) and not error.code and "culprit" not in vars(error)


def exit_status(error: BaseException) -> int:
    """Return the exit status for an exception that all ranks share, or else abort the job.

    Only a usage error or a `sys.exit` can be shared in this way.
    """
    if is_success(error):
        return 0
    if (
        isinstance(error, SystemExit)
        and isinstance(error.code, int)
        and "culprit" not in vars(error)
    ):
        end_job_unless_all(f"exit {error.code}", error)
        return error.code
    if not isinstance(error, UsageError):
        end_job_for(error)
    end_job_unless_all(USAGE, error)
    rank, _ = this_rank()
    if rank == 0:
        _write(f"mpirl: {_one_line(str(error))}\n")
    elif _peers is None:
        time.sleep(3)  # a lone copy: some launchers kill the first copy when this one exits
    return 2


def end_job_unless_all(reason: str | None, error: BaseException) -> None:
    """End the job, unless this rank is alone or every rank fails about now for the same `reason`.

    A `reason` of None never counts as the same.
    """
    if _peers is None:
        return
    me, size, channel, _ = _peers
    others = [rank for rank in range(size) if rank != me]
    # A rank that was beaten to it never reports: the first may have stopped listening by now.
    late = any(channel.iprobe(tag=_NOTICE_TAG) for _ in range(10 * size))
    notices = {me: (late, reason)}
    sent = [channel.isend((late, reason), rank, _NOTICE_TAG) for rank in others]
    deadline = time.monotonic() + _seconds_to_listen(reason, error)
    while len(notices) < size and time.monotonic() < deadline:
        time.sleep(0.005)
        for rank in others:
            if rank not in notices and channel.iprobe(rank, _NOTICE_TAG):
                notices[rank] = channel.recv(source=rank, tag=_NOTICE_TAG)
    on_time = [rank for rank, (was_late, _) in notices.items() if not was_late]
    if reason and [theirs for _, theirs in notices.values()] == [reason] * size:
        sent[0].waitall(sent)
    elif not late and me == min(on_time):
        end_job(describe(error))
    else:
        await_the_end(f"{type(error).__name__}: {error}")


def await_the_end(cause: str) -> NoReturn:
    """Wait for another rank to report and end the job, and do so ourselves if it does not."""
    _kill_children()
    time.sleep(6)
    end_job(rank_line(*this_rank(), cause))


def _seconds_to_listen(reason: str | None, error: BaseException) -> float:
    """Return how long a failing rank waits to hear whether the other ranks have failed too.

    The likelier that is, the longer it waits.
    """
    if reason is None:
        return 0.3
    return 30 if "shared" in vars(error) else 3


def _on_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    status = exit_status(error)  # returns only if all ranks are here
    sys.stdout.flush()
    sys.modules["mpi4py.MPI"].Finalize()
    os._exit(status)  # a hook has no other way to choose the status


def _kill_children() -> None:
    """Kill the descendants of every rank on this host.

    Launchers end the ranks and their process groups, but miss children that left the group.
    """
    from mpirl.mpi.processes import kill_descendants

    kill_descendants(os.getpid())
    if _peers is not None:
        for pid, created in _peers.local_processes:
            kill_descendants(pid, created)


def _kill_neighbours() -> None:
    """Kill the other ranks on this host."""
    from mpirl.mpi.processes import kill_process

    if _peers is not None:
        for pid, created in _peers.local_processes:
            if pid != os.getpid():
                kill_process(pid, created)


def _one_line(text: str) -> str:
    return " ".join(line.strip() for line in text.splitlines() if line.strip())


def _write(report: str) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, RuntimeError):
            stream.flush()
    # Straight to the descriptor, in one piece: sys.stderr may be redirected into memory.
    with open(report_descriptor, "ab", closefd=False) as file:
        file.write(report.encode(errors="replace"))
