"""Runs a learner's updates: from a tape where it can, and otherwise as they are written."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from mpirl.algorithms.learner import Batch, Learner, Metrics
from mpirl.nets.arithmetic import current_arithmetic
from mpirl.nets.kernels.tape import Tape

TENSORS = "obs", "action", "reward", "next_obs", "terminated"


class Updater:
    def __init__(self, learner: Learner) -> None:
        self._learner = learner
        self._tapes: dict[Hashable, Tape[Metrics]] = {}
        self._constants: Hashable = None  # the batch's numbers that the tapes have built in

    def __call__(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """Returns the metrics. Collective."""
        branch = self._learner.branch(batch)
        if branch is None or current_arithmetic().path is None:
            return {key: value.detach() for key, value in self._learner.update(batch).items()}

        constants = batch.reward_unit, batch.sparse
        if constants != self._constants:
            self._constants, self._tapes = constants, {}
        tensors = [getattr(batch, name) for name in TENSORS]
        if branch in self._tapes:
            self._tapes[branch].replay(*tensors)
        else:
            self._tapes[branch] = Tape(partial(self._update_with, batch), *tensors)
        return {key: value.item() for key, value in self._tapes[branch].result.items()}

    def _update_with(self, batch: Batch, *tensors: Tensor) -> Metrics:
        inputs: dict[str, Any] = dict(zip(TENSORS, tensors, strict=True))
        return self._learner.update(replace(batch, **inputs))
