"""The base class of off-policy learners."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from mpirl.engine.kit import Kit
from mpirl.engine.learner import BaseLearner, Metrics
from mpirl.engine.off_policy.batch import Batch
from mpirl.nets.policy_state import PolicyState
from mpirl.replay.samplers import SampleContents


class Learner(BaseLearner):
    """The networks and optimizers of an off-policy algorithm, and its update.

    A subclass sets `actor` in its constructor and defines `update`. All else is optional.
    """

    # It acts in the environment: an actor from the kit, or any module from observations to actions.
    actor: Any
    sample_contents = SampleContents()  # what its batches hold beyond one transition
    # If set, rewards are scaled so that the largest return seen so far has this size.
    largest_return: float | None = None

    @abstractmethod
    def update(self, batch: Batch) -> Metrics:
        """Take one gradient step on a replay batch, and return scalars to log.

        Collective: all ranks must step alike.
        """

    def value(self, obs: Tensor, action: Tensor) -> Tensor | None:
        """Return Q(obs, action), shape [B], whose mean over tests is logged as `test/mean_Q`."""
        return None

    def tested_actor(self) -> nn.Module:
        """Return the actor that is tested and saved."""
        return self.actor

    def policy_state(self) -> PolicyState | None:
        """Return the module by which the saved policy remembers earlier steps, or None."""
        return None

    def observe(self, obs: np.ndarray) -> None:
        """Update the learner's own statistics from newly collected raw observations. Collective."""

    def prepare(self, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Precompute extra tensors, `Batch.extras`, for many batches from their raw transitions.

        The columns and the results are all [batches, B, ...].
        """
        return {}


MakeLearner = Callable[[Any, Kit], Learner]  # gets the settings and a kit; usually a class
