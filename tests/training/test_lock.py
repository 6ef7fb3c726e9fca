import errno
import fcntl
import os
import socket
import threading
import time

import pytest
from runs import tiny

from mpirl import UsageError
from mpirl.training import lock


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "WATCH_SECONDS", 1)


def test_a_second_job_is_refused_while_the_first_runs(tmp_path):
    with lock.locked(tmp_path), pytest.raises(UsageError, match="in use by another job"):
        tiny(tmp_path, resume=True)
    assert tiny(tmp_path, resume=True).finished


def test_the_holder_keeps_renewing(tmp_path):
    with lock.locked(tmp_path):
        first = (tmp_path / "mpirl.lock").read_text()
        time.sleep(0.5)
        assert (tmp_path / "mpirl.lock").read_text() != first


def test_another_hosts_lock_counts_only_while_it_is_renewed(tmp_path):
    """As on a file system whose flock does not reach other hosts."""
    path, died = tmp_path / "mpirl.lock", threading.Event()
    path.write_text("elsewhere token 0")

    def renew():
        while not died.wait(0.05):
            lock._write(path, "elsewhere token", time.monotonic_ns())

    other_host = threading.Thread(target=renew)
    other_host.start()
    try:
        with pytest.raises(UsageError, match="on elsewhere"), lock.locked(tmp_path):
            pass
    finally:
        died.set()
        other_host.join()
    with lock.locked(tmp_path):
        assert not path.read_text().startswith("elsewhere")


@pytest.mark.parametrize("number", [errno.EWOULDBLOCK, errno.ENOSYS, errno.ENOLCK])
def test_without_flock_the_counter_decides(tmp_path, monkeypatch, number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", fail)
        (tmp_path / "mpirl.lock").write_text("dead-node token 7")
        first = lock.locked(tmp_path)
        first.__enter__()
    with pytest.raises(UsageError, match="in use"), lock.locked(tmp_path):
        pass  # this one gets the flock, which must not be taken for the first's death
    first.__exit__(None, None, None)


def test_the_lock_file_itself_is_never_flocked(tmp_path):
    """NFSv3 would keep that lock after a node's death, and SMB would bar reading the file."""
    with lock.locked(tmp_path), (tmp_path / "mpirl.lock").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_a_busy_flock_counts_while_its_job_lives(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lock, "_renew", lambda *arguments: None)  # as in a suspended job
        with lock.locked(tmp_path):
            with pytest.raises(UsageError, match="in use"), lock.locked(tmp_path):
                pass
            # Now the job is dead, and only a child that it forked holds the flock.
            lock._write(tmp_path / "mpirl.lock", f"{socket.gethostname()} held 1 0.5 token", 3)
            with lock.locked(tmp_path):
                pass


def test_a_job_that_lost_its_folder_ends(tmp_path, mpirun):
    code = f"""
import pathlib, time
from mpirl.training import lock
with lock.locked(folder := pathlib.Path({str(tmp_path)!r})):
    (folder / "mpirl.lock").write_text("elsewhere token 0")
    time.sleep(60)
"""
    result = mpirun(None, "-c", code, timeout=30)
    assert (result.returncode, "another job took over" in result.stderr) == (1, True)
