"""Lowers the learning rates of a stage's optimizers over its budget, as `--lr_schedule` asks."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from mpirl.engine.learner_state import Optimizer
from mpirl.engine.stage import Stage
from mpirl.errors import UsageError
from mpirl.optim import MpiOptimizer
from mpirl.settings.networks import NetworkSettings

# The factor on the first learning rate, by the fraction of the budget that is spent.
FACTORS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


class LearningRateSchedule:
    """Sets the learning rates of a stage's optimizers for each cycle, unless they are constant.

    The rates follow from the stage's progress, so it has no state to save. Make it before a
    checkpoint is loaded, while the optimizers still have their first rates.
    """

    def __init__(self, stage: Stage) -> None:
        settings = stage.job.settings
        self._stage, self._name = stage, "constant"
        # Only the last stage, which has no name, is scheduled: it spends the run's budget.
        if isinstance(settings, NetworkSettings) and not stage.job.name:
            self._name = settings.lr_schedule
        self._first_rates = WeakKeyDictionary(
            {optimizer: _rates_of(optimizer) for optimizer in stage.optimizers().values()}
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set the scheduled learning rates for the training that happens within the block.

        A learner that sets them too is refused.
        """
        if self._name == "constant":
            yield
            return
        factor = FACTORS[self._name](self._stage.done / self._stage.budget)
        optimizers, scheduled = self._stage.optimizers(), {}
        for name, optimizer in optimizers.items():
            first_rates = self._first_rates.setdefault(optimizer, _rates_of(optimizer))
            scheduled[name] = [rate * factor for rate in first_rates]
            _set_rates(optimizer, scheduled[name])
        yield
        for name, optimizer in optimizers.items():
            if _rates_of(optimizer) != scheduled[name]:
                raise UsageError(
                    f"the learner changes the learning rate of {name}, which "
                    f"--lr_schedule={self._name} would overwrite: give --lr_schedule=constant"
                )


def _rates_of(optimizer: Optimizer) -> list[float]:
    if isinstance(optimizer, MpiOptimizer):
        return [optimizer.lr]
    return [float(group["lr"]) for group in optimizer.param_groups]


def _set_rates(optimizer: Optimizer, rates: list[float]) -> None:
    if isinstance(optimizer, MpiOptimizer):
        (optimizer.lr,) = rates
    else:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
