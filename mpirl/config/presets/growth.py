"""Adapts a preset to the number of workers, so that many ranks reach a score sooner than few.

A batch that is split over many ranks leaves each with less arithmetic than overhead, and the number
of updates then bounds the time. So with more workers a preset takes fewer and larger updates.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

Growth = Mapping[str, Mapping[str, float]]  # by the number of workers, factors on some settings
BASE_WORKERS = 2  # a preset states its values for up to so many
# A preset does not grow for a user who sets one of these, since its rates would not suit them.
UPDATE_SIZES = {"batch_size", "updates_per_step", "nsteps", "nminibatches", "minibatch_size"}


def grown(options: Mapping[str, Any], growth: Growth, workers: int) -> dict[str, Any]:
    """Return the values of those `options` of a preset that change with so many `workers`.

    Between the numbers of workers that `growth` lists, the factors follow a power law. Beyond the
    last, only the batch grows further, so that each worker keeps its share.
    """
    if workers <= BASE_WORKERS or not growth:
        return {}
    tables = {int(count): factors for count, factors in growth.items()}
    tables[BASE_WORKERS] = {}
    counts, values = sorted(tables), {}
    for name in (name for name in options if any(name in each for each in tables.values())):
        logs = [math.log(tables[count].get(name, 1)) for count in counts]
        value = options[name] * math.exp(np.interp(math.log(workers), np.log(counts), logs))
        if name == "total_batch_size":
            value *= max(workers / counts[-1], 1)
        if isinstance(options[name], float):
            values[name] = float(f"{value:.3g}")
        else:
            parts = workers if name.startswith("total_") else 1
            values[name] = max(round(value / parts), 1) * parts
    return values
