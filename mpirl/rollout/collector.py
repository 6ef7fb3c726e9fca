"""One loop steps a rank's workers, for every algorithm that learns while it acts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from mpirl.envs.process_state import restore_callers_state
from mpirl.rollout.worker import Worker


@torch.no_grad()
def collect(
    workers: Sequence[Worker[Any]], steps: int, act: Callable[[int], Iterable[np.ndarray]]
) -> None:
    """Let every worker take `steps` steps. `act(i)` gives their actions for the i-th of these."""
    for worker in workers:
        worker.reclaim_simulator()
    for number in range(steps):
        for worker, action in zip(workers, act(number), strict=True):
            worker.step(action)
    restore_callers_state()
