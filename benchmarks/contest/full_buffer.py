"""`her` with a buffer that is filled with random numbers before the first step."""

from dataclasses import dataclass

import numpy as np

from mpirl.algorithms.her import HER

BLOCK = 10_000  # rows


@dataclass(frozen=True, kw_only=True)
class FullFromTheStart(HER):
    def stages(self, job):
        (stage,) = super().stages(job)
        buffer = stage.workers[0].experience.buffer
        rng = np.random.default_rng(0)
        block = {name: rng.random((BLOCK, width)) for name, width in buffer.widths.items()}
        while len(buffer) < buffer.capacity:
            buffer.extend(block, np.arange(BLOCK) % 50 == 49)
        return [stage]
