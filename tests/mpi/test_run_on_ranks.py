import ctypes
import os
import sys
import time

import psutil
import pytest

from mpirl.errors import UsageError
from mpirl.mpi.faults import abort_on_error
from mpirl.mpi.processes import is_alive
from mpirl.mpi.run_on_ranks import LaunchError, launch
from mpirl.mpi.world import get_world


def test_ranks_share_the_path_and_folder_and_can_launch_again(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "only_here.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)

    def on_rank():
        import only_here

        nested = launch(lambda: get_world().size, 3, timeout=60) if get_world().rank else None
        return only_here.ANSWER, os.getcwd(), nested

    folder = os.getcwd()
    assert launch(on_rank, 2, timeout=60) == [(42, folder, None), (42, folder, [3, 3, 3])]


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        (lambda: sys.exit(0), r"(?s)Traceback.*in on_rank.*mpirl: rank 1 on \S+: SystemExit"),
        (lambda: ctypes.string_at(0), r"(?s)Segmentation fault.*in on_rank"),
    ],
    ids=["exit", "segfault"],
)
def test_a_failure_raises_with_that_ranks_traceback(fault, report):
    def on_rank():
        with abort_on_error():
            if get_world().rank == 1:
                fault()
            get_world().barrier()

    with pytest.raises(LaunchError, match=report):
        launch(on_rank, 2, timeout=60)


def test_a_usage_error_on_all_ranks_stays_one():
    def on_rank():
        raise UsageError("gamma must be below 1")

    with pytest.raises(UsageError, match=r"^gamma must be below 1$"):
        launch(on_rank, 2, timeout=60)


def test_a_timeout_leaves_no_process(tmp_path):
    def on_rank():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(600)

    with pytest.raises(TimeoutError):
        launch(on_rank, 2, timeout=8)  # long enough for ranks to start on a busy machine
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 2
    assert not [p for p in psutil.process_iter() if p.pid in pids and is_alive(p)]


@pytest.mark.parametrize(("fn", "ranks"), [(print, 0), (print, 1.5), (None, 2)])
def test_bad_arguments_are_refused(fn, ranks):
    with pytest.raises(UsageError):
        launch(fn, ranks)
