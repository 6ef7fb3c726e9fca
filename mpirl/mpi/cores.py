"""How many cores a rank may really use, given affinity masks, cgroup quotas and its neighbours."""

import math
import os
from collections import Counter
from contextlib import suppress
from pathlib import Path


def allowed_cpus() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def cpu_quota(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> float:
    """The tightest limit, in cores, on this process's cgroup and those above it, or infinity."""
    quota = math.inf
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / controllers / level / file).read_text() for file in files)
                allowed, period = map(int, text.split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def core_share(mine: set[int], node: list[set[int]], quota: float) -> float:
    """A rank's fair share of cores, when the ranks on its node have the affinity masks ``node``."""
    claims = Counter(cpu for mask in node for cpu in mask)
    share = min(sum(1 / claims[cpu] for cpu in mine), quota / len(node))
    return round(share, 6)  # so that six thirds make two cores
