from pathlib import Path

import pytest

JOB = """
import os, re, signal
from mpirl.mpi.world import get_world

world = get_world()
world.barrier()
print(*re.findall(r"/dev/shm/mpich_shm_\\w+", open("/proc/self/maps").read()), flush=True)
world.barrier()
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_killed_job_leaves_no_shared_memory(ranks, mpirun):
    result = mpirun(ranks, "-c", JOB, timeout=60)
    assert "Traceback" not in result.stderr
    segments = [Path(word) for word in result.stdout.split() if word.startswith("/dev/shm/")]
    if not segments:
        pytest.skip("this MPI library maps no such segment")
    assert not any(map(Path.exists, segments))
