"""Refuses buffers that the node cannot hold. Their pages are touched only as they fill."""

import math
from pathlib import Path

import psutil

from mpirl.errors import UsageError
from mpirl.mpi import cgroups
from mpirl.mpi.world import World


def node_memory(membership: Path = cgroups.MEMBERSHIP, root: Path = cgroups.ROOT) -> int:
    """Return the node's memory in bytes, or less if a cgroup limits the job (Slurm's `--mem`)."""
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit(membership, root)))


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
