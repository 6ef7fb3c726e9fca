"""What a run can do without must never end it, and a site may hide other users' processes."""

import builtins
import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from runs import tiny

from mpirl.mpi.processes import descendants, is_alive, kill_tree
from mpirl.results import run_figure
from mpirl.sweeps import local
from mpirl.training import clips, progress


def fail(*arguments, **options):
    raise RuntimeError("out of order")


@pytest.fixture
def hidden_ancestors(monkeypatch):
    """As under /proc with hidepid=1, where other users' folders are listed but cannot be read."""
    real_open = builtins.open

    def guarded_open(file, *arguments, **options):
        if str(file).startswith(("/proc/1/", f"/proc/{os.getppid()}/")):
            raise PermissionError(1, "Operation not permitted", file)
        return real_open(file, *arguments, **options)

    monkeypatch.setattr(builtins, "open", guarded_open)


def test_a_tree_is_killed_among_hidden_processes(hidden_ancestors):
    command = ["sh", "-c", "sleep 60 & echo $!; wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        grandchild = psutil.Process(int(child.stdout.readline()))
        assert grandchild in descendants(os.getpid())
        kill_tree(child)
    assert not is_alive(grandchild)


def test_hidden_ancestors_leave_the_bar_to_our_own_output(hidden_ancestors, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert progress.on_a_terminal()


def test_a_run_outlives_its_bar_clips_and_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "on_a_terminal", lambda: True)
    monkeypatch.setattr(progress.tqdm, "update", fail)
    monkeypatch.setattr(run_figure, "draw_run", fail)
    monkeypatch.setattr(clips, "check_drawing", lambda env: None)
    monkeypatch.setattr(clips, "check_video", lambda path: None)
    monkeypatch.setattr(clips, "make_drawing_env", lambda name, make: make())
    monkeypatch.setattr(clips, "recording", fail)
    assert tiny(tmp_path, save_plot=True, save_video_interval=100).finished
    said = capsys.readouterr().out
    assert "recorded no clip at step 0: out of order" in said and "drew no progress.png" in said


def test_a_sweep_starts_its_runs_without_linuxs_prctl(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "ctypes", SimpleNamespace(CDLL=lambda name: object()))
    monkeypatch.setattr(sys, "executable", "true")
    point = SimpleNamespace(name="a", folder=tmp_path, flags=[], is_finished=lambda: False)
    runner = local.LocalRunner(ranks=1, jobs=1)
    runner.run([point])
    assert (tmp_path / local.OUTPUT).exists() and not runner.failed
