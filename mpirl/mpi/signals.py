"""Turns the signals USR1, TERM and INT into a stop request, which the training loop polls."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
_received: str | None = None


def install() -> None:
    """Install handlers that note USR1, TERM and INT as a request to stop.

    It does nothing off the main thread, where Python forbids it.
    """
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            signal.signal(number, _note)


def received() -> str | None:
    """Return the name of the first signal caught, such as "SIGTERM", or None."""
    return _received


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
