"""Watches which Python functions an update calls while graph capture records it.

It uses the interpreter's profiling hook. It notes the calls whose effect a replay of the graph
would miss, and the names that the code uses, which tell `python_state.py` where to look.
"""

import dis
import traceback
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import torch

from mpirl.accel.operations import READS_A_VALUE
from mpirl.accel.recording import current_recording, is_authors, module_of, prevent_replay

# An update may call these packages, whose functions compute a result and do nothing else.
_HARMLESS = {
    *("torch", "numpy", "mpirl", "builtins", "math", "cmath", "statistics", "numbers", "abc"),
    *("operator", "functools", "itertools", "collections", "contextlib", "dataclasses", "copy"),
    *("enum", "typing", "types", "warnings", "importlib", "frozen_importlib", "collections_abc"),
    "typing_extensions",
}
_BUILTINS_WITH_EFFECTS = {"print", "open", "input", "exec", "eval", "breakpoint"}
_VALUE_READERS = {"numpy", "tolist", "data_ptr", "untyped_storage", "apply_", "map_"}
# These read the attributes of networks, such as `training`, on behalf of the author's code.
_NETWORK_CODE = ("torch.nn.modules.", "mpirl.nets.")
_MOVE_IT = "move it to before_update"


class CallWatcher:
    """A profiling hook that collects the code which a function runs under graph capture.

    It accumulates over all the times that the function is recorded.
    """

    def __init__(self) -> None:
        self.names: set[str] = set()  # of the attributes and globals that this code mentions
        self.authors_code: dict[CodeType, dict[str, Any]] = {}  # with its globals
        self._network_code: set[CodeType] = set()

    @property
    def functions_seen(self) -> int:
        """The number of different Python functions that were seen to run during graph capture."""
        return len(self.authors_code) + len(self._network_code)

    def line_that_uses(self, name: str) -> str:
        """Return "file:line" where the algorithm assigns to a name, or else first reads it."""
        uses = [
            (not use.opname.startswith("STORE"), f"{code.co_filename}:{use.positions.lineno}")
            for code in self.authors_code
            for use in dis.get_instructions(code)
            if use.argval == name and use.positions
        ]
        return min(uses, key=lambda use: use[0])[1] if uses else "the update"

    def on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        """Handle an event of `sys.setprofile`: note the call, and whether it prevents capture."""
        recording = current_recording.get()
        if recording is None or recording.obstacle:
            return
        if event == "call":
            self._on_python_call(frame)
        elif event == "c_call":
            self._on_builtin_call(frame, argument)

    def _on_python_call(self, frame: FrameType) -> None:
        code, module = frame.f_code, module_of(frame)
        if is_authors(module):
            if code not in self.authors_code and not _is_incidental(frame):
                self.authors_code[code] = frame.f_globals
                self._collect_names(code)
        elif module.startswith(_NETWORK_CODE):
            if code not in self._network_code:
                self._network_code.add(code)
                self._collect_names(code)
        elif module.startswith("torch.optim."):
            _refuse("uses one of torch's optimizers; make it with kit.optimizer", frame)
        elif module.startswith("mpirl.logger"):
            _refuse("calls the logger; use self.log(key, value)", frame)
        elif module.startswith("mpirl.mpi"):
            _refuse(f"communicates with other ranks; {_MOVE_IT}", frame)
        elif frame.f_back and is_authors(module_of(frame.f_back)) and not _is_harmless(module):
            _refuse(f"calls {module}.{code.co_name}; {_MOVE_IT}", frame)

    def _on_builtin_call(self, caller: FrameType, function: Any) -> None:
        name, owner = function.__name__, getattr(function, "__self__", None)
        if isinstance(owner, torch.Tensor):
            if name in _VALUE_READERS and not _takes_memory_for_replays(caller):
                _refuse(READS_A_VALUE, caller)
        elif isinstance(owner, torch.Generator):
            _refuse(f"sets the state of a random generator; {_MOVE_IT}", caller)
        elif is_authors(module_of(caller)):
            # A method of a type in C names no module, so its type tells where it is from.
            module = function.__module__ or _defining_type(owner, name).__module__
            has_effect = module == "builtins" and name in _BUILTINS_WITH_EFFECTS
            if has_effect or not _is_harmless(module):
                _refuse(f"calls {name}; {_MOVE_IT}", caller)

    def _collect_names(self, code: CodeType) -> None:
        # A string may be the name of an attribute too, as in a call of getattr.
        strings = (constant for constant in code.co_consts if isinstance(constant, str))
        self.names.update(code.co_names, code.co_freevars, [code.co_name], strings)


def _refuse(what: str, frame: FrameType) -> None:
    if not _is_incidental(frame):
        prevent_replay(what, frame)


def _is_incidental(frame: FrameType) -> bool:
    """Tell whether a stack frame runs for an import or a signal handler, and not for the update."""
    frames = (caller for caller, _ in traceback.walk_stack(frame))
    stack = list(takewhile(lambda caller: module_of(caller) != "mpirl.accel.graph", frames))
    if any("importlib" in module_of(caller) for caller in stack):
        return True
    # A handler is recognized by its argument, the frame that it interrupts.
    return any(value is caller.f_back for caller in stack for value in caller.f_locals.values())


def _takes_memory_for_replays(caller: FrameType) -> bool:
    """Tell whether a caller is mpirl's own code, which may take a tensor's memory in capture.

    Such code hands the memory to `record_call`, so replays of the graph repeat its work.
    """
    module = module_of(caller)
    return module.startswith("mpirl.") and "record_call" in caller.f_globals


def _is_harmless(module: str) -> bool:
    return module.partition(".")[0].lstrip("_") in _HARMLESS


def _defining_type(owner: object, method: str) -> type:
    types = owner.__mro__ if isinstance(owner, type) else type(owner).__mro__
    return next((base for base in types if method in vars(base)), object)
