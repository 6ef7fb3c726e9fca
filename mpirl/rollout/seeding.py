"""Derives each random generator from the run's seed and its purpose, never from the rank."""

from enum import IntEnum

import numpy as np

FIRST_INSTANCE = "the start-up check"  # the name of the environment that is made first, and tested


class SeedDomain(IntEnum):
    """The uses of randomness in a run, each of which gets independent generators.

    The values are part of the seeds, so changing one changes results.
    """

    SHARED = 0
    WORKER = 1
    TEST = 2
    HELD_NOISE = 3
    STAGE = 4
    HELD_OUT = 5
    POPULATION = 6
    PROBE = 7
    LATENT = 8
    CONSTRUCTOR = 9
    LEARNER = 10  # the global generators, while a learner is built or updates


def seeded_rng(seed: int, domain: SeedDomain, *numbers: int) -> np.random.Generator:
    """Return the generator for one use of randomness. `numbers` single out, say, a worker."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(domain, *numbers)))


def episode_seed(rng: np.random.Generator) -> int:
    """Draw a seed for an environment's `reset`."""
    return int(rng.integers(2**31))  # some simulators take no more than a C int


def constructor_seed(seed: int, instance: str) -> int:
    """Return the seed of the global generators while the named environment is constructed."""
    return episode_seed(seeded_rng(seed, SeedDomain.CONSTRUCTOR, *instance.encode()))
