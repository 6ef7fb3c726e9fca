"""Works out how many cores a rank may use, from affinity masks and the other ranks on its node."""

import os
from collections import Counter


def allowed_cpus() -> set[int]:
    """Return the numbers of the CPUs on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def core_share(mine: set[int], node: list[set[int]], quota: float) -> float:
    """Return a rank's fair share of its node's cores, which may be a fraction.

    ``mine`` is its affinity mask, ``node`` holds the masks of all ranks on the node, and ``quota``
    is the cgroup's limit in cores, which they share.
    """
    claims = Counter(cpu for mask in node for cpu in mask)
    share = min(sum(1 / claims[cpu] for cpu in mine), quota / len(node))
    return round(share, 6)  # so that six thirds make two cores
