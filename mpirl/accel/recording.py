"""Holds the graph that is being captured, and lets code add work that torch cannot see."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Question = Callable[[Any], Hashable]  # about the argument of a captured function

_LIBRARIES = {"torch", "numpy", "mpirl", "typing_extensions", *sys.stdlib_module_names} - {
    "__main__"
}


def module_of(frame: FrameType) -> str:
    """Return the name of the module whose code a frame runs."""
    return frame.f_globals.get("__name__") or "__main__"


def is_authors(module: str) -> bool:
    """Tell whether a module is an algorithm author's code, be it a user's or one of mpirl's."""
    return module.partition(".")[0] not in _LIBRARIES or module.startswith("mpirl.algorithms.")


def authors_line(frame: FrameType | None) -> str:
    """Return "file:line" of the innermost algorithm code on the stack, during graph capture."""
    while frame is not None and module_of(frame) != "mpirl.accel.graph":
        if is_authors(module_of(frame)):
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return "the update"


@dataclass(frozen=True)
class Operation:
    """One entry of a captured graph: a torch operation, or a call made through `record_call`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    line: str  # where the author's code asked for it
    # For each tensor that it returned: that tensor if it has memory of its own, and else None.
    outputs: list[Any] = field(default_factory=list)


@dataclass
class Recording:
    """What graph capture saw in one function call: operations, branch conditions and obstacles."""

    argument: Any
    operations: list[Operation] = field(default_factory=list)
    conditions: list[tuple[Question, Hashable]] = field(default_factory=list)  # and the answers
    obstacle: str | None = None  # the first thing that a replay would miss: where, what, and a cure


current_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Pause graph capture within the block, so that its operations are not recorded."""
    token = current_recording.set(None)
    try:
        yield
    finally:
        current_recording.reset(token)


def record_call(action: Callable[..., object], *arguments: Any) -> None:
    """Call `action` now, and again in each replay of the graph that is being captured, if any.

    It is for work that torch cannot see.
    """
    recording = current_recording.get()
    if recording is None:
        action(*arguments)
        return
    with unrecorded():
        action(*arguments)
        recording.operations.append(Operation(action, arguments, {}, authors_line(sys._getframe())))


def branch_on(question: Callable[[Any], T], argument: Any) -> T:
    """Evaluate a branch condition, `question(argument)`, in a way that graph capture can follow.

    The graph that is being captured will be replayed only for arguments with the same answer.
    """
    if recording := current_recording.get():
        recording.conditions.append((question, question(recording.argument)))
    return question(argument)


def prevent_replay(what: str, frame: FrameType | None = None) -> None:
    """Mark the graph that is being captured as unusable, since a replay would miss something.

    `what` completes "file:line ...", and ends with the cure if there is one.
    """
    recording = current_recording.get()
    if recording is not None and recording.obstacle is None:
        recording.obstacle = f"{authors_line(frame or sys._getframe())} {what}"
