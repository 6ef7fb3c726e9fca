"""What must not count as a stall. Real stalls are among the faults in test_faults.py."""

import os
import subprocess
import time

import pytest

from mpirl.mpi.progress import heartbeat
from mpirl.mpi.watchdog import Watchdog, extended_timeout
from mpirl.mpi.world import get_world


def work(seconds):
    for _ in range(int(seconds * 20)):
        time.sleep(0.05)
        heartbeat()


@pytest.mark.mpi(ranks=3, timeout=90)
def test_slow_work_unseen_files_and_suspension_are_no_stall(tmp_path):
    world = get_world()
    with Watchdog(world, tmp_path / "shared", 0.5):
        if world.rank == 1:
            with extended_timeout():
                time.sleep(2.5)
        world.barrier()

        pids = " ".join(map(str, world.allgather(os.getpid())))
        if world.rank == 0:
            script = f"kill -STOP {pids}; sleep 2.5; kill -CONT {pids}"
            subprocess.run(["sh", "-c", script], check=True)
        world.barrier()

    # The extreme of a slow file system: no rank ever sees another's file.
    with Watchdog(world, tmp_path / f"only-{world.rank}", 0.5):
        if world.rank == 1:
            work(3)
        world.barrier()

    world.barrier()
    assert not list(tmp_path.glob("*/*"))


def test_zero_seconds_disables_it(tmp_path):
    with Watchdog(get_world(), tmp_path / "beats", 0), extended_timeout():
        assert not (tmp_path / "beats").exists()
