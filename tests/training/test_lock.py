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
