"""Reads the limits that Linux control groups put on this process, as containers and Slurm do."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")
ROOT = Path("/sys/fs/cgroup")


def cpu_quota(membership: Path = MEMBERSHIP, root: Path = ROOT) -> float:
    """Return the tightest limit on this process's CPU time, in cores, or infinity."""
    v1_files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    limits = _read_limits(membership, root, v1_files, ["cpu.max"])
    return min((quota / period for quota, period in limits if quota > 0), default=math.inf)


def memory_limit(membership: Path = MEMBERSHIP, root: Path = ROOT) -> float:
    """Return the tightest limit on this process's memory, in bytes, or infinity."""
    limits = _read_limits(membership, root, ["memory.limit_in_bytes"], ["memory.max"])
    return min((size for (size,) in limits), default=math.inf)


def _read_limits(
    membership: Path, root: Path, v1_files: list[str], v2_files: list[str]
) -> Iterator[list[int]]:
    """Yield the numbers in the named files, for each cgroup of this process and each above it."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        files = v1_files if controllers else v2_files  # version 2 lists no controllers
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((root / controllers / level / file).read_text() for file in files)
                yield [int(word) for word in text.split()]
