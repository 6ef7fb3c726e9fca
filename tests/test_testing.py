"""The pytest plugin and with_mpi: directly where they pass, in an inner pytest where they fail."""

import os
import re

import pytest

from mpirl.mpi.world import get_world
from mpirl.testing import with_mpi


@pytest.fixture
def file_of_this_rank(tmp_path, comm):
    path = tmp_path / f"rank-{comm.rank}"
    path.write_text(str(os.getpid()))
    return path


@pytest.mark.mpi(ranks=[1, 3], timeout=60)
@pytest.mark.parametrize("word", ["a::b [c]"])
def test_a_marked_test_gets_real_ranks_and_one_folder(
    comm, mpi_ranks, word, tmp_path, file_of_this_rank
):
    assert comm.allreduce(word) == "a::b [c]" * mpi_ranks
    assert len({path.read_text() for path in tmp_path.iterdir()}) == mpi_ranks


def test_unmarked_tests_have_one_rank():
    assert get_world().size == 1


def sum_of_ranks():
    return sum(get_world().allgather(get_world().rank))


def test_with_mpi_runs_on_every_rank_and_shows_a_failure(tmp_path):
    @with_mpi(nproc=3)
    def body(folder):
        (folder / str(get_world().rank)).touch()
        assert sum_of_ranks() + get_world().rank != 5

    with pytest.raises(RuntimeError, match=r"(?s)assert \(3 \+ 2\) != 5.*mpirl: rank 2 on"):
        body(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "2"]


def test_with_mpi_skips_without_a_library(mpirun):
    program = "from mpirl.testing import with_mpi; with_mpi()(print)()"
    result = mpirun(None, "-c", program, env={"MPI4PY_LIBMPI": "/no/such/libmpi.so"})
    assert "SkipTest: mpi4py or its MPI library is missing" in result.stderr


MARKED = """
import time, pytest

@pytest.mark.mpi
def test_one_rank_fails(comm):
    assert comm.rank + 41 == 41
    comm.barrier()

@pytest.mark.mpi(timeout=1)
def test_hangs():
    time.sleep(600)

@pytest.mark.mpi(ranks=1)
def test_skips():
    pytest.skip("not today")

@pytest.mark.skip
@pytest.mark.mpi
def test_never_starts():
    assert False
"""


def test_failures_timeouts_and_skips_are_reported(mpirun, tmp_path):
    (tmp_path / "test_marked.py").write_text(MARKED)
    result = mpirun(None, "-m", "pytest", "-q", "-rs", cwd=tmp_path)
    assert "2 failed, 2 skipped" in result.stdout
    assert "assert (1 + 41) == 41" in result.stdout
    assert re.search(r"mpirl: rank 1 on \S+: test_marked.py::test_one_rank_fails", result.stdout)
    assert "did not finish within 1 s" in result.stdout
    assert "not today" in result.stdout


UNDER_A_LAUNCHER = """
import pytest

@pytest.mark.mpi(ranks=1)
def test_own_ranks(comm):
    assert comm.size == 1
    open("launches", "a").write("x")

def test_outer_world(comm):
    assert comm.allreduce(1) == 2

def test_one_rank_fails(comm):
    assert comm.rank + 41 == 41
    comm.barrier()
"""


def test_a_users_suite_under_mpirun_keeps_its_world_and_never_hangs(mpirun, tmp_path):
    (tmp_path / "test_outer.py").write_text(UNDER_A_LAUNCHER)
    result = mpirun(2, "-m", "pytest", "-q", cwd=tmp_path, timeout=60)
    assert result.returncode == 1
    assert "assert (1 + 41) == 41" in result.stderr
    assert "test_outer.py::test_one_rank_fails failed" in result.stderr
    assert (tmp_path / "launches").read_text() == "x"


def test_this_suite_runs_once_under_mpirun(mpirun):
    result = mpirun(2, "-m", "pytest", "-q", f"{__file__}::test_unmarked_tests_have_one_rank")
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("1 passed") == 1
