"""The recording in progress, and the calls through which code tells it what torch cannot see."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Question = Callable[[Any], Hashable]  # about the argument of a captured function

_LIBRARIES = frozenset({"torch", "numpy", "mpirl", *sys.stdlib_module_names} - {"__main__"})


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs."""
    return frame.f_globals.get("__name__") or "__main__"


def is_authors(module: str) -> bool:
    """Tell whether a module is an algorithm author's code, be it a user's or one of mpirl's."""
    return module.partition(".")[0] not in _LIBRARIES or module.startswith("mpirl.algorithms.")


def authors_line(frame: FrameType | None) -> str:
    """Return "file:line" of the innermost frame of the recorded call that runs an author's code."""
    while frame is not None and module_of(frame) != "mpirl.accel.graph":
        if is_authors(module_of(frame)):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "the update"


@dataclass(frozen=True)
class Operation:
    """One thing that a replay must repeat: an operation of torch's, or a `record_call`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: str  # where the author's code asked for it
    # For each tensor that it returned: that tensor if it has memory of its own, and else None.
    outputs: list[Any] = field(default_factory=list)


@dataclass
class Recording:
    """What one call of a function did."""

    argument: Any
    operations: list[Operation] = field(default_factory=list)
    conditions: list[tuple[Question, Hashable]] = field(default_factory=list)  # and the answers
    obstacle: str | None = None  # the first thing that a replay would miss: where, what, and a cure


current_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hide the block from the recording."""
    token = current_recording.set(None)
    try:
        yield
    finally:
        current_recording.reset(token)


def record_call(action: Callable[..., object], *arguments: Any) -> None:
    """Call `action` now, and again in each replay. It is for work that torch cannot see."""
    recording = current_recording.get()
    if recording is None:
        action(*arguments)
        return
    with unrecorded():
        action(*arguments)
        recording.operations.append(Operation(action, arguments, {}, authors_line(sys._getframe())))


def branch_on(question: Callable[[Any], T], argument: Any) -> T:
    """Return `question(argument)`, and replay the graph only for arguments with the same answer."""
    if recording := current_recording.get():
        recording.conditions.append((question, question(recording.argument)))
    return question(argument)


def prevent_replay(what: str, frame: FrameType | None = None) -> None:
    """Note that the recorded function does something which a replay would miss.

    `what` completes "file:line ...", and ends with the cure if there is one.
    """
    recording = current_recording.get()
    if recording is not None and recording.obstacle is None:
        recording.obstacle = f"{authors_line(frame or sys._getframe())} {what}"
