"""Dropout whose masks come from the workers' generators, and so do not depend on the ranks."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from mpirl.accel.recording import record_call
from mpirl.nets.batch_rows import BatchRows, current_rows


class WorkerDropout(nn.Dropout):
    """An `nn.Dropout` that draws the mask of each row from the generator of the row's worker."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return input
        return input * self.mask(input.shape).to(input)

    def mask(self, shape: Sequence[int]) -> Tensor:
        """Draw dropout's factors, on the CPU: 0 at the probability p, and else 1 / (1 - p)."""
        rows = current_rows.get()
        if rows is None:
            return nn.functional.dropout(torch.ones(shape, dtype=torch.float32), self.p)
        mask = torch.empty(shape, dtype=torch.float32)
        record_call(_fill_mask, mask, self.p, rows)
        return mask


def _fill_mask(mask: Tensor, p: float, rows: BatchRows) -> None:
    """Fill a dropout mask with 0 at the probability `p`, and elsewhere with 1 / (1 - p)."""
    scale = np.float32(1 / (1 - p) if p < 1 else 0)
    # Drawing takes most of the time, so each raw draw of 64 bits decides on several values.
    # 16 bits for each are within 1% of any p from 0.001 on.
    dtype = np.dtype(np.uint16 if p >= 0.001 else np.uint32)
    levels = 256**dtype.itemsize
    threshold = min(round(p * levels), levels - 1)
    for rng, part in zip(rows.rngs, _split_by_worker(mask.numpy(), rows), strict=True):
        raw = rng.bit_generator.random_raw(math.ceil(part.size * dtype.itemsize / 8))
        draws = np.asarray(raw).view(dtype)[: part.size].reshape(part.shape)
        np.multiply(draws >= threshold, scale, out=part)


def _split_by_worker(array: np.ndarray, rows: BatchRows) -> list[np.ndarray]:
    """Split an array into a view for each worker, along the first axis that fits the batch."""
    workers = len(rows.rngs)
    for axis, length in enumerate(array.shape):
        if length % rows.total == 0:
            by_row = array.swapaxes(0, axis)
            if rows.interleaved:
                return [by_row[worker::workers] for worker in range(workers)]
            return np.split(by_row, workers)
    return np.array_split(array.reshape(-1), workers)


def draw_dropout_by_worker(modules: Iterable[nn.Module]) -> None:
    """Make each plain `nn.Dropout` in `modules` draw its masks from the workers' generators.

    It becomes a `WorkerDropout`, in place.
    """
    for module in modules:
        if type(module) is nn.Dropout:
            module.__class__ = WorkerDropout
