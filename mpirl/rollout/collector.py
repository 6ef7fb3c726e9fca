"""The loop that collects training steps from a rank's environments, for every online algorithm."""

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
    """Take `steps` steps in each worker's environment. `act(i)` gives the actions for step i."""
    for worker in workers:
        worker.reclaim_simulator()
    for number in range(steps):
        for worker, action in zip(workers, act(number), strict=True):
            worker.step(action)
    restore_callers_state()
