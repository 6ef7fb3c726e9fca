"""Other libraries' logs give the right final value, the right steps and the right panels."""

import csv
import io
import json
import random

import gymnasium
import pytest
from logs import write_run

from mpirl import UsageError, logger
from mpirl.commands import compare
from mpirl.results.keys import SECONDS, STEPS
from mpirl.results.runs import find_runs

SB3 = "time/total_timesteps,time/iterations,time/time_elapsed,rollout/ep_rew_mean"


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))


def write_monitor(path, episodes, env=None, header="r,l,t"):
    write(path, "#" + json.dumps({"t_start": 1.7e9, "env_id": env}), header, *episodes)


def curve(path, key="train/return", axis=STEPS):
    (run,) = find_runs([path])
    return [values.tolist() for values in run.curves([key], [axis])[key, axis]]


@pytest.fixture
def table(tmp_path, capsys):
    def rows(*flags):
        assert compare.main([str(tmp_path), "--format=csv", *flags]) == 0
        return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))

    return rows


@pytest.mark.parametrize(
    ("rows", "steps", "seconds"),
    [
        (["10,1,2,1", "20,2,4,2", "30,3,6,3", "10,1,3,4"], [10, 20, 30, 40], [2, 4, 6, 9]),
        (["10,1,2,1", "20,2,4,2", "30,1,2,3", "40,2,4,4"], [10, 20, 30, 40], [2, 4, 6, 8]),
        (["10,1,3,1", "10,1,2,2", "10,1,2,3", "10,1,4,4"], [10, 20, 30, 40], [3, 5, 7, 11]),
        (["10,1,2,1", "20,2,4,2", SB3, "10,1,2,3", "20,2,4,4"], [10, 20, 30, 40], [2, 4, 6, 8]),
        (["30,3,6,3", "10,1,2,1", "40,4,8,4", "20,2,4,2"], [10, 20, 30, 40], [2, 4, 6, 8]),
    ],
    ids=["second learn", "only the clock restarts", "one row each", "concatenated", "shuffled"],
)
def test_counters_that_restart_are_joined(rows, steps, seconds, tmp_path):
    write(tmp_path / "progress.csv", SB3, *rows)
    assert curve(tmp_path) == [steps, [1, 2, 3, 4]]
    assert curve(tmp_path, axis=SECONDS) == [seconds, [1, 2, 3, 4]]


def test_a_job_that_went_back_to_a_checkpoint_adds_only_its_own_steps(tmp_path):
    steps = [*range(10, 101, 10), 80, 90]
    write(tmp_path / "progress.csv", "total_timesteps,eprewmean", *(f"{n},{n}" for n in steps))
    assert curve(tmp_path) == [list(range(10, 121, 10)), steps]


def test_shuffled_rows_of_two_jobs_are_refused(tmp_path):
    rows = [f"{10 * i},{i},{i},{job}" for job in (0, 1) for i in range(1, 21)]
    random.Random(0).shuffle(rows)
    write(tmp_path / "progress.csv", SB3, *rows)
    with pytest.raises(UsageError, match="several jobs, and they are out of order"):
        curve(tmp_path)


def test_two_calls_of_learn_and_an_appending_monitor_of_stable_baselines3(tmp_path):
    from stable_baselines3 import DQN
    from stable_baselines3.common.logger import configure
    from stable_baselines3.common.monitor import Monitor

    model, lengths = None, []
    for steps in (200, 100):
        path = str(tmp_path / "monitor.csv")
        env = Monitor(gymnasium.make("CartPole-v1"), path, override_existing=model is None)
        if model is None:
            model = DQN("MlpPolicy", env, learning_starts=1000, buffer_size=1000, seed=0)
            model.set_logger(configure(str(tmp_path), ["csv"]))
        model.set_env(env)
        model.learn(steps, log_interval=1)
        env.close()
        lengths += env.get_episode_lengths()
    model.logger.close()
    steps, returns = curve(tmp_path)
    assert steps[-1] == sum(lengths)
    assert returns[-1] == pytest.approx(sum(env.get_episode_rewards()) / len(env.episode_returns))


def test_each_workers_appended_episodes_follow_all_earlier_ones(tmp_path):
    for worker, first_job in enumerate((150, 400)):
        episodes = [f"0,5,{t + 1}" for t in range(first_job)]
        episodes += [f"8,5,{t + 0.5}" for t in range(50)]
        write_monitor(tmp_path / f"{worker}.monitor.csv", episodes)
    steps, returns = curve(tmp_path)
    assert (steps[-1], returns[-1], returns[-101]) == (650 * 5, 8, 0)


def test_a_monitor_file_in_another_order_is_sorted_back(tmp_path):
    episodes = [f"{t},5,{t}" for t in range(1, 201)]
    for order in (episodes[::-1], random.Random(0).sample(episodes, 200)):
        write_monitor(tmp_path / "monitor.csv", order)
        assert curve(tmp_path)[1][-1] == 150.5


def test_an_episode_without_a_return_hides_no_later_one(tmp_path):
    write_monitor(tmp_path / "monitor.csv", ["2,5,1", "nan,5,2", "4,5,3"])
    assert curve(tmp_path) == [[5, 15], [2, 3]]


def test_a_row_that_was_copied_is_no_second_job(tmp_path):
    write(tmp_path / "progress.csv", SB3, "10,1,1,1", "20,2,2,2", "20,2,2,2")
    assert curve(tmp_path)[0] == [10, 20, 20]


@pytest.mark.parametrize("beside", [None, SB3, f"{SB3}\n9,1,1,-1"], ids=["alone", "empty", "log"])
def test_a_monitors_success_is_read_and_a_blank_is_a_failure(beside, tmp_path):
    cells = ["True", "FALSE", "1.0", ""]
    episodes = [f"-1,5,{t},{cell}" for t, cell in enumerate(cells)]
    write_monitor(tmp_path / "0.monitor.csv", episodes, header="R,L,T,Is_Success")
    if beside:
        write(tmp_path / "progress.csv", beside)
    assert curve(tmp_path, "train/success_rate") == [[5, 10, 15, 20], [1, 0.5, 2 / 3, 0.5]]


def test_baselines_deepq(tmp_path):
    header = "% time spent exploring,episodes,mean 100 episode reward,steps"
    write(tmp_path / "progress.csv", header, "80,100,21.5,2111", "2,200,90.1,11121")
    assert curve(tmp_path) == [[2111, 11121], [21.5, 90.1]]


def test_baselines_her_has_steps_only_if_its_episode_length_is_known(tmp_path, table):
    header = "epoch,test/episode,test/success_rate,train/episode"
    write(tmp_path / "progress.csv", header, "0,10,0.1,50", "1,20,0.9,100")
    columns = ("final", "steps", "reached", "steps_to_threshold")
    assert [table()[0][name] for name in columns] == ["0.9", "", "1", ""]
    write(tmp_path / "log.txt", "Logging to here", "T: 50", "_Q_lr: 0.001")
    (tmp_path / "log-rank001.txt").touch()
    assert [table()[0][name] for name in columns] == ["0.9", "10000", "1", "10000.0"]


@pytest.mark.parametrize("spell", [str.upper, str.title, str.lower])
@pytest.mark.parametrize(
    ("header", "steps"),
    [
        ("total/steps,train/return", 10),
        ("TimestepsSoFar,EpRewMean", 10),
        ("misc/total_timesteps,eprewmean", 20),
    ],
)
def test_letter_case_changes_nothing(spell, header, steps, tmp_path):
    write(tmp_path / "progress.csv", spell(f"{header},mean_Q"), "10,3,4")
    (tmp_path / "log-rank001.txt").touch()
    assert curve(tmp_path) == [[steps], [3]]
    assert curve(tmp_path, "mean_Q") == [[steps], [4]]


def test_runs_on_different_environments_are_never_pooled(tmp_path, table):
    write_run(tmp_path / "own", [0], env="tasks:Hop-v1")
    write(tmp_path / "own/progress.csv", "total/steps,train/return", "5,0")
    write_monitor(tmp_path / "sac-0/monitor.csv", ["1,5,1"], env="Hop-v1")
    write_monitor(tmp_path / "sac-1/monitor.csv", ["2,5,1"], env="Walk-v1")
    for seed in (1, 2):
        write(tmp_path / f"ppo/Walk-v1_{seed}/progress.csv", SB3, "5,1,1,3")
    write_monitor(tmp_path / "mine/monitor.csv", ["4,5,1"], env="None")
    assert {(row["env"], row["group"]): row["final"] for row in table()} == {
        ("tasks:Hop-v1", "sac"): "0.0",
        ("tasks:Hop-v1", "sac (other library)"): "1.0",
        ("Walk-v1", "sac (other library)"): "2.0",
        ("Walk-v1", "ppo"): "3.0",
        ("other", "mine"): "4.0",
    }


def test_finished_seeds_whose_last_rows_differ_by_less_than_a_row_are_pooled(tmp_path, table):
    for seed, ends in enumerate([(400, 800), (500, 1000), (450,)]):
        rows = [f"{steps},{i},{i},{seed}" for i, steps in enumerate(ends)]
        write(tmp_path / f"dqn_{seed}/progress.csv", SB3, *rows)
    found = [(row["group"], row["seeds"], row["final"]) for row in table()]
    assert found == [("dqn", "2", "0.5"), ("dqn (only to step 450)", "1", "2.0")]


def test_read_csv_skips_the_comment_after_a_byte_order_mark(tmp_path):
    write(tmp_path / "monitor.csv", '\ufeff#{"t_start": 1, "env_id": null}', "r,l,t", "3,4,5")
    assert logger.read_csv(tmp_path / "monitor.csv")["r"].tolist() == [3]
