"""Reading logs: in progress, damaged, saved by a spreadsheet, and other libraries'."""

import json
import re

import gymnasium
import numpy as np
import pytest

from mpirl import UsageError, logger
from mpirl.results import tables
from mpirl.results.keys import SECONDS, STEPS
from mpirl.results.runs import find_runs

CLEAN = "epoch,test/return,total/steps\n0,-1200.5,0\n1,,500\n2,-0.25,1000\n"


def curve(path, key="test/return", axis=STEPS):
    (run,) = find_runs([path])
    return [values.tolist() for values in run.curves([key], [axis])[key, axis]]


def curve_of(text, folder, **options):
    (folder / "progress.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return curve(folder, **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "My run,,\n,,\n" + CLEAN + ",,\n\n",
        CLEAN.replace("\n", ",,\n").replace(",", ", "),
        re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
        CLEAN.replace("1000", "1.00E+03"),
        "epoch,test/return,total/steps\n2,-0.25,1000\n0,-1200.5,0\n",
        'note,test/return,total/steps\n"a,\n""b""",-1200.5,0\nc,nan,500\n,-0.25,1000\n',
    ],
)
def test_a_spreadsheets_copy_reads_the_same(text, tmp_path):
    assert curve_of(text, tmp_path) == [[0, 1000], [-1200.5, -0.25]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty: the run has logged nothing yet"),
        ("epoch,test/return,total/steps\n", "no whole row yet"),
        ("epoch,test/return,total/steps\n0,-12", "no whole row yet"),
        (CLEAN.replace("1000", '"1,000"'), "line 4: total/steps is '1,000', and not a plain"),
        (CLEAN.replace("1000", "1,000"), "line 4: 4 cells, but the header has 3"),
        (CLEAN.replace("-0.25", "25%"), "line 4: test/return is '25%'"),
        (CLEAN.replace(",", ";").replace(".", ",").replace("1000", "1.000"), "one decimal mark"),
        (CLEAN + "Total,-1200.75,1500\n", "line 5: epoch is 'Total'"),
        (CLEAN.replace("epoch", "test/return"), "two columns named test/return"),
        (CLEAN.partition("\n")[2], "numbers stand in place of the header"),
        (CLEAN.replace(",", " "), "no header of keys separated by"),
        (CLEAN.encode("utf-16"), "save it as CSV in UTF-8"),
        (CLEAN.replace("test/", ""), "never logged test/return; it has epoch, return, total/steps"),
    ],
)
def test_what_cannot_be_trusted_is_refused_by_name(text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        curve_of(text, tmp_path)


def test_a_half_written_row_is_left_out_aloud(tmp_path, capsys):
    assert curve_of(CLEAN + "3,-0.1", tmp_path) == [[0, 1000], [-1200.5, -0.25]]
    assert re.fullmatch("mpirl: .*line 5, which is half written\n", capsys.readouterr().err)


def test_a_log_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_LOG_BYTES", len(CLEAN) - 1)
    with pytest.raises(UsageError, match="is larger than"):
        curve_of(CLEAN, tmp_path)


def test_runs_are_found_below_a_folder_once_each(tmp_path, capsys):
    with pytest.raises(UsageError, match="is no run and holds none"):
        find_runs([tmp_path])
    with pytest.raises(UsageError, match="does not exist"):
        find_runs([tmp_path / "a"])
    for name, text in {"a": CLEAN, "a/abandoned-1": CLEAN, "b/c": CLEAN, "starting": ""}.items():
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "progress.csv").write_text(text)
    assert [run.name for run in find_runs([tmp_path, tmp_path / "a/progress.csv"])] == ["a", "c"]
    assert "starting, which has logged nothing yet" in capsys.readouterr().err


def test_a_json_log_in_progress(tmp_path):
    with logger.scoped_configure(tmp_path, ["json"]):
        for steps, value in ((0, -3), (5, float("nan")), (9, -1)):
            logger.logkvs({STEPS: steps, "test/return": value})
            logger.dumpkvs()
    with (tmp_path / "progress.json").open("a") as file:
        file.write('{"test/return": -0.')
    assert curve(tmp_path) == [[0, 9], [-3, -1]]


def write_monitor(path, start, *episodes):
    path.write_text("\n".join([f"# {json.dumps({'t_start': start})}", "r,l,t", *episodes, ""]))


@pytest.mark.parametrize(
    ("text", "key", "steps"),
    [
        (
            "epoch,test/episode,test/success_rate,train/episode\n0,5,7,10\n",
            "test/success_rate",
            1000,
        ),
        ("eprewmean,misc/total_timesteps\n7,2048\n", "train/return", 4096),
        ("rollout/return,total/duration,total/steps\n7,1,2000\n", "train/return", 4000),
        ("EpRewMean,TimestepsSoFar\n7,1024\n", "train/return", 1024),
    ],
    ids=["her", "ppo2", "ddpg", "trpo_mpi"],
)
def test_baselines_steps_are_those_of_both_ranks(text, key, steps, tmp_path):
    (tmp_path / "log-rank001.txt").touch()
    write_monitor(tmp_path / "0.0.monitor.csv", 0, "-50,50,0.1")
    assert curve_of(text, tmp_path, key=key) == [[steps], [7]]


def test_monitor_files_alone_are_merged_by_the_clock(tmp_path):
    write_monitor(tmp_path / "0.0.monitor.csv", 1000.0, "1,10,1", "8,30,4")
    write_monitor(tmp_path / "1.0.monitor.csv", 1001.5, "3,20,0.5")
    write_monitor(tmp_path / "2.0.monitor.csv", 1000.0)
    assert curve(tmp_path, "train/return") == [[10, 30, 60], [1, 2, 4]]
    assert curve(tmp_path, "train/return", SECONDS)[0] == [1, 2, 4]


def test_stable_baselines3s_own_files(tmp_path):
    from stable_baselines3 import DQN
    from stable_baselines3.common.logger import configure
    from stable_baselines3.common.monitor import Monitor

    env = Monitor(gymnasium.make("CartPole-v1"), str(tmp_path / "monitor.csv"))
    model = DQN("MlpPolicy", env, learning_starts=1000, seed=0)
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(120, log_interval=1)
    model.logger.close()
    env.close()
    returns = np.array(env.get_episode_rewards())
    expected = [returns.cumsum(), returns.cumsum() / np.arange(1, len(returns) + 1)]
    for log in (tmp_path, tmp_path / "monitor.csv"):
        np.testing.assert_allclose(curve(log, "train/return"), expected)
