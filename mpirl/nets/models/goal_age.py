"""The age of a goal that a policy renews at a fixed interval."""

import torch
from torch import Tensor


def next_age(age: Tensor, interval: int, done: Tensor) -> Tensor:
    """Return a goal's age after one more step, or 0 if the goal expires or the episode ends."""
    older = age + 1
    expires = (older >= interval) | (done > 0)
    return torch.where(expires, torch.zeros_like(age), older)
