"""Graph capture: records what a function does to tensors, and replays it without torch's overhead.

Between the kernels, an update is some fifty tiny operations, whose time goes to dispatching and to
autograd. Capture runs the update as it is written, backward passes included, and keeps every
tensor. A replay is a plain list of calls that overwrite those tensors, as a CUDA graph is on a GPU.

A replay gives the same bits as the function, and skips its Python. Three things make that safe:

1. While recording, it watches for what a replay would miss: reads of tensors' values
   (`operations.py`), calls with effects (`calls.py`), and changes to Python's state
   (`python_state.py`). Then the function runs eagerly from there on.
2. Before each replay, it checks that no Python value which the function can reach has changed.
3. It records again at calls 2, 4, 8, ... and on request, and compares operations and constants.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch import Tensor

from mpirl.accel.backend import current_backend
from mpirl.accel.calls import CallWatcher
from mpirl.accel.graph import CapturedGraph, input_tensors, with_copied_tensors
from mpirl.accel.private_torch import missing_for_capture
from mpirl.accel.python_state import GRADIENTS, PythonState
from mpirl.errors import TrainingError

T = TypeVar("T")

# The first call may differ from all later ones, as when it creates a gradient's memory.
_MOST_FIRST_RECORDINGS = 3
# Recording costs about as much as this many replays save.
_REPLAYS_TO_PAY_OFF = 20
_FREE_RESTARTS = 3


@dataclass
class _Branch(Generic[T]):
    """The captured graph of one path through a function, such as TD3's update without the actor."""

    graph: CapturedGraph[T]  # its latest recording
    calls: int = 1
    is_confirmed: bool = (
        False  # two recordings were equal, and the second changed nothing in Python
    )
    was_replayed: bool = False
    next_check: int = 2  # the number of the call that is to be recorded again


class GraphCapture(Generic[T]):
    """A wrapper that speeds up a function by recording its tensor operations and replaying them.

    The function takes one tensor or one batch. Where a replay is not safe, it runs eagerly.
    """

    def __init__(
        self, function: Callable[[Any], T], *, enabled: bool = True, watch_each_call: bool = True
    ) -> None:
        """Wrap `function` for graph capture. Nothing is recorded before the first call.

        Each call first checks whether a Python value that the function reads has changed. Without
        `watch_each_call` it does not, so call `forget_outdated_graphs` or `check_again` after any
        code that may change one.
        """
        self._function, self._enabled, self._watch_each_call = function, enabled, watch_each_call
        self.obstacle: str | None = None  # why the function runs eagerly: where, what, and a cure
        self._watcher = CallWatcher()
        self._state: PythonState | None = None
        self._branches: list[_Branch[T]] = []
        self.replays = self._restarts = 0
        if enabled and (missing := missing_for_capture()):
            self.give_up(f"this release of torch has no {missing}")

    def __call__(self, argument: Any) -> T:
        """Call the wrapped function, or replay its captured graph, and return the result.

        The next call may overwrite the result's tensors.
        """
        backend = current_backend()
        if backend.isa is None:
            return self._function(argument)
        if self._watch_each_call:
            self.forget_outdated_graphs()
        if not (self._enabled and backend.capture):
            # Copied as for a graph, since the layout of memory affects the rounding of sums.
            return self._function(with_copied_tensors(argument))
        inputs = input_tensors(argument)
        branch = self._branch_for(argument, inputs)
        if branch is not None:
            branch.calls += 1
            if branch.is_confirmed and branch.calls < branch.next_check:
                branch.was_replayed = True
                self.replays += 1
                return branch.graph.replay(inputs)
        return self._record(argument, branch)

    def check_again(self) -> None:
        """Have each captured graph verified at its next use, by recording the function anew."""
        self.forget_outdated_graphs()
        for branch in self._branches:
            branch.next_check = 0

    def give_up(self, obstacle: str) -> None:
        """Turn off graph capture for the function, which runs eagerly from now on."""
        self.obstacle, self._enabled = self.obstacle or obstacle, False
        self._branches, self._state = [], None

    def _branch_for(self, argument: Any, inputs: list[Tensor]) -> _Branch[T] | None:
        for branch in self._branches:
            if branch.graph.fits(argument, inputs):
                return branch
        return None

    def forget_outdated_graphs(self) -> None:
        """Drop the captured graphs if a Python value that they may hold as a constant changed."""
        name = self._state and self._state.changed_value()
        if not name:
            return
        self._branches, self._state = [], None
        self._restarts += 1
        if self._restarts > _FREE_RESTARTS + self.replays // _REPLAYS_TO_PAY_OFF:
            self.give_up(
                f"{self._watcher.line_that_uses(name)} reads {name}, which changes between "
                "updates; in before_update, put it in a tensor with fill_, or turn it into a "
                "value that rarely changes, such as a bool"
            )

    def _record(self, argument: Any, branch: _Branch[T] | None) -> T:
        watcher = self._watcher
        functions_before = watcher.functions_seen
        self._state = before = self._snapshot()
        graph = CapturedGraph(self._function, argument, watcher)
        # The first call may set things up for good. If it does so each time, the next shows it.
        effect = self._effect_on(before) if functions_before else None
        if obstacle := graph.recording.obstacle or effect:
            self._abandon(obstacle, branch)
            return graph.result
        # New code has new names, of which the snapshot knew nothing.
        was_fully_watched = watcher.functions_seen == functions_before
        if not was_fully_watched:
            self._state = self._snapshot()
        if branch is None:
            self._branches.append(_Branch(graph))
            return graph.result
        line = branch.graph.first_difference(graph)
        if line and (branch.is_confirmed or branch.calls >= _MOST_FIRST_RECORDINGS):
            self._abandon(f"{line} computes something else from one update to the next", branch)
        elif line or not branch.is_confirmed:
            branch.graph, branch.is_confirmed = graph, was_fully_watched and not line
        branch.next_check = 1 << branch.calls.bit_length()  # the next power of 2
        return graph.result

    def _snapshot(self) -> PythonState:
        watcher = self._watcher
        return PythonState(self._function, watcher.authors_code.values(), watcher.names)

    def _effect_on(self, before: PythonState) -> str | None:
        """Describe a Python side effect of the call that prevents graph capture, if it had one.

        The text names the line and the cure.
        """
        line_that_uses = self._watcher.line_that_uses
        name = before.changed_value()
        if name == GRADIENTS:
            return (
                f"{line_that_uses(name)} replaces a .grad; call the optimizer's zero_grad instead"
            )
        if name:
            return (
                f"{line_that_uses(name)} changes {name}; do that in before_update, or change a "
                "tensor in place, as with copy_"
            )
        if name := before.used_generator():
            return (
                f"{line_that_uses(name)} draws from a generator of numpy's or Python's; "
                "use batch.noise() or torch's random functions"
            )
        if name := before.unwatchable:
            return f"{line_that_uses(name)} uses the iterator {name}; do that in before_update"
        return None

    def _abandon(self, obstacle: str, branch: _Branch[T] | None) -> None:
        """Give up graph capture. End the run if earlier replays may have missed the `obstacle`."""
        if branch is not None and branch.was_replayed:
            raise TrainingError(
                f"{obstacle}. Earlier updates were replayed from a captured graph and may have "
                "missed that, so start the run again without @captured, or with --capture=false"
            )
        self.give_up(obstacle)
