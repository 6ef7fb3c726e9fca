"""A small process beside each rank, which reports the rank's fault when no Python thread can.

That is after a segfault, and when native code is frozen with the GIL. The watchdog starts it, and
writes a line to its stdin at every tick.
"""

import os
import select
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from mpirl.mpi.processes import descendants

_CRASH = "Fatal Python error: "
_LAST_RESORT_SECONDS = 7  # time for another rank's watchdog, which ends a job more cleanly


def command() -> list[str]:
    """Return the command that starts a sentinel. The arguments of `main` must follow it."""
    root = str(Path(__file__).parents[2])  # in case mpirl is not installed
    program = (
        f"import sys; sys.path.append({root!r}); import {__name__} as s; s.main(*sys.argv[1:])"
    )
    return [sys.executable, "-P", "-c", program]


def claim(verdict: Path) -> bool:
    """Claim the right to report the job's failure, and return whether this process got it.

    The first process to create the file ``verdict`` gets it. Creating a file is atomic on NFS too.
    """
    try:
        verdict.touch(exist_ok=False)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def read_main_stack(stack_file: Path) -> str:
    """Return the main thread's stack from faulthandler's latest dump, which lists it last."""
    with suppress(OSError):
        return stack_file.read_text(errors="replace").rpartition("\n\n")[2]
    return ""


def watch(pid: int, stack_file: Path, verdict: Path, line: str, tick: float) -> None:
    """Watch the rank ``pid`` until it dies. If it freezes, report that and kill it.

    A rank counts as frozen when its watchdog thread stops sending messages. ``line`` begins the
    last line of the report, and ``tick`` is the seconds between messages.
    """
    rank = psutil.Process(pid)
    thread = pid  # the id of the watchdog's thread, once it has said so
    limit = float("inf")
    silence = 0.0
    stack_requested = False
    while os.getppid() == pid:
        start = time.monotonic()
        if select.select([0], [], [], tick)[0]:
            if not (message := os.read(0, 1 << 16).split()):
                return
            thread = int(message[-2])
            limit = float(message[-1])
            silence = 0.0
            stack_requested = False
        elif rank.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            silence += min(time.monotonic() - start, 2 * tick)
        if silence >= limit - tick and not stack_requested:
            stack_requested = True
            # Aimed at the watchdog's thread, so as not to interrupt the main thread's system call.
            os.kill(thread if sys.platform == "linux" else pid, signal.SIGURG)
        if silence >= limit + _LAST_RESORT_SECONDS:
            if claim(verdict):
                cause = f"stalled: frozen in native code for {limit:g} s"
                os.write(2, f"{read_main_stack(stack_file)}{line}{cause}\n".encode())
            time.sleep(0.5)  # for the launcher to forward the report
            for process in (*descendants(pid), rank):
                if process.pid != os.getpid():
                    with suppress(psutil.Error):
                        process.kill()
            return


def report_crash(stack_file: Path, verdict: Path, line: str) -> None:
    """Report the crash that faulthandler has dumped, if there is one and no rank has reported."""
    _, crashed, dump = stack_file.read_text(errors="replace").partition(_CRASH)
    if crashed and claim(verdict):
        cause = dump.partition("\n")[0]
        os.write(2, f"{crashed}{dump.rstrip()}\n{line}{cause}\n".encode())


def main(pid: str, stack_file: str, verdict: str, line: str, tick: str) -> None:
    """Watch a rank's process from outside until it ends, then report its crash if it had one."""
    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)  # a queue signals every process of a job
    with suppress(psutil.Error, OSError):
        watch(int(pid), Path(stack_file), Path(verdict), line, float(tick))
    with suppress(OSError):
        report_crash(Path(stack_file), Path(verdict), line)
