"""The real libraries of the trackers, offline and without telemetry."""

import json
import os
import sqlite3
import sys
from contextlib import closing

import pytest
from runs import DATA, TINY, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mpirl
from mpirl.tracking import __main__ as sender
from mpirl.tracking.children import TrackedRun

KILLED = """
import json, os, signal, sys
import mpirl
from mpirl.mpi.launcher import launcher_rank

def die(row):
    if row["total/steps"] == 192 and launcher_rank() == 0:
        os.kill(os.getpid(), signal.SIGKILL)

mpirl.train(log_path=sys.argv[1], resume=True, checkpoint_seconds=0, callback=die)
"""


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    variables = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB_{kind}_DIR": tmp_path / "wandb" for kind in ("CACHE", "CONFIG", "DATA")},
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(tmp_path)


def wandb_records(path):
    """An offline run is a LevelDB log: blocks of 32 KB, and a head of 7 bytes for each piece."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, start, pieces = path.read_bytes(), 7, b""
    while start + 7 <= len(data):
        length, kind = int.from_bytes(data[start + 4 : start + 6], "little"), data[start + 6]
        pieces += data[start + 7 : start + 7 + length]
        start += 7 + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""
        if -start % 2**15 < 7:
            start += -start % 2**15


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def tensorboard_steps(folder):
    return [event.step for event in EventAccumulator(str(folder / "tb")).Reload().Scalars("epoch")]


@pytest.mark.slow
def test_a_killed_and_resumed_run_is_one_run_with_every_row_once(tmp_path, mpirun):
    def ask(query):
        with closing(sqlite3.connect(tmp_path / "mlflow.db")) as database:
            return database.execute(query).fetchall()

    folder, steps = tmp_path / "run", [0, 48, 96, 144, 192, 240]
    first = {"track": "wandb,mlflow,tensorboard", "total_timesteps": 240, "workers": 2}
    tiny(folder, callback=lambda row: row["total/steps"] == 48, **first)
    assert ask("select status from runs") == [("KILLED",)]
    assert mpirun(None, "-c", KILLED, folder).returncode == -9  # its rows outrun its checkpoint
    last = mpirun(2, "-m", "mpirl.run", f"--log_path={folder}", "--resume", "--max_seconds=999")
    assert last.returncode == 0 and "may lack" not in last.stdout, last.stderr

    assert tensorboard_steps(folder) == steps

    assert ask("select name, status from runs") == [("run", "FINISHED")]
    epochs = ask("select step, value from metrics where key = 'epoch' order by step")
    assert epochs == list(zip(steps, range(6), strict=True))
    assert ask("select value from params where key = 'hidden'") == [(str(TINY["hidden"]),)]
    assert ask("select value from tags where key = 'max_seconds'") == [("999.0",)]

    (path,) = folder.glob("tracking/wandb/offline-run-*/*.wandb")
    assert {each.name for each in folder.rglob("*.wandb")} == {path.name}  # which holds the id
    records = list(wandb_records(path))
    history = [values_of(each.history.item) for each in records if each.HasField("history")]
    assert [row["total/steps"] for row in history] == steps
    started = next(each.run for each in records if each.HasField("run"))
    assert values_of(started.config.update)["hidden"] == TINY["hidden"]


def test_a_failing_tracker_leaves_training_alone(tmp_path, monkeypatch, capfd):
    (tmp_path / "mlflow.py").write_text("raise RuntimeError('out of order')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert tiny(tmp_path / "run", track="mlflow").finished
    printed = capfd.readouterr()
    assert printed.err.count("training goes on, but mlflow failed") == 1
    assert "out of order" in printed.err and "mlflow may lack some rows" in printed.out


def test_after_an_outage_the_missed_rows_are_sent(tmp_path, monkeypatch):
    (tmp_path / "progress.csv").write_text('epoch,note\n0,"a\nb"\n1,\n2,\n3')
    received, is_over = [], sender.Ending()

    class Flaky:
        failures = 1

        def __init__(self, run):
            self.close = lambda is_finished: None

        def open(self):
            return len(received)

        def send(self, row, index):
            if index == 1 and self.failures:
                self.failures = 0
                is_over.set()
                raise OSError("the server is down")
            received.append(row)

    monkeypatch.setattr(sender, "MLflow", Flaky)
    assert sender.follow("mlflow", TrackedRun(str(tmp_path), "run", {}, "epoch"), is_over)
    assert received == [{"epoch": 0}, {"epoch": 1}, {"epoch": 2}]


def test_tensorboard_counts_steps_or_for_an_offline_run_updates(tmp_path):
    tiny(tmp_path / "online", track="tensorboard")
    assert tensorboard_steps(tmp_path / "online") == [0, 48, 96, 144]
    assert mpirl.logger.read_tb(tmp_path / "online/tb")["epoch"].tolist() == [0, 1, 2, 3]
    run = tiny(tmp_path / "offline", "bc", dataset=DATA, track="tensorboard")
    assert tensorboard_steps(run.path)[-1] == run.metrics["total/updates"] > 4


@pytest.mark.parametrize(("name", "cause"), [("wandb", r"mpirl\[wandb\]"), ("comet", "mlflow")])
def test_a_missing_or_unknown_tracker_is_refused_at_once(name, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(mpirl.UsageError, match=cause):
        tiny(tmp_path / "run", track=name)
    assert not (tmp_path / "run").exists()
