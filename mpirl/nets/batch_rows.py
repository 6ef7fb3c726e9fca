"""Tells a network which worker gave which rows of the batch that it is trained on.

With that, dropout and batch normalization depend on the workers, and not on the ranks.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np


class BatchRows(NamedTuple):
    """A description of which worker gave which rows of a batch. Each gave equally many."""

    total: int  # the number of rows
    rngs: Sequence[np.random.Generator]  # of the workers
    interleaved: bool  # whether the workers take turns row by row, or each gave one block
    # Turns means over this rank's workers into means over all workers. Collective.
    mean_over_workers: Callable[[np.ndarray], np.ndarray] = np.asarray
    # Above 1, the rows form sequences: first comes the first step of each, then the second, ...
    sequence_length: int = 1


# A stage sets it for the time of each update.
current_rows: ContextVar[BatchRows | None] = ContextVar("rows of the batch", default=None)
