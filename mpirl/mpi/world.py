"""Defines `World`, the ranks of a job with the collectives that mpirl runs among them."""

from __future__ import annotations

import functools
import os
import pickle
import socket
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray

from mpirl.errors import UsageError
from mpirl.mpi import abort, progress
from mpirl.mpi.cgroups import cpu_quota
from mpirl.mpi.cores import allowed_cpus, core_share
from mpirl.mpi.launcher import INSTALL_HINT, in_interactive_step, launcher_rank, launcher_size
from mpirl.mpi.library import adapt_to_container, library_name, srun_advice
from mpirl.mpi.shared_memory import unlink_mpich_segments

if TYPE_CHECKING:
    from mpi4py import MPI

__all__ = ["World", "as_world", "get_world", "launcher_rank"]

T = TypeVar("T")


class World:
    """A group of MPI ranks, with the collective operations among them.

    Creating one is collective, and so is every method but ``share``. Collectives on host memory are
    nonblocking, whatever the number of cores. MPI's blocking calls spin, which starves ranks that
    share a core; and they may add in another order, so that choosing by the machine would make a
    run's bits depend on it.
    """

    def __init__(self, comm: MPI.Intracomm | None) -> None:
        self.comm = comm
        self.rank = 0
        self.size = 1
        self.library = "none"  # the MPI library's name and version
        self.host = socket.gethostname()
        self.wait_seconds = 0.0  # spent inside collectives
        self.oversubscribed = True  # until we know, below
        if comm is not None:
            from mpi4py import MPI

            self.rank, self.size = comm.rank, comm.size
            self.library = library_name(MPI.get_vendor(), MPI.Get_library_version())
            self._in_place = MPI.IN_PLACE
            self._operations = {"sum": MPI.SUM, "max": MPI.MAX, "min": MPI.MIN}

        process = (os.getpid(), psutil.Process().create_time())
        hosts, masks, processes = zip(
            *self.allgather((self.host, allowed_cpus(), process)), strict=True
        )
        self.hosts: tuple[str, ...] = hosts
        neighbours = [rank for rank, host in enumerate(hosts) if host == self.host]
        self.local_rank = neighbours.index(self.rank)  # among the ranks on this host
        self.local_size = len(neighbours)
        self.local_processes: list[tuple[int, float]] = [processes[rank] for rank in neighbours]
        share = core_share(masks[self.rank], [masks[rank] for rank in neighbours], cpu_quota())
        self.cores = max(1, int(share))  # that this rank may use
        self.oversubscribed = self.local_size > 1 and share < 1

    def allreduce(
        self, array: NDArray[Any], op: Literal["sum", "max", "min"] = "sum"
    ) -> NDArray[Any]:
        """Allreduce a contiguous array in place over the ranks; every rank gets the same bits."""
        if self.comm is not None and self.size > 1:
            self._finish(self.comm.Iallreduce(self._in_place, array, self._operations[op]))
        return array

    @functools.cached_property
    def cuda_aware(self) -> bool:
        """Whether the user vouches on every rank that MPI reads GPU memory. Collective at first.

        MPI is not asked: Open MPI says yes if it was built so, even where its transport crashes.
        """
        is_vouched_for = os.environ.get("MPIRL_CUDA_AWARE_MPI") == "1"
        return self.comm is not None and all(self.allgather(is_vouched_for))

    def sum_on_device(self, tensor: Any) -> None:
        """Sum a GPU tensor over the ranks in place, without a copy to the host.

        Unlike the other collectives it blocks: Open MPI's Iallreduce takes no GPU memory.
        """
        assert self.comm is not None
        with self._waiting():
            self.comm.Allreduce(self._in_place, tensor)

    def broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        """Overwrite a contiguous array with rank 0's."""
        if self.comm is not None and self.size > 1:
            self._finish(self.comm.Ibcast(array, root=0))
        return array

    def allgather(self, value: T) -> list[T]:
        """Return every rank's picklable value, in rank order."""
        if self.comm is None or self.size == 1:
            return [value]
        mine = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        lengths = np.zeros(self.size, np.int64)
        lengths[self.rank] = len(mine)
        ends = self.allreduce(lengths).cumsum()
        joined = np.empty(ends[-1], np.uint8)
        self._finish(self.comm.Iallgatherv(mine, [joined, lengths.tolist()]))
        return [pickle.loads(part.data) for part in np.split(joined, ends[:-1])]

    def gather(self, value: T) -> list[T]:
        """Gather every rank's picklable value on rank 0, in rank order. The others get ``[]``."""
        if self.comm is None or self.size == 1:
            return [value]
        mine = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        lengths = self.allgather(len(mine))
        if self.rank != 0:
            self._finish(self.comm.Igatherv(mine, None, root=0))
            return []
        joined = np.empty(sum(lengths), np.uint8)
        self._finish(self.comm.Igatherv(mine, [joined, lengths], root=0))
        return [pickle.loads(part.data) for part in np.split(joined, np.cumsum(lengths)[:-1])]

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's picklable value. What the other ranks pass is ignored."""
        if self.size == 1:
            return value
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == 0 else b""
        (length,) = self.broadcast(np.array([len(data)]))
        if self.rank == 0:
            self.broadcast(np.frombuffer(data, np.uint8))
            return value
        received: T = pickle.loads(self.broadcast(np.empty(length, np.uint8)).data)
        return received

    def barrier(self) -> None:
        """Return once every rank has called this."""
        if self.comm is not None and self.size > 1:
            self._finish(self.comm.Ibarrier())

    def share(self, count: int) -> range:
        """Return this rank's contiguous part of ``range(count)``.

        The first ranks take one more each if ``count`` does not divide evenly.
        """
        each, remainder = divmod(count, self.size)
        start = self.rank * each + min(self.rank, remainder)
        length = each + 1 if self.rank < remainder else each
        return range(start, start + length)

    def _finish(self, request: MPI.Request) -> None:
        """Wait for a nonblocking collective, leaving the core to others meanwhile."""
        # Yielding is quickest, but over a long wait it takes time from the ranks we wait for.
        sleep_after = time.perf_counter() + (0.002 if self.oversubscribed else 0.02)
        with self._waiting():
            while not request.Test():
                if time.perf_counter() < sleep_after:
                    os.sched_yield()
                else:
                    time.sleep(0.0002)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        """Tell the watchdog that this rank is inside a collective, and count the time."""
        start = time.perf_counter()
        progress.waiting = True
        yield
        progress.waiting = False
        progress.heartbeat()
        self.wait_seconds += time.perf_counter() - start


@functools.cache
def get_world() -> World:
    """Return the World of all this job's ranks. The first call starts MPI, and is collective."""
    if in_interactive_step() and "mpi4py.MPI" not in sys.modules:
        return World(None)  # MPI would wait for the step's other tasks, which have ended
    copies = launcher_size()
    adapt_to_container()
    try:
        with warnings.catch_warnings():
            # Every lone copy would warn; the error below says it once, with the cure.
            warnings.filterwarnings("ignore", "suspicious MPI execution environment")
            from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py's RuntimeError: no library to load
        if copies == 1:
            return World(None)
        cause = str(error).partition("\n")[0]
        raise UsageError(
            f"the launcher started {copies} processes, but there is no MPI library to join them "
            f"({cause}): {INSTALL_HINT}"
        ) from error
    world = World(MPI.COMM_WORLD)
    unlink_mpich_segments()  # every rank has started, since making a World is collective
    if world.size == 1 and copies > 1:
        raise UsageError(
            f"the launcher started {copies} lone copies instead of one job, because it does not "
            f"match the MPI library ({world.library}): use that library's own mpirun, or "
            f"{srun_advice(world.library)}"
        )
    if world.size > 1:
        # Messages about faults get a communicator of their own, where no user code receives them.
        channel, request = MPI.COMM_WORLD.Idup()
        world._finish(request)
        abort.protect(abort.Peers(world.rank, world.size, channel, world.local_processes))
    return world


def as_world(comm: MPI.Intracomm | World | None) -> World:
    """Return the World of an mpi4py communicator; None means the whole job.

    The first call for each communicator is collective.
    """
    if comm is None:
        return get_world()
    if isinstance(comm, World):
        return comm
    from mpi4py import MPI

    if comm == MPI.COMM_WORLD:
        return get_world()
    # As an attribute, the World goes when its communicator is freed and the handle reused.
    world = comm.Get_attr(_world_attribute())
    if not isinstance(world, World):
        world = World(comm)
        comm.Set_attr(_world_attribute(), world)
        if MPI.COMM_WORLD.size > 1:
            abort.protect_without_notices()
    return world


@functools.cache
def _world_attribute() -> int:
    """Return the MPI attribute key under which a communicator caches its `World` object."""
    from mpi4py import MPI

    return MPI.Comm.Create_keyval()
