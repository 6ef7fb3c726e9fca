"""Counts the steps since a policy set its sub-goal, so that it is renewed at a fixed interval."""

import torch
from torch import Tensor


def next_age(age: Tensor, interval: int, done: Tensor) -> Tensor:
    """Advance the count of steps since a sub-goal was set. It returns to 0 after `interval` steps,
    or when the episode ends.
    """
    older = age + 1
    expires = (older >= interval) | (done > 0)
    return torch.where(expires, torch.zeros_like(age), older)
