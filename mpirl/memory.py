"""Counts what a run will hold in memory, and refuses each part before it is allocated.

Without the count, a buffer that is too large would be found out only hours later, since the
system provides its pages as they fill, and then by the out-of-memory killer, which gives no reason.
"""

import math
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

import psutil

from mpirl.errors import UsageError
from mpirl.mpi import cgroups
from mpirl.mpi.world import World

_WORTH_MENTIONING_BYTES = 10**8
_SCORES_BYTES = 500  # of one episode: a small dictionary, and its pickled form


class TooLargeError(UsageError):
    """Something does not fit in memory. `shortage` is the message without its advice."""

    def __init__(self, shortage: str, advice: str = "") -> None:
        super().__init__(f"{shortage}: {advice}" if advice else shortage)
        self.shortage = shortage


def node_memory(membership: Path = cgroups.MEMBERSHIP, root: Path = cgroups.ROOT) -> int:
    """Return the node's memory in bytes, or less if a cgroup limits the job (Slurm's `--mem`)."""
    return int(min(psutil.virtual_memory().total, cgroups.memory_limit(membership, root)))


def process_memory() -> float:
    """Return the bytes that `ulimit -v` and `ulimit -d` still leave this process, or infinity."""
    used, left = psutil.Process().memory_info(), math.inf
    data = getattr(used, "data", 0)  # only Linux reports it
    for kind, used_bytes in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, data)):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            left = min(left, max(limit - used_bytes, 0))
    return left


@dataclass
class _Limit:
    """A memory limit, such as a node's or a GPU's, and the bytes reserved against it so far."""

    place: str  # completes "... need 9 GB of memory", with {} for the limit
    limit: float
    reserved: int = 0

    def take(self, needed: int, what: str, advice: str) -> None:
        if self.reserved + needed > self.limit:
            shortage = f"{what} need {_gigabytes(needed)} of memory"
            if self.reserved >= _WORTH_MENTIONING_BYTES:
                shortage += f", beside {_gigabytes(self.reserved)} for other parts of the run,"
            raise TooLargeError(f"{shortage} {self.place.format(_gigabytes(self.limit))}", advice)
        self.reserved += needed


def _gigabytes(size: float) -> str:
    # A damaged file may state a size that no float can hold.
    return f"{min(size, 10**30) / 1e9:,.1f} GB"


class MemoryBudget:
    """A tally of the memory that a rank has reserved, checked against node, process and GPU limits.

    Every rank of a node is taken to reserve the same, so no communication is needed.
    """

    def __init__(self, world: World, gpu_bytes: int | None = None) -> None:
        self._world = world
        self._node = _Limit("on a node that offers {}", node_memory())
        self._process = _Limit("in a process that ulimit leaves {}", process_memory())
        self._gpu = _Limit("on a GPU that offers {}", gpu_bytes) if gpu_bytes else None

    def reserve(
        self, size: int, what: str, advice: str, workers: int | None, on_device: bool
    ) -> None:
        """Count `size` bytes against the memory limits, or raise an error if they do not fit.

        The function `reserve` explains the arguments.
        """
        if workers is None:
            in_process, on_node = 1, self._world.local_size
        else:
            in_process = math.ceil(workers / self._world.size)
            on_node = min(workers, in_process * self._world.local_size)
        if on_device and self._gpu:
            self._gpu.take(size * in_process, what, advice)
        else:
            self._node.take(size * on_node, what, advice)
            self._process.take(size * in_process, what, advice)


_budget: ContextVar[MemoryBudget | None] = ContextVar("memory budget", default=None)


@contextmanager
def counting_memory(world: World, gpu_bytes: int | None = None) -> Iterator[None]:
    """Add up all memory reservations within the block, so that their sum must fit the limits.

    Outside such a block, each reservation is judged alone.
    """
    token = _budget.set(MemoryBudget(world, gpu_bytes))
    try:
        yield
    finally:
        _budget.reset(token)


def reserve(
    size: int, what: str, advice: str = "", *, workers: int | None = None, on_device: bool = False
) -> None:
    """Raise a `TooLargeError` unless every rank has memory for `size` more bytes.

    With `workers`, the job's number of workers, each of them needs that many bytes instead.
    `on_device` marks tensors that lie on the GPU if the run has one. In the message, `what` is the
    plural subject, as in "the buffers", and `advice` says which flag to lower.
    """
    budget = _budget.get() or MemoryBudget(World(None))
    budget.reserve(size, what, advice, workers, on_device)


def reserve_test_episodes(count: int, flag: str) -> None:
    """Refuse `count` test episodes unless memory has room for their scores on every rank."""
    reserve(count * _SCORES_BYTES, f"the scores of {count:,} test episodes", f"lower --{flag}")
