"""Keeps a request to stop away from the programs that a rank starts, such as its simulator.

Launchers and Ctrl-C signal a rank's whole process group, and Slurm signals every process of a job
step. A simulator would die of that in mid-cycle, before the run could save.
"""

import functools
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

# The launcher no longer cleans up the children's group, so this program, which leads the group,
# kills it if the rank dies without having written a line.
_GROUP_LEADER = ["/bin/sh", "-c", "trap '' USR1 TERM INT HUP; read -r line || kill -s KILL 0"]


@contextmanager
def shielding_children() -> Iterator[None]:
    """Shield the programs that are started within the block from signals meant for this process.

    Every child inherits a blocked USR1, which `signals.received` still sees. TERM and INT cannot be
    blocked, since environments end their children with them. So the children of `subprocess` also
    get a process group of their own. Use it within `signals.catching`.
    """
    with ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            # Blocked and not ignored: an X server that finds USR1 ignored sends it to its parent.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            # Outside the terminal's own group, these would suspend a child that touches it.
            for number in (signal.SIGTTIN, signal.SIGTTOU):
                before = signal.signal(number, signal.SIG_IGN)
                restore.callback(signal.signal, number, before or signal.SIG_DFL)
            restore.enter_context(_separate_process_group())
        yield


@contextmanager
def _separate_process_group() -> Iterator[None]:
    """Have `subprocess` start programs in a separate process group, unless its caller picks one."""
    start = subprocess.Popen.__init__
    leaders: list[subprocess.Popen[bytes]] = []

    def group() -> int:
        if not leaders or leaders[-1].poll() is not None:
            quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            leaders.append(
                subprocess.Popen(_GROUP_LEADER, stdin=subprocess.PIPE, process_group=0, **quiet)
            )
        return leaders[-1].pid

    @functools.wraps(start)
    def start_in_group(*arguments: Any, **options: Any) -> None:
        if options.get("process_group") is None and not options.get("start_new_session"):
            with suppress(OSError):  # without a leader, the child still starts
                options["process_group"] = group()
        start(*arguments, **options)

    # The environment's code makes these calls, and Python has no hook that could alter them.
    subprocess.Popen.__init__ = start_in_group  # type: ignore[method-assign]
    try:
        yield
    finally:
        subprocess.Popen.__init__ = start  # type: ignore[method-assign]
        for leader in leaders:
            leader.communicate(b"\n")
