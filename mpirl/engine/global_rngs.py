"""Seeds the global random generators while a learner is built and while it updates.

Researchers' code draws from them without a thought: `nn.Linear` does, and so does `torch.randn`.
They are seeded alike on all ranks, so weights start equal and a random branch is taken by all.
The seed follows from the run's seed and its progress, so a checkpoint need not hold their state.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from mpirl.engine.job import Job
from mpirl.rollout.seeding import SeedDomain

_NUMPY_GENERATOR = np.random.MT19937(0)  # reused, since seeding one is quicker than making one


@contextmanager
def seeded_global_rngs(job: Job, *progress: int) -> Iterator[None]:
    """Seed the global generators of torch, numpy and `random` within the block."""
    sequence = np.random.SeedSequence(job.settings.seed, spawn_key=(SeedDomain.LEARNER, *progress))
    torch_seed, numpy_seed, python_seed = sequence.generate_state(3).tolist()
    generators = [torch.default_generator]
    if job.device.type == "cuda":
        generators.append(torch.cuda.default_generators[job.device.index])
    torch_states = [generator.get_state() for generator in generators]
    callers_generator, python_state = get_bit_generator(), random.getstate()
    try:
        for generator in generators:
            generator.manual_seed(torch_seed)
        set_bit_generator(_NUMPY_GENERATOR)
        np.random.seed(numpy_seed)  # noqa: NPY002
        random.seed(python_seed)
        yield
    finally:
        for generator, state in zip(generators, torch_states, strict=True):
            generator.set_state(state)
        set_bit_generator(callers_generator)
        random.setstate(python_state)
