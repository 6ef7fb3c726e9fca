"""Keeps two jobs out of one run folder, on network file systems too.

`flock` settles it on one host, and the kernel drops it when a job dies. But Lustre's `localflock`
and NFS's `nolock` make it blind to other hosts. So the holder also keeps rewriting a counter in the
file, and a job on another host watches whether that still moves. No clocks are compared.
"""

import fcntl
import itertools
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mpirl.errors import UsageError
from mpirl.files import LOCK_FILE, reporting_full_disk
from mpirl.mpi.abort import end_job, rank_line

RENEW_SECONDS = 1.0
WATCH_SECONDS = 15.0


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the lock of a run folder for the block, or refuse if another job has it."""
    path = folder / LOCK_FILE
    host = socket.gethostname()
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            flock_covers = host
        except BlockingIOError:
            raise _in_use(path) from None
        except OSError:  # a file system without locks
            flock_covers = ""
        _require_abandoned(path, flock_covers)
        holder = f"{host} {uuid.uuid4().hex}"
        _write(path, holder, 0)
        if flock_covers == "":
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
            file.truncate(0)


def _require_abandoned(path: Path, flock_covers: str) -> None:
    """Refuse a run folder if a job on another host still renews the counter in its lock file.

    A holder on the host `flock_covers` is not watched, since `flock` has shown that it is gone.
    """
    seen = _read(path)
    if seen and seen.split()[0] != flock_covers:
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
