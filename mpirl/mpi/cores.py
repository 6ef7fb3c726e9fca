"""How many cores a rank may really use, given affinity masks, cgroup quotas and its neighbours."""

import os
from collections import Counter


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def core_share(mine: set[int], node: list[set[int]], quota: float) -> float:
    """A rank's fair share of cores, when the ranks on its node have the affinity masks ``node``."""
    claims = Counter(cpu for mask in node for cpu in mask)
    share = min(sum(1 / claims[cpu] for cpu in mine), quota / len(node))
    return round(share, 6)  # so that six thirds make two cores
