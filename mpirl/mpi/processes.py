"""Kills processes together with their descendants, so that none is left behind."""

import subprocess
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any

import psutil


def descendants(pid: int) -> list[psutil.Process]:
    """Return a process's children, theirs and so on.

    psutil's own `children` raises where other users' processes cannot be read (`hidepid=1`).
    """
    children = defaultdict(list)
    for number in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(number)
            children[process.ppid()].append(process)
    found = children.pop(pid, [])
    for process in found:  # the list grows meanwhile
        found.extend(children.pop(process.pid, []))
    return found


def is_running(pid: int, created: float) -> bool:
    """Return whether the process with this pid and start time still runs."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return process.create_time() == created and is_alive(process)
    return False


def kill_descendants(pid: int, created: float | None = None) -> None:
    """Kill a process's children, theirs and so on.

    ``created`` guards against a pid that has been reused or belongs to another container.
    """
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        if created in (None, parent.create_time()):
            _kill(descendants(pid))


def kill_process(pid: int, created: float) -> None:
    """Kill a process, unless its start time is not ``created``, as when its pid has been reused."""
    with suppress(psutil.Error):
        if (process := psutil.Process(pid)).create_time() == created:
            process.kill()


def kill_tree(child: subprocess.Popen[Any]) -> None:
    """Kill a child of ours, if it still runs, with all its descendants, and wait for them to go."""
    if child.poll() is None:
        root = psutil.Process(child.pid)
        root.suspend()  # or it could start another process meanwhile
        family = [root, *descendants(child.pid)]
        _kill(family)
        child.wait()
        deadline = time.monotonic() + 5
        while any(map(is_alive, family)) and time.monotonic() < deadline:
            time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process still runs. A zombie does not."""
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
