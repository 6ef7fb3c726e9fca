"""Runs a learner's updates: from a tape where it can, and otherwise as they are written."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from mpirl.algorithms.learner import Batch, Learner, Metrics
from mpirl.nets.kernels.tape import Tapes


def _tensors(batch: Batch) -> list[Tensor]:
    own = [value for value in vars(batch).values() if isinstance(value, Tensor)]
    return own + [*batch.extras.values()] + (_tensors(batch.ahead) if batch.ahead else [])


def _with_tensors(batch: Batch, tensors: Iterator[Tensor]) -> Batch:
    own: dict[str, Any] = {
        k: next(tensors) for k, v in vars(batch).items() if isinstance(v, Tensor)
    }
    own["extras"] = {name: next(tensors) for name in batch.extras}
    return replace(batch, **own, ahead=batch.ahead and _with_tensors(batch.ahead, tensors))


class Updater:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._tapes = Tapes()
        self._constants: Hashable = None  # the batch's numbers that the tapes have built in

    def __call__(self, batch: Batch) -> tuple[Metrics, list[Tensor]]:
        """The metrics, and the batch's `errors`. The next call may overwrite them. Collective."""
        constants = batch.reward_unit, batch.sparse
        if constants != self._constants:
            self._constants, self._tapes = constants, Tapes()

        def update(*tensors: Tensor) -> tuple[Metrics, list[Tensor]]:
            return self._learner.update(_with_tensors(batch, iter(tensors))), batch.errors

        return self._tapes.call(self._learner.branch(batch), update, *_tensors(batch))
