"""Refuses buffers that the node cannot hold. Their pages are touched only as they fill."""

import math
from contextlib import suppress
from pathlib import Path

import psutil

from mpirl.errors import UsageError
from mpirl.mpi.world import World


def node_memory(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> int:
    """Bytes of memory, or less if a cgroup limits the job, as Slurm's `--mem` does."""
    limits = [psutil.virtual_memory().total]
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        group, file = (
            Path(name.lstrip("/")),
            "memory.limit_in_bytes" if controllers else "memory.max",
        )
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                limits.append(int((root / controllers / level / file).read_text()))
    return min(limits)


def require_memory(
    worker_bytes: int, workers: int, world: World, setting: str = "buffer_size"
) -> None:
    on_this_node = min(workers, math.ceil(workers / world.size) * world.local_size)
    needed, available = on_this_node * worker_bytes, node_memory()
    if needed > available:
        raise UsageError(
            f"the buffers need {needed / 1e9:,.1f} GB of memory on a node that offers "
            f"{available / 1e9:,.1f} GB: lower --{setting}"
        )
