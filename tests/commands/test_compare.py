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


def test_two_seeds_have_students_interval_and_one_has_none(tmp_path, table, output):
    write_run(tmp_path / "a", [1])
    assert [table()[0][name] for name in ("final", "low", "high")] == ["1.0", "", ""]
    assert output().splitlines()[1].split() == ["sac", "1", "0", "1", "-"]
    write_run(tmp_path / "b", [3], seed=1)
    numbers = [float(table()[0][name]) for name in ("final", "low", "high")]
    assert numbers == pytest.approx([2, 2 - 12.706, 2 + 12.706], abs=1e-3)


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


@pytest.mark.parametrize(
    ("folders", "groups"),
    [
        (["ppo/run_0", "ppo/run_1", "sac/run_0"], {"ppo/run": "2", "sac/run": "1"}),
        (["seed0/ppo", "seed1/ppo"], {"ppo": "2"}),
        (["lr_0.001", "lr_0.003_1", "lr_1e-4"], {"lr_0.001": "1", "lr_0.003": "1", "lr_1e-4": "1"}),
    ],
)
def test_others_runs_are_seeds_only_if_their_paths_agree(folders, groups, tmp_path, table):
    for folder in folders:
        (write_run(tmp_path / folder, [0, 1]) / "params.json").unlink()
    assert {row["group"]: row["seeds"] for row in table()} == groups


def test_a_score_in_a_row_without_a_time_is_timed_by_its_neighbours(tmp_path, table):
    header = "time/total_timesteps,time/time_elapsed,eval/mean_reward"
    (tmp_path / "progress.csv").write_text(f"{header}\n100,10,\n150,,7\n200,30,\n")
    assert table("--threshold=7")[0]["seconds_to_threshold"] == "20.0"


def test_seeds_that_lag_or_have_no_row_yet_are_named(tmp_path, capsys):
    for name, returns in {"done": [0, 1, 2], "lagging": [0], "starting": []}.items():
        write_run(tmp_path / name, returns, seed=len(returns))
    assert compare.main([str(tmp_path)]) == 0
    notes = capsys.readouterr().err
    assert "lagging ends at step 0 and another seed at 200" in notes
    assert "starting, which has logged nothing yet" in notes


def test_a_threshold_that_no_success_rate_can_have_is_refused(tmp_path, output):
    (tmp_path / "progress.csv").write_text("total/steps,test/success_rate\n0,0\n")
    with pytest.raises(UsageError, match="between 0 and 1"):
        output("--threshold=-200")


def test_seeds_that_stopped_early_get_rows_of_their_own(tmp_path, table):
    totals = {"total_timesteps": 5000}
    for seed, rows in enumerate([51, 51, 50, 11, 11]):
        write_run(tmp_path / str(seed), [10 * seed] * rows, seed, totals=totals)
    assert [(row["group"], row["seeds"], row["steps"], row["final"]) for row in table()] == [
        ("sac", "2", "5000", "5.0"),
        ("sac (only to step 4,900)", "1", "4900", "20.0"),
        ("sac (only to step 1,000)", "2", "1000", "35.0"),
    ]


def test_an_error_reaches_its_threshold_from_above(tmp_path, table, output):
    (tmp_path / "progress.csv").write_text("total/steps,test/error,cost\n0,9,9\n10,2,2\n20,1,1\n")
    assert "fell to 2" in output("--key=test/error", "--threshold=2")
    for flags, steps in [
        (["--key=test/error"], "10.0"),
        (["--key=cost"], "0.0"),
        (["--key=cost", "--direction=minimize"], "10.0"),
    ]:
        assert table("--threshold=2", *flags)[0]["steps_to_threshold"] == steps
