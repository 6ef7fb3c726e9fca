"""Every writer answers a full disk with one line that names the file."""

import errno
import os
import resource
import sys
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest
from runs import TINY, record, tiny

from mpirl import logger
from mpirl.errors import TrainingError, UsageError
from mpirl.logger import monitor
from mpirl.mpi.abort import describe
from mpirl.playback.video import recording
from mpirl.results.figures import drawing


@contextmanager
def full_at(size):
    """No file may grow beyond `size`. To a writer, that is as a disk that fills up."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def report_of(action, size):
    """What a rank prints when `action` meets the limit."""
    with pytest.raises((OSError, TrainingError, UsageError)) as caught, full_at(size):
        action()
    (line,) = describe(caught.value).splitlines()
    assert os.strerror(errno.EFBIG) in line
    return line


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("log", "log.txt"),
        ("csv", "progress.csv"),
        ("json", "progress.json"),
        ("tensorboard", "tb/events.out.tfevents.0.mpirl"),
    ],
)
def test_a_log_is_named(tmp_path, kind, name):
    def log_rows():
        for step in range(1000):
            logger.logkv("step", step)
            logger.dumpkvs()

    with logger.scoped_configure(tmp_path, [kind]):
        assert str(tmp_path / name) in report_of(log_rows, 500)


def test_standard_output_is_named(tmp_path, monkeypatch):
    with suppress(OSError), open("/dev/full", "w") as full:
        monkeypatch.setattr(sys, "stdout", full)
        with logger.scoped_configure(tmp_path, ["stdout"]), pytest.raises(OSError) as caught:
            logger.log("text")
    assert describe(caught.value).endswith("standard output: No space left on device\n")


@pytest.mark.parametrize("kept_open", [0, 10**6])
def test_a_monitor_file_is_named_and_continues_later(tmp_path, monkeypatch, kept_open):
    monkeypatch.setattr(monitor, "MAX_KEPT_OPEN", kept_open)
    path = tmp_path / "0.0.monitor.csv"

    def log_episodes(count=1000):
        with closing(monitor.MonitorFile(path, "Reach-v0")) as file:
            for _ in range(count):
                file.write(1.5, 10, {})

    assert str(path) in report_of(log_episodes, 500)
    log_episodes(1)
    assert set(logger.read_csv(path)["r"]) == {1.5}


@pytest.mark.parametrize(
    ("size", "name"),
    [(100, "mpirl.lock"), (1000, "params.json"), (4000, "policy_"), (12_000, "checkpoints")],
)
def test_a_file_of_a_run_is_named(tmp_path, size, name):
    tiny(tmp_path / "first", "sac", total_timesteps=0)  # MPI and the imports write files too
    line = report_of(lambda: tiny(tmp_path / "run", "sac", total_timesteps=0), size)
    assert str(tmp_path / "run" / name) in line


def write_video(path):
    rng = np.random.default_rng(0)
    with recording(path, 10) as add:
        for _ in range(3):
            add(rng.integers(256, size=(256, 256, 3), dtype=np.uint8))


def write_figure(path):
    with drawing(path, 1, 1) as (_, (axes,)):
        axes.plot([0, 1])


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("clip.mp4", write_video),
        ("clip.gif", write_video),
        ("curve.png", write_figure),
        ("curve.pdf", write_figure),
        ("episodes.npz", lambda path: record(path, TINY["env"])),
    ],
)
def test_an_output_is_named_and_leaves_no_part(tmp_path, name, write):
    assert str(tmp_path / name) in report_of(lambda: write(tmp_path / name), 1000)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made_is_named():
    error = OSError(errno.EDQUOT, "Disk quota exceeded", "run/heartbeats")
    (line,) = describe(error).splitlines()
    assert line.endswith("cannot write to run/heartbeats: Disk quota exceeded")
