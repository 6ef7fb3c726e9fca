"""Keeps two jobs out of one run folder, on network file systems too.

The holder keeps rewriting a counter in the lock file, and a newcomer watches whether that still
moves. No clocks are compared. On one host, `flock` spares that wait, since the kernel drops it when
a job dies.

The `flock` is on the folder, which network file systems leave to each host's kernel. On the file
it would go to the server, where NFSv3 keeps it after a node's death and SMB bars reading the file.
"""

import fcntl
import itertools
import os
import re
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import psutil

from mpirl.errors import UsageError
from mpirl.files import LOCK_FILE, reporting_full_disk
from mpirl.mpi.abort import end_job, rank_line
from mpirl.mpi.processes import is_running

RENEW_SECONDS = 1.0
WATCH_SECONDS = 15.0
# What came of asking for the folder's flock. The holder records it in the lock file.
Flock = Literal["held", "busy", "unsupported"]


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the lock of a run folder for the block, or refuse if another job has it."""
    path = folder / LOCK_FILE
    host = socket.gethostname()
    path.open("a").close()
    with _flock(folder) as flock:
        _require_abandoned(path, host, flock)
        holder = f"{host} {flock} {os.getpid()} {psutil.Process().create_time()} {uuid.uuid4().hex}"
        _write(path, holder, 0)
        if flock != "held":
            time.sleep(RENEW_SECONDS)  # of two jobs that start at once, the last to write wins
        if not _read(path).startswith(holder):
            raise _in_use(path)
        released = threading.Event()
        renewer = threading.Thread(target=_renew, args=(path, holder, released), daemon=True)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            renewer.join()
            with suppress(OSError):  # an empty run folder is gone by now
                if _read(path).startswith(holder):
                    os.truncate(path, 0)


@contextmanager
def _flock(folder: Path) -> Iterator[Flock]:
    """Hold a folder's `flock` for the block if it is to be had, and yield what came of that."""
    descriptor = os.open(folder, os.O_RDONLY)
    outcome: Flock = "held"
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        outcome = "busy" if isinstance(error, BlockingIOError) else "unsupported"
    try:
        yield outcome
    finally:
        with suppress(OSError):  # closing is not enough, since forked children share the lock
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _require_abandoned(path: Path, host: str, flock: Flock) -> None:
    """Refuse a run folder if the job that its lock file names is still alive.

    A busy `flock` alone proves nothing, as a dead job's forked child may be holding it.
    """
    seen = _read(path)
    if not seen and flock != "busy":
        return
    if local := re.match(rf"{re.escape(host)} held (\d+) (\d+\.\d+) ", seen):
        if flock == "held":
            return
        if flock == "busy" and is_running(int(local[1]), float(local[2])):  # even if suspended
            raise _in_use(path)
    deadline = time.monotonic() + WATCH_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        if _read(path) not in (seen, ""):
            raise _in_use(path)


def _renew(path: Path, holder: str, released: threading.Event) -> None:
    """Keep renewing a run folder's lock until it is released; end the job if another took it."""
    for count in itertools.count(1):
        if released.wait(RENEW_SECONDS):
            return
        with suppress(OSError):  # a passing fault of the file system; saving reports a lasting one
            if not _read(path).startswith(holder):  # this job was suspended, and looked dead
                end_job(rank_line(0, holder.split()[0], f"another job took over {path.parent}"))
            _write(path, holder, count)


def _read(path: Path) -> str:
    """Read the lock file. It is opened anew each time, since that is when NFS looks for changes."""
    return path.read_text(errors="replace").strip()


def _write(path: Path, holder: str, count: int) -> None:
    """Rewrite the lock file in place, so that it is never seen empty and needs no free space."""
    with reporting_full_disk(path), path.open("r+") as file:
        file.write(f"{holder} {count}".ljust(320))


def _in_use(path: Path) -> UsageError:
    host = _read(path).partition(" ")[0]
    return UsageError(f"{path.parent} is in use by another job" + (f", on {host}" if host else ""))
