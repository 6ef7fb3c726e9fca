"""Turns USR1, TERM, INT or a stop file into a stop request, which the training loop polls."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_LOOK_SECONDS = 0.25  # between looks for the stop file, which spares a shared file system
_received: str | None = None
_stop_file: Path | None = None
_next_look = 0.0


def install() -> None:
    """Install handlers that note USR1, TERM and INT as a request to stop.

    It does nothing off the main thread, where Python forbids it.
    """
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, _note)


def received() -> str | None:
    """Return the name of the first request to stop, such as "SIGTERM", or None."""
    global _received, _next_look
    if _received is None and signal.SIGUSR1 in signal.sigpending():  # see `shielding_children`
        _received = "SIGUSR1"
    if _received is None and _stop_file is not None and time.monotonic() >= _next_look:
        _next_look = time.monotonic() + _LOOK_SECONDS
        if os.path.exists(_stop_file):
            _received = _stop_file.name
    return _received


@contextmanager
def watching(stop_file: Path) -> Iterator[None]:
    """Take it as a request to stop if `stop_file` appears within the block.

    The file is removed before and after, so that a request never reaches a later launch.
    """
    global _stop_file
    stop_file.unlink(missing_ok=True)
    _stop_file = stop_file
    try:
        yield
    finally:
        _stop_file = None
        with suppress(OSError):
            stop_file.unlink()


@contextmanager
def catching() -> Iterator[None]:
    """Note USR1, TERM and INT as a request to stop, within the block.

    Afterwards the earlier handlers are restored, and the signal is forgotten.
    """
    global _received
    before = {number: signal.getsignal(number) for number in _SIGNALS}
    install()
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received = None


def _note(number: int, frame: FrameType | None) -> None:
    # A second signal never means "quit now": scancel sends TERM twice.
    global _received
    _received = _received or signal.Signals(number).name
