import os
import time

import numpy as np
import pytest

from mpirl.mpi.launcher import launcher_rank
from mpirl.mpi.world import World, as_world, get_world


@pytest.mark.mpi(ranks=3)
def test_collectives(comm):
    world = get_world()
    rank = world.rank
    assert (rank, world.local_rank, launcher_rank()) == (comm.rank,) * 3
    assert (world.size, world.local_size) == (3, 3)

    for op, expected in [("sum", [3, -3]), ("max", [2, 0]), ("min", [0, -2])]:
        array = np.array([rank, -rank], np.float32)
        assert world.allreduce(array, op) is array
        assert array.tolist() == expected
    assert world.broadcast(np.full((2, 2), rank + 7)).tolist() == [[7, 7], [7, 7]]
    assert world.allgather("x" * 50_000 * rank) == ["", "x" * 50_000, "x" * 100_000]
    assert world.broadcast_object({"from": rank}) == {"from": 0}
    assert world.allgather(list(world.share(7))) == [[0, 1, 2], [3, 4], [5, 6]]
    assert world.allgather(list(world.share(1))) == [[0], [], []]

    noise = np.random.default_rng(rank).normal(size=250_001).astype(np.float32)
    sums = [world.allreduce(noise.copy()).tobytes() for _ in range(3)]
    assert len({*sums, *world.allgather(sums[0])}) == 1

    assert as_world(comm) is as_world(None) is as_world(world) is world
    half = comm.Split(rank % 2)
    assert as_world(half) is as_world(half)
    assert as_world(half).allgather(rank) == ([1] if rank == 1 else [0, 2])


@pytest.mark.mpi(ranks=2)
@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity masks")
def test_ranks_that_share_a_core_leave_it_to_the_one_at_work(comm):
    os.sched_setaffinity(0, {comm.bcast(min(os.sched_getaffinity(0)))})
    world = World(comm)
    assert (world.cores, world.oversubscribed) == (1, True)
    cpu_before = time.process_time()
    if world.rank == 0:
        time.sleep(0.6)
    world.barrier()
    assert time.process_time() - cpu_before < 0.2
    assert world.rank == 0 or world.wait_seconds > 0.4


def test_a_world_without_mpi():
    world = World(None)
    assert world.allreduce(np.array([2.0])).tolist() == [2.0]
    assert (world.allgather("a"), world.broadcast_object("b")) == (["a"], "b")
    assert (world.share(3), world.oversubscribed, world.library) == (range(3), False, "none")
