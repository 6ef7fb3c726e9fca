"""Random streams. Each depends on the seed and on its purpose, never on the rank."""

from enum import IntEnum

import numpy as np

FIRST_INSTANCE = "the start-up check"  # the name of the environment that is made first, and tested


class SeedDomain(IntEnum):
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


def seeded_rng(seed: int, purpose: SeedDomain, *numbers: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(purpose, *numbers)))


def episode_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**31))  # some simulators take no more than a C int


def constructor_seed(seed: int, instance: str) -> int:
    """Return the seed for what the constructor of the named environment instance draws."""
    return episode_seed(seeded_rng(seed, SeedDomain.CONSTRUCTOR, *instance.encode()))
