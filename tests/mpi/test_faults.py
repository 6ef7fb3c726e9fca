"""Each fault ends the job soon, with one report that names the right rank and no process left."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

JOB = Path(__file__).with_name("faulty_job.py")

# "ranks fault culprits...": the rank to blame and the cause. 0 ranks stands for no launcher.
WITH_TRACEBACK = {
    "3 exception 1": ("1", "KeyError: 'broken'"),
    "3 exception 1 2": ("[12]", "KeyError: 'broken'"),
    "4 exception 0 1 2 3": ("[0-3]", "KeyError: 'broken'"),
    "0 exception 0": ("0", "KeyError: 'broken'"),
    "2 exit 1": ("1", "SystemExit: 0"),
    "0 exit 0": ("0", "SystemExit: 0"),
    "3 drift 2": ("2", "OutOfSyncError: weights on rank 2 differ"),
}
ONE_LINE = {
    "2 training 1": ("1", "the reward is NaN"),
    "2 usage 1": ("1", "no such environment"),
    "2 usage_before_mpi 1": ("1", "no such environment"),
    "3 usage_together 1 2": ("1", "no such environment"),
    "3 stop 0": ("0", "stalled: no sign of life"),
    "4 stop 1": ("1", "stalled: no sign of life"),
}
WITH_STACK = {
    "2 freeze_with_gil 0 1": ("[01]", "stalled: frozen in native code"),
    "0 freeze_with_gil 0": ("0", "stalled: frozen in native code"),
    "3 freeze_with_gil 1": ("1", "stalled: no sign of life"),
    "4 freeze 1": ("1", "stalled: no progress for 1 s, outside any collective$"),
    "0 freeze 0": ("0", "stalled: no progress"),
    "2 segfault 1": ("1", "Segmentation fault"),
}
SHARED = ["3 usage 0 1 2", "3 usage_before_mpi 0 1 2", "3 usage_together 0 1 2", "0 usage 0"]


@pytest.fixture(scope="module")
def jobs(request, mpirun, tmp_path_factory):
    """The selected tests' jobs, run side by side because they mostly wait."""

    def run(case, folder):
        ranks, *arguments = case.split()
        result = mpirun(int(ranks) or None, JOB, folder, *arguments, timeout=60)
        # A few seconds on an idle machine. Four jobs share this one, perhaps with other tests.
        assert time.time() - (folder / "time").stat().st_mtime < 25, result.stderr
        return result

    tests = [item for item in request.session.items if "jobs" in getattr(item, "fixturenames", [])]
    cases = [item.callspec.params["case"] for item in tests if item.path == request.path]
    with ThreadPoolExecutor(4) as pool:
        yield {case: pool.submit(run, case, tmp_path_factory.mktemp("job")) for case in cases}


def own_lines(stderr):
    """Without what Open MPI's launcher adds on a non-zero status, which only it controls."""
    box, complaint = r"^-{60,}$.*?^-{60,}\n\x00?", r"^\[[^\n]*(PMIX ERROR|ORTE_ERROR_LOG)[^\n]*\n"
    return re.sub(f"(?ms){box}|{complaint}", "", stderr).splitlines()


def assert_blames(result, rank, cause):
    assert result.returncode not in (0, 2, 75)
    assert result.stderr.count("mpirl: ") == 1, result.stderr
    assert re.match(rf"mpirl: rank {rank} on \S+: {cause}", own_lines(result.stderr)[-1])


@pytest.mark.parametrize("case", WITH_STACK)
def test_a_frozen_or_crashed_rank_is_named_with_its_stack(jobs, case):
    result = jobs[case].result()
    assert_blames(result, *WITH_STACK[case])
    assert result.stderr.count("in faulty_step") == 1


@pytest.mark.parametrize("case", WITH_TRACEBACK)
def test_an_exception_gives_one_traceback(jobs, case):
    result = jobs[case].result()
    assert_blames(result, *WITH_TRACEBACK[case])
    assert result.stderr.count("Traceback") == 1
    assert f"rank {case.split()[-1]} started" in result.stdout


@pytest.mark.parametrize("case", ONE_LINE)
def test_a_fault_that_needs_no_traceback_gives_one_line(jobs, case):
    result = jobs[case].result()
    assert_blames(result, *ONE_LINE[case])
    assert len(own_lines(result.stderr)) == 1


@pytest.mark.parametrize("case", SHARED)
def test_a_shared_usage_error_is_one_line_and_status_2(jobs, case):
    result = jobs[case].result()
    assert own_lines(result.stderr) == ["mpirl: no such environment"]
    assert result.returncode == 2


@pytest.mark.parametrize("case", ["2 kill 1"])
def test_a_killed_rank_ends_the_job(jobs, case):
    assert jobs[case].result().returncode not in (0, 75)


def test_status_75_passes_through_and_no_heartbeat_remains(mpirun, tmp_path):
    (tmp_path / "heartbeat-earlier-0.json").write_text("[9, 1, 1000, false]\n")
    (tmp_path / "heartbeat-earlier-all.verdict").touch()
    result = mpirun(2, JOB, tmp_path, "none")
    assert (result.returncode, own_lines(result.stderr)) == (75, [])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("comm", ["None", "MPI.COMM_WORLD.Dup()"])
def test_a_users_script_does_not_hang_on_an_uncaught_exception(mpirun, comm):
    script = f"""
from mpi4py import MPI
from mpirl.mpi import check_synced
check_synced(1, {comm})
1 / (MPI.COMM_WORLD.rank - 1)
MPI.COMM_WORLD.Barrier()
"""
    assert_blames(mpirun(2, "-c", script, timeout=30), "1", "ZeroDivisionError")


def test_a_script_can_catch_a_shared_usage_error_and_go_on(mpirun):
    script = """
from mpirl.errors import UsageError
from mpirl.mpi.faults import abort_on_error
from mpirl.mpi.world import get_world
try:
    with abort_on_error():
        get_world()
        raise UsageError("caught")
except UsageError:
    get_world().barrier()
raise UsageError("uncaught")
"""
    result = mpirun(2, "-c", script, timeout=30)
    assert (result.returncode, own_lines(result.stderr)) == (2, ["mpirl: uncaught"])


def test_a_command_that_needs_no_mpi_starts_none(mpirun):
    script = """
import atexit, sys
import mpirl.mpi.signals
from mpirl.mpi.faults import run_main
atexit.register(lambda: print({"mpi4py", "numpy", "torch"} & set(sys.modules)))
run_main(lambda: sys.exit(0))
"""
    result = mpirun(None, "-c", script)
    assert (result.returncode, result.stdout) == (0, "set()\n")


START = """
from mpirl.mpi.faults import run_main
from mpirl.mpi.world import get_world
run_main(lambda: print(get_world().size, get_world().comm, get_world().library))
"""
NO_LIBRARY = {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}


def test_one_process_needs_no_mpi_library(mpirun):
    assert mpirun(None, "-c", START, env=NO_LIBRARY).stdout == "1 None none\n"


def test_a_launcher_without_a_library_is_refused_once(mpirun):
    result = mpirun(3, "-c", START, env=NO_LIBRARY)
    (line,) = own_lines(result.stderr)
    assert re.match(r"mpirl: the launcher started 3 processes.*mpirl\[mpich\]", line)
    assert result.returncode == 2


def test_lone_copies_are_refused(mpirun):
    result = mpirun(None, "-c", START, env={"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"})
    assert re.fullmatch(r"mpirl: the launcher started 4 lone copies.*=pmi[2x].*\n", result.stderr)
    assert result.returncode == 2
