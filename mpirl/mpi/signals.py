"""Turns USR1, TERM and INT into a flag, which the training loop reads between cycles."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_received: str | None = None


def install() -> None:
    """Catch the signals from now on. Does nothing off the main thread, where Python forbids it."""
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, _note)


def received() -> str | None:
    """Return the name of the first signal caught, such as "SIGTERM", or None."""
    return _received


@contextmanager
def catching() -> Iterator[None]:
    """Catch the signals inside a block; afterwards restore the handlers and forget the signal."""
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
