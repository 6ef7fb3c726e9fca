"""What on- and off-policy learners share: an update from a batch, and the stage that calls it."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from mpirl.accel.capture import GraphCapture, branch_on
from mpirl.engine.job import Job
from mpirl.engine.rewards import RewardShaper
from mpirl.engine.stage import Stage, learned
from mpirl.mpi.progress import heartbeat
from mpirl.storage.state import Declaration, Inherited, Stateful, holds_arrays

Metrics = dict[str, Tensor]  # scalars to log, by their keys
F = TypeVar("F", bound=Callable[..., Any])


def captured(update: F) -> F:
    """Ask for a learner's `update` to be recorded once and then replayed, which is faster.

    It holds only for the class that has this line, and not for its subclasses.
    """
    update.is_captured = True  # type: ignore[attr-defined]
    return update


@dataclass(frozen=True)
class UpdateFacts:
    """The plain numbers that come with a batch. They are equal on all ranks."""

    number: int = 1
    reward_unit: float = 1.0
    sparse_rewards: bool = False


@dataclass(frozen=True, kw_only=True)
class BaseBatch:
    """What every batch says about the update that it is for."""

    facts: UpdateFacts = UpdateFacts()

    @property
    def number(self) -> int:
        """The number of this update, counted from 1."""
        return self.facts.number

    def every(self, updates: int) -> bool:
        """Tell whether this update's number is a multiple of `updates`."""
        return branch_on(lambda batch: batch.facts.number % updates == 0, self)


class BaseLearner(Stateful, ABC):
    """An algorithm's networks and optimizers, and the update that trains them.

    Checkpoints hold each attribute that is a number, an array, or networks and optimizers.
    """

    @abstractmethod
    def update(self, batch: Any) -> Metrics:
        """Take one step, and return scalars to log. Collective: all ranks must step alike."""

    def declared_state(self) -> Declaration:
        # A fork leaves plain numbers alone, since they may follow from settings that have changed.
        declared: list[str | Inherited] = []
        for name, value in vars(self).items():
            if holds_arrays(value):
                declared.append(Inherited(name))
            elif isinstance(value, int | float | np.number):
                declared.append(name)
        return tuple(declared)


class LearnerStage(Stage):
    """A stage that passes batches to a learner's `update`, and keeps the metrics for the log."""

    saved = (*Stage.saved, learned("learner", by_part=True), learned("normalizer"))

    def __init__(
        self,
        job: Job,
        budget: int,
        epoch_length: int,
        learner: BaseLearner,
        shapers: Sequence[RewardShaper],
    ) -> None:
        super().__init__(job, budget, epoch_length)
        self.learner, self.shapers = learner, list(shapers)
        is_captured = hasattr(vars(type(learner)).get("update"), "is_captured")
        self._update: Callable[[Any], Mapping[str, Tensor]]
        self._update = GraphCapture(learner.update) if is_captured else learner.update
        self._metrics = defaultdict[str, list[float]](list)

    def declared_state(self) -> Declaration:
        if not any(shaper.saved for shaper in self.shapers):
            return self.saved
        sources = tuple(name for shaper in self.shapers for name in shaper.loaded_by)
        return (*self.saved, learned("shapers", unless_changed=sources))

    def update(self, batch: BaseBatch) -> dict[str, float]:
        """Let the learner take one step on a batch, and return its metrics. Collective."""
        values = {key: value.item() for key, value in self._update(batch).items()}
        for key, value in values.items():
            self._metrics[key].append(value)
        heartbeat()
        return values

    def take_metrics(self) -> dict[str, list[float]]:
        """Return each metric's values in the updates since the last call."""
        metrics, self._metrics = self._metrics, defaultdict(list)
        return metrics

    def write_files(self, folder: Path) -> None:
        for shaper in self.shapers:
            shaper.write_files(folder)
