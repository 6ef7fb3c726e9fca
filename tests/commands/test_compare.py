"""Groups, known answers, and names that must stay text."""

import csv
import io
import re

import pytest
from logs import write_run

from mpirl import UsageError
from mpirl.commands import compare


@pytest.fixture
def output(tmp_path, capsys):
    def text(*flags):
        assert compare.main([str(tmp_path), *flags]) == 0
        return capsys.readouterr().out

    return text


@pytest.fixture
def table(output):
    return lambda *flags: list(csv.DictReader(io.StringIO(output("--format=csv", *flags))))


def test_the_score_is_the_interquartile_mean_of_the_last_values(tmp_path, table):
    for seed, final in enumerate([-1000, 1, 2, 3, 4, 6, 7, 500]):
        write_run(tmp_path / str(seed), [900, final], seed)
    (row,) = table()
    assert (row["seeds"], row["steps"], float(row["final"])) == ("8", "100", 3.75)
    assert -1000 < float(row["low"]) < 3.75 < float(row["high"]) < 500
    assert float(table("--smooth=2")[0]["final"]) == (900 + 3.75) / 2


def test_two_seeds_span_their_interval_and_one_has_none(tmp_path, table, output):
    write_run(tmp_path / "a", [1])
    assert [table()[0][name] for name in ("final", "low", "high")] == ["1.0", "", ""]
    assert output().splitlines()[1].split() == ["sac", "1", "0", "1", "-"]
    write_run(tmp_path / "b", [3], seed=1)
    assert [table()[0][name] for name in ("final", "low", "high")] == ["2.0", "1.0", "3.0"]


def test_seeds_that_never_reach_the_threshold_count_as_slowest(tmp_path, table):
    for seed, returns in enumerate([[0, 5, 0, 9], [0, 0, 0, 5], [0, 0, 0, 0]]):
        write_run(tmp_path / str(seed), returns, seed)
    columns = ("reached", "steps_to_threshold", "seconds_to_threshold")
    assert [table("--threshold=5")[0][name] for name in columns] == ["2", "300.0", "30.0"]
    assert [table("--threshold=6")[0][name] for name in columns] == ["1", "", ""]


@pytest.mark.parametrize(
    ("runs", "flags", "groups"),
    [
        ([{"hidden": 256}, {"hidden": 64}, {"hidden": 64}], [], ["hidden=64", "hidden=256"]),
        (
            [{"tau": 1, "layers": 2}, {"tau": 0.5, "layers": 3}],
            [],
            ["tau=0.5, layers=3", "tau=1, layers=2"],
        ),
        ([{"tau": 1, "layers": 2}, {"tau": 0.5, "layers": 2}], ["--by=layers"], ["layers=2"]),
        ([{"alg": "td3", "tau": 1}, {"tau": 0.5, "alpha": 1}], [], ["sac", "td3"]),
        ([{"log_path": "a", "ranks": 1}, {"log_path": "b", "ranks": 2, "newer": 0}], [], ["sac"]),
        ([{"precision": "bf16"}, {"precision": "fp32"}], [], ["precision=bf16", "precision=fp32"]),
        (
            [{"batch_size": n, "totals": {"total_batch_size": 2 * n}} for n in (4, 8)],
            [],
            ["total_batch_size=8", "total_batch_size=16"],
        ),
        ([{"env": "A"}, {"env": "B"}], ["--by=alg"], ["sac", "sac"]),
    ],
)
def test_groups_are_named_by_what_differs(runs, flags, groups, tmp_path, table):
    for seed, settings in enumerate(runs):
        write_run(tmp_path / str(seed), [0], seed, **settings)
    assert [row["group"] for row in table(*flags)] == groups


def test_other_libraries_runs_are_grouped_by_name(tmp_path, table):
    for name in ("SAC_1", "SAC_2", "ppo2-0", "td3", "trpo/seed0", "trpo/seed1"):
        (write_run(tmp_path / name, [0]) / "params.json").write_text('{"env_name": "x"}')
    found = {row["group"]: row["seeds"] for row in table()}
    assert found == {"SAC": "2", "ppo2": "1", "td3": "1", "trpo": "2"}


def test_a_copied_seed_is_pointed_out(tmp_path, capsys):
    compare.main([str(write_run(tmp_path / name, [0])) for name in "ab"])
    assert "has seed 0 more than once" in capsys.readouterr().err


def test_names_stay_text(tmp_path, table, output):
    (write_run(tmp_path / '=SUM(1,"2")|<b>*\n\x1b[2J', [0]) / "params.json").unlink()
    assert table()[0]["group"] == r"""'=SUM(1,"2")|<b>*\n\x1b[2J"""
    assert len(output().splitlines()) == 2
    header, _, row = output("--format=markdown").splitlines()
    assert r"\|&lt;b>\*" in row
    assert len(re.findall(r"(?<!\\)\|", row)) == header.count("|")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--key=reward", "never logged reward; it has epoch, test/return, total/seconds"),
        ("--by=sed", "no run has a setting sed .* did you mean seed"),
        ("--smooth=0", "0 is no whole number from 1"),
        ("--threshold=nan", "nan is no number"),
        ("--key=test/return", "no finite value of test/return"),
    ],
)
def test_bad_input(flag, message, tmp_path, output):
    write_run(tmp_path / "a", ["nan"])
    with pytest.raises(UsageError, match=message):
        output(flag)
