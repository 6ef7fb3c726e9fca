"""What the whole suite shares. Unmarked tests run in a world of one rank."""

import os
import subprocess
import sys
import time
import uuid
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

from mpirl.mpi import launcher
from mpirl.mpi.processes import is_alive, kill_tree

TESTS = str(Path(__file__).parent)
sys.path.insert(0, TESTS)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [TESTS, os.environ.get("PYTHONPATH")]))

# On a busy machine, threads that wait for each other make small networks many times slower.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", derandomize=True, max_examples=30, deadline=None, database=None)
settings.load_profile("quick")

# Under `mpirun -np 2 python -m pytest`, the first process leaves the launcher's job and runs the
# suite, and the others have nothing to do. The ranks of a marked test have started MPI already.
IS_SPARE_PROCESS = False
if launcher.launcher_size() > 1 and "mpi4py.MPI" not in sys.modules:
    IS_SPARE_PROCESS = launcher.launcher_rank() > 0
    for variable in launcher.job_variables():
        del os.environ[variable]


def pytest_configure():
    if IS_SPARE_PROCESS:
        os._exit(0)


def processes_with(variable):
    """The living processes that inherited an environment variable, orphans included."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if variable in process.environ() and is_alive(process):
                found.append(process)
    return found


def run_python(ranks, *python_args, timeout=120, env=None, cwd=None):
    tag = f"MPIRL_TEST_{uuid.uuid4().hex}"
    command = [] if ranks is None else launcher.mpirun_command(ranks)
    command += [sys.executable, *map(str, python_args)]
    job = subprocess.Popen(
        command,
        env=launcher.child_environment() | {tag: "1"} | (env or {}),
        cwd=cwd,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        stdout, stderr = job.communicate(timeout=timeout)
    except subprocess.TimeoutExpired as expired:
        output = ((expired.stdout or b"") + (expired.stderr or b"")).decode(errors="replace")
        pytest.fail(f"still running after {timeout} s: {command}\n{output}", pytrace=False)
    finally:
        kill_tree(job)
        job.stdout.close()
        job.stderr.close()
        deadline = time.monotonic() + 3
        while (left := processes_with(tag)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            with suppress(psutil.Error):
                process.kill()
    assert not left, f"processes left behind: {left}\n{stderr}"
    return subprocess.CompletedProcess(command, job.returncode, stdout, stderr)


@pytest.fixture(scope="session")
def mpirun():
    """`mpirun(ranks, *python_args, timeout=120, env=None, cwd=None)`; no launcher if ranks is None.

    Returns a CompletedProcess, and fails the test if the job overruns or leaves a process behind.
    """
    return run_python


@pytest.fixture
def kernel_calls(monkeypatch):
    """A counter of the C kernels' "forward" passes, and of backward passes that are "replays".

    Only the replay of a captured graph runs a backward kernel outside of autograd.
    """
    import torch  # not at the top, since most ranks that tests launch never need it

    from mpirl.accel import mlp_pass

    native = mlp_pass.native  # some tests put an emulating build there
    calls, forward, backward = Counter(), native.forward, native.backward

    def counted_forward(*arguments):
        calls["forward"] += 1
        return forward(*arguments)

    def counted_backward(*arguments):
        if torch._C._current_graph_task_id() == -1:
            calls["replays"] += 1
        return backward(*arguments)

    monkeypatch.setattr(native, "forward", counted_forward)
    monkeypatch.setattr(native, "backward", counted_backward)
    return calls


@pytest.fixture
def refusal(mpirun, tmp_path):
    """The one line with which two ranks refuse these flags."""

    def refused(*flags):
        result = mpirun(2, "-m", "mpirl.run", f"--log_path={tmp_path / 'refused'}", *flags)
        (line,) = (line for line in result.stderr.splitlines() if "mpirl" in line)
        assert result.returncode == 2
        return line

    return refused
