"""Curiosity-driven exploration (Pathak et al. 2017): TRPO with an intrinsic curiosity module."""

from dataclasses import dataclass

from mpirl.algorithms.trpo import TRPO


@dataclass(frozen=True, kw_only=True)
class CuriousTRPO(TRPO):
    """TRPO with the exploration bonus of an intrinsic curiosity module (ICM)."""

    env = "mpirl/MountainCarGoal-v0"
    curiosity = "icm"
