import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from runs import tiny

from mpirl.mpi import signals


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGTERM, signal.SIGINT])
def test_a_signal_only_sets_a_flag_even_twice(number):
    before = signal.getsignal(number)
    with signals.catching():
        assert signals.received() is None
        signal.raise_signal(number)
        signal.raise_signal(number)
        assert signals.received() == number.name
    assert signals.received() is None
    assert signal.getsignal(number) == before


def test_a_stop_file_counts_only_if_it_is_new(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(signals, "_next_look", 0)
    (stop := tmp_path / "stop").touch()
    with signals.catching(), signals.watching(stop):
        assert signals.received() is None
        stop.touch()
        assert signals.received() == "stop"
    assert not stop.exists()


def test_other_threads_leave_the_handlers_alone():
    def handler_inside():
        with signals.catching():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(handler_inside).result() == signal.getsignal(signal.SIGTERM)


def test_the_handlers_survive_the_start_of_mpi(mpirun):
    script = """
from mpirl.mpi import signals
signals.install()
import signal, numpy, psutil
from mpirl.mpi.world import get_world
world = get_world()
if world.rank == 0:
    parent = psutil.Process().parent()
    launcher = parent.parent() if parent.name() == "hydra_pmi_proxy" else parent
    launcher.send_signal(signal.SIGUSR1)
while not world.allreduce(numpy.array([int(signals.received() == "SIGUSR1")]), "min"):
    pass
for _ in range(100):
    world.barrier()
"""
    result = mpirun(2, "-c", script, timeout=30)
    assert result.returncode == 0, result.stderr


def test_a_stop_file_saves_and_stops_a_run(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(signals, "_next_look", 0)
    assert not tiny(tmp_path, callback=lambda row: (tmp_path / "mpirl.stop").touch()).finished
    assert tiny(tmp_path, resume=True).finished
