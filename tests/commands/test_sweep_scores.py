"""What a sweep makes of its runs' scores. The points train in this process, or are made up."""

import csv
import json
from pathlib import Path

import pytest
from logs import write_run
from runs import TINY, as_flags

import mpirl
from mpirl import UsageError
from mpirl.commands import sweep
from mpirl.sweeps.local import LocalRunner
from mpirl.sweeps.points import SweepPoint

FLAGS = ["--log_path=s", *as_flags({name: v for name, v in TINY.items() if name != "hidden"})]
RESUME = ["--log_path=s", "--resume"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_table_keeps_earlier_points_and_counts_no_seed_twice(monkeypatch):
    def train_here(runner, points):
        for point in points:
            mpirl.train(**point.options, log_path=point.folder, resume=True)

    def table_after(*flags):
        assert sweep.main(list(flags)) == 0
        with open("s/compare.csv") as file:
            return {row["group"]: int(row["seeds"]) for row in csv.DictReader(file)}

    monkeypatch.setattr(LocalRunner, "run", train_here)
    assert table_after(*FLAGS, "--grid=hidden=4") == {"her": 1}
    assert table_after(*RESUME, "--grid=hidden=8") == {"hidden=4": 1, "hidden=8": 1}
    assert table_after(*RESUME, "--seeds=1,") == {"hidden=4": 1, "hidden=8": 2}
    repeat = f"--grid=layers={TINY['layers']}"  # the same run again, in a folder of another name
    assert table_after(*RESUME, repeat) == {"hidden=4": 1, "hidden=8": 2}
    assert len(list(Path("s").glob("*/seed=*"))) == 4


@pytest.fixture
def search(monkeypatch, capsys):
    """Runs a search whose points log their gamma under every key. Returns the best, and all."""
    tried = []

    def make_up(runner, points):
        for point in points:
            if not point.is_finished():
                gamma = float(point.options["gamma"])
                tried.append(gamma)
                header = "total/steps,test/return,trajectory/test/distance,cost"
                log = write_run(point.folder, [], gamma=gamma) / "progress.csv"
                log.write_text(f"{header}\n9,{gamma},{gamma},{gamma}\n")

    def run(*flags):
        assert sweep.main([*flags, "--jobs=1"]) == 0
        return float(capsys.readouterr().out.rpartition("--gamma=")[2]), tried

    monkeypatch.setattr(LocalRunner, "run", make_up)
    monkeypatch.setattr(SweepPoint, "is_finished", lambda point: point.folder.exists())
    monkeypatch.setattr(SweepPoint, "check", lambda point: None)
    return run


@pytest.mark.parametrize(
    ("flags", "best_of"),
    [
        ([], max),
        (["--key=trajectory/test/distance"], min),
        (["--key=cost", "--direction=minimize"], min),
        (["--key=test/return", "--direction=minimize"], min),
    ],
)
def test_a_search_knows_or_is_told_which_way_is_better(flags, best_of, search):
    best, tried = search(*FLAGS, "--search=gamma=0.1:0.9", "--trials=3", *flags)
    assert len(set(tried)) == 3
    assert best == best_of(tried)


def test_the_sampler_follows_a_direction_that_a_resume_changes(search):
    search(*FLAGS, "--search=gamma=0.1:0.9", "--trials=12", "--key=cost", "--direction=maximize")
    _, tried = search(*RESUME, "--trials=17", "--direction=minimize")
    assert sorted(tried[12:])[2] < 0.4
    with pytest.raises(UsageError, match="more or less of total/steps is better"):
        search(*RESUME, "--key=total/steps")


def test_a_plan_stored_without_a_direction_goes_on_maximizing(search):
    search(*FLAGS, "--search=gamma=0.1:0.9", "--trials=2", "--key=cost", "--direction=maximize")
    stored = json.loads(Path("s/sweep.json").read_text())
    del stored["options"]["direction"]
    Path("s/sweep.json").write_text(json.dumps(stored))
    best, tried = search(*RESUME, "--trials=3")
    assert (best, len(tried)) == (max(tried), 3)
