"""What one run does and leaves."""

import os
import pty
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from runs import (
    TINY,
    assert_same_run,
    episodes,
    params,
    policy_weights,
    rows,
    saved,
    tiny,
    tiny_command,
)
from toy_envs import Target

import mpirl
from mpirl import UsageError
from mpirl.algorithms.td3 import TD3
from mpirl.mpi.launcher import child_environment, mpirun_command
from mpirl.mpi.world import get_world


def test_a_run_takes_exactly_its_budget_and_evaluates_before_and_after(tmp_path, capsys):
    run = tiny(tmp_path, workers=2, total_timesteps=106, policy_save_interval=2)
    log = rows(tmp_path)
    assert [row["total/steps"] for row in log] == [0, 48, 96, 106]
    assert [row["total/updates"] for row in log] == [0, 0, 12, 14]
    assert all("test/success_rate" in row for row in log)
    assert (run.finished, run.metrics["total/steps"], run.metrics["epoch"]) == (True, 106, 3)
    assert {path.name for path in tmp_path.iterdir()} == {
        *("params.json", "progress.csv", "log.txt", "0.0.monitor.csv", "1.0.monitor.csv"),
        *(
            "policy_best.pt",
            "policy_latest.pt",
            "policy_0.pt",
            "policy_2.pt",
            "checkpoints",
            "mpirl.lock",
        ),
    }
    assert (params(tmp_path)["batch_size"], params(tmp_path)["totals"]["total_batch_size"]) == (
        12,
        24,
    )
    assert "\r" not in capsys.readouterr().out


def test_the_best_policy_is_that_of_the_best_row(tmp_path):
    tiny(tmp_path, "td3", env=Target, policy_save_interval=1, total_timesteps=480, lr=0.3)
    returns = [row["test/return"] for row in rows(tmp_path)]
    best = max(range(len(returns)), key=lambda epoch: (returns[epoch], epoch))
    assert returns[best] > returns[-1]  # the learning rate is too high to last
    np.testing.assert_array_equal(
        policy_weights(tmp_path), policy_weights(tmp_path / f"policy_{best}.pt")
    )


def test_test_episodes_have_their_own_task_and_a_cap(tmp_path, monkeypatch):
    monkeypatch.setattr("mpirl.rollout.episodes.ENDLESS_STEPS", 1500)
    run = tiny(tmp_path / "a", "td3", env=Target, eval_env_kwargs={"length": 3})
    assert (run.metrics["test/length"], run.metrics["train/length"]) == (3, 10)
    endless = {"env_kwargs": {"length": None}, "total_test_rollouts": 1, "total_timesteps": 0}
    assert tiny(tmp_path / "b", "td3", env=Target, **endless).metrics["test/length"] == 1000


@pytest.mark.slow
def test_ranks_whose_episodes_last_3_and_170_steps_finish_on_budget(tmp_path):
    settings = {"env": "toy_envs:uneven_episodes", "total_timesteps": 710, "total_epoch_steps": 710}
    last, same = mpirl.launch(
        lambda: tiny(tmp_path, "sac", info_keywords="error,label", **settings).metrics,
        2,
        timeout=120,
    )
    assert last == same
    assert last["total/steps"] == 710
    assert [saved(tmp_path, f"worker-{i}.pt")["0"]["steps"] for i in range(2)] == [355, 355]
    short, long = episodes(tmp_path)
    assert ([n for _, n in short], [n for _, n in long]) == (["3"] * 118, ["170"] * 2)
    # Means over both ranks, by episode and by step.
    returns = [float(r) for r, _ in short + long]
    unfinished = sum(
        saved(tmp_path, f"worker-{i}.pt")["0"]["log"]["episode_return"] for i in range(2)
    )
    assert last["train/return"] == pytest.approx(np.mean(returns))
    assert last["info/error"] == pytest.approx(-(sum(returns) + unfinished) / 710)


def test_action_statistics_are_those_of_the_epoch(tmp_path):
    uniform = {"total_timesteps": 2000, "total_start_steps": 2000, "total_epoch_steps": 2000}
    row = tiny(tmp_path, "td3", env=Target, workers=2, **uniform).metrics
    assert (row["action/mean"], row["action/std"]) == pytest.approx((0, 3**-0.5), abs=0.04)


def test_other_tools_read_the_logs(tmp_path, monkeypatch):
    import pandas
    from stable_baselines3.common.monitor import load_results
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("OPENAI_LOGDIR", str(tmp_path))
    monkeypatch.setenv("OPENAI_LOG_FORMAT", "csv,tensorboard")
    tiny(None, workers=2, info_keywords="is_success")
    monitored = load_results(str(tmp_path))
    assert (monitored.l.tolist(), "is_success" in monitored) == ([20] * 6, True)
    assert pandas.read_csv(tmp_path / "progress.csv")["total/steps"].tolist() == [0, 48, 96, 144]
    events = EventAccumulator(str(tmp_path / "tb")).Reload().Scalars("total/steps")
    assert [event.value for event in events] == [0, 48, 96, 144]


def test_targets_are_bounded_only_while_all_rewards_are_minus_one_or_zero(tmp_path):
    for name, sparse in (("PointGoal", True), ("shifted_rewards", False)):
        tiny(tmp_path / name, "ddpg", env=f"toy_envs:{name}", max_test_steps=5)
        assert saved(tmp_path / name)["stages"][0]["sparse"] == sparse


@pytest.mark.parametrize("asked", ["", "1", "999"])
def test_a_run_uses_its_share_of_the_cores_unless_told_fewer(asked, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    before, during = torch.get_num_threads(), []
    tiny(tmp_path, total_timesteps=0, callback=lambda row: during.append(torch.get_num_threads()))
    assert during == [1 if asked == "1" else get_world().cores]
    assert torch.get_num_threads() == before


def test_noise_repeat_holds_each_workers_draws(tmp_path):
    tiny(tmp_path, "ddpg", workers=2, noise_repeat=4, random_eps=1, total_buffer_size=144)
    first, second = (
        saved(tmp_path, f"worker-{i}.pt")["0"]["experience"]["buffer"] for i in range(2)
    )
    actions = torch.stack([buffer["table"][:, 12:14] for buffer in (first, second)])
    blocks = actions.view(-1, 4, 2)
    assert (blocks == blocks[:, :1]).all()
    assert len(blocks[:, 0].unique(dim=0)) == 144 / 4


def test_what_will_have_no_effect_is_said(tmp_path, capsys):
    tiny(tmp_path, total_timesteps=48, info_keywords="effort,efort")
    said = capsys.readouterr().out
    assert "nothing will be learned" in said
    assert "no number for efort\n" in said


def test_save_load_and_play(tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    first = tiny(tmp_path / "a", save_path="~/models/her")
    again = {"load_path": "~/models/her", "total_timesteps": 0}
    second = tiny(tmp_path / "b", play=True, play_episodes=4, **again)
    assert (
        params(mpirl.train(env=TINY["env"], log_path=tmp_path / "d", **again).path)["hidden"] == 8
    )
    np.testing.assert_array_equal(
        policy_weights(second.path), policy_weights(first.path / "policy_latest.pt")
    )
    played = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith("episode_rew=")
    ]
    assert np.mean([float(line.split("=")[1]) for line in played]) == first.metrics["test/return"]
    with pytest.raises(UsageError, match="does not fit this run: it has the network"):
        tiny(tmp_path / "c", hidden=9, **again)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "Pendulum-v1"}, "Pendulum-v1 has no goals"),
        ({"env": "Pendulum-v1", "alg": "sac", "hindsight": True}, "Pendulum-v1 has no goals"),
        (
            {"env": "Pendulum-v1", "alg": "sac", "relative_goals": True},
            "need an environment with goals",
        ),
        ({"env": "CartPole-v1", "alg": "td3"}, "needs continuous actions"),
        ({"env": "toy_envs:unbounded", "alg": "td3"}, "actions are unbounded"),
        ({"env": "toy_envs:PointGoal", "gamma": "1-1/T"}, "with a time limit"),
        (
            {"env": Target, "alg": "td3", "eval_env_kwargs": {"observations": "image"}},
            "other spaces",
        ),
        ({"total_buffer_size": 1e12}, r"need 84,000.0 GB of memory on a node that offers \d"),
        ({"save_path": "."}, "save_path must name a file"),
    ],
)
def test_a_refused_run_leaves_nothing(settings, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        tiny(tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())


def test_a_used_folder_is_refused_untouched_but_one_with_a_job_script_is_not(tmp_path):
    (tmp_path / "job.sh").write_text("srun ...")
    tiny(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(UsageError, match="already holds a run: add --resume"):
        tiny(tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@dataclass(frozen=True, kw_only=True)
class TwoStages(TD3):
    def stages(self, job):
        return [*super().stages(job), *super().stages(job)]


def test_stages_run_in_turn_and_resume_inside_and_between(tmp_path):
    tiny(tmp_path / "whole", TwoStages)
    assert [row["total/steps"] for row in rows(tmp_path / "whole")] == [
        0,
        48,
        96,
        144,
        144,
        192,
        240,
        288,
    ]
    for _ in range(8):
        tiny(tmp_path / "broken", TwoStages, resume=True, callback=lambda row: True)
    assert_same_run(tmp_path / "whole", tmp_path / "broken")


def test_a_terminal_gets_a_bar_with_the_time_left_under_mpirun(tmp_path):
    screen, terminal = pty.openpty()
    command = [*mpirun_command(1), sys.executable, *tiny_command(tmp_path)]
    subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=terminal,
        env=child_environment(),
        timeout=120,
        check=True,
    )
    os.close(terminal)
    with open(screen, "rb") as shown:
        assert b" left" in shown.read1()


def test_an_algorithm_that_is_defined_on_the_spot_can_be_launched(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Slower(TD3):
        gamma = 0.5

    assert mpirl.launch(lambda: tiny(tmp_path, Slower).finished, 1, timeout=200) == [True]
    assert params(tmp_path)["gamma"] == 0.5
