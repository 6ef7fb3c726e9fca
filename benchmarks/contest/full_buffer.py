"""`her` with a buffer that is filled with random numbers before the first step."""

from dataclasses import dataclass

import torch

from mpirl.algorithms.ddpg import HER

BLOCK = 10_000  # rows


@dataclass(frozen=True, kw_only=True)
class FullFromTheStart(HER):
    def stages(self, job):
        (stage,) = super().stages(job)
        buffer = stage.workers[0].memory.buffer
        starts = torch.arange(BLOCK) // 50 * 50
        block = {
            "table": torch.rand(BLOCK, sum(buffer.widths.values())),
            "episodes": torch.stack([starts, starts + 50], dim=1),
            "added": BLOCK,
        }
        while len(buffer) < buffer.capacity:
            buffer.absorb(block)
        return [stage]
