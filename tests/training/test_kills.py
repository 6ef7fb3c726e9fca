"""SIGKILL at random moments loses nothing. MPIRL_TEST_KILLS=20 runs the long form."""

import os
import random
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from runs import as_flags, assert_same_run, checkpoints

from mpirl.mpi.launcher import child_environment, mpirun_command
from mpirl.mpi.processes import kill_tree

KILLS = int(os.environ.get("MPIRL_TEST_KILLS", "3"))


def wait_for(condition, job):
    deadline = time.monotonic() + 120
    while not condition():
        assert job.poll() is None, "the run ended before it could be killed"
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(
    ("alg", "env"),
    [
        pytest.param("her", "FetchPush-v4", marks=pytest.mark.slow),
        pytest.param("sac", "Hopper-v5", marks=pytest.mark.exhaustive),
    ],
)
def test_a_killed_run_ends_as_an_unbroken_one(alg, env, tmp_path, mpirun):
    settings = {"alg": alg, "env": env, "total_timesteps": 500 * KILLS + 500, "hidden": 64}
    settings |= {"total_start_steps": 200, "total_epoch_steps": 300, "total_test_rollouts": 2}
    arguments = ["-m", "mpirl.run", *as_flags(settings), "--resume", "--checkpoint_seconds=0.1"]
    folder, rng, during_saves = tmp_path / "killed", random.Random(0), 0

    def is_saving():
        return any(folder.glob("checkpoints/unfinished-*"))

    for kill in range(KILLS):
        before = checkpoints(folder)[-1:]
        command = [*mpirun_command(2), sys.executable, *arguments, f"--log_path={folder}"]
        job = subprocess.Popen(command, env=child_environment(), stdin=subprocess.DEVNULL)
        try:
            wait_for(lambda before=before: checkpoints(folder)[-1:] != before, job)
            time.sleep(rng.uniform(0, 0.4))
            processes = psutil.Process(job.pid).children(recursive=True)
            if kill % 3 == 0:
                wait_for(is_saving, job)
            for process in reversed(processes):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        finally:
            kill_tree(job)
        psutil.wait_procs(processes, timeout=1)
        during_saves += is_saving()

    print(f"{during_saves} of {KILLS} kills came during a save")
    for path in (folder, tmp_path / "unbroken"):
        assert mpirun(2, *arguments, f"--log_path={path}", timeout=600).returncode == 0
    assert_same_run(folder, tmp_path / "unbroken")
