"""A run that did not learn says so at its end, and names the cause."""

import math

import gymnasium
import pytest
import toy_envs
from runs import last_stage, tiny

import mpirl
from mpirl.settings import Settings
from mpirl.training.diagnosis import LearningRecord

LINE = "it did not learn"


def verdict(folder):
    lines = (folder / "log.txt").read_text().splitlines()
    return lines[-2] if LINE in lines[-2] else None


def unrewarded():
    return gymnasium.wrappers.TransformReward(toy_envs.Target(), lambda _: 0.0)


@pytest.mark.parametrize("alg", ["sac", "ppo", "cem"])
def test_a_task_without_rewards_is_named(alg, tmp_path):
    tiny(tmp_path, alg, env=unrewarded)
    assert "no reward was ever seen" in verdict(tmp_path)


def test_a_goal_that_does_not_move_is_named_also_after_a_resume(tmp_path):
    tiny(tmp_path, env_kwargs={"speed": 0.0}, callback=lambda row: row["epoch"] == 1)
    assert verdict(tmp_path) is None
    mpirl.train(log_path=tmp_path, resume=True)
    assert "the achieved goal hardly moves: it did in 0 of" in verdict(tmp_path)


def test_q_values_beyond_any_return_are_named(tmp_path):
    stage = last_stage(tmp_path, "her", gamma=0.9)
    assert stage.why_not_learning({"test/mean_Q": -10}) is None
    assert "no return can exceed 10" in stage.why_not_learning({"test/mean_Q": 500})


@pytest.mark.parametrize(
    ("env", "healthy", "collapsed"),
    [("toy_envs:PointChoice-v0", math.log(2), 0.01), ("toy_envs:PointGoal-v0", 0, -4)],
)
def test_a_collapsed_entropy_is_named(env, healthy, collapsed, tmp_path):
    stage = last_stage(tmp_path, "ppo", env=env)
    key = "loss/policy_entropy"
    assert stage.why_not_learning({key: healthy}) is None
    assert "entropy collapsed" in stage.why_not_learning({key: collapsed})


def test_a_run_that_learns_gets_no_such_line_and_neither_does_one_that_continues_it(tmp_path):
    first = tiny(tmp_path / "a", "td3", env=toy_envs.Target, total_timesteps=480, lr=2e-2, gamma=0)
    assert first.metrics["test/return"] > -3 and verdict(first.path) is None
    stuck = {"env": toy_envs.Target, "total_epoch_steps": 144, "lr": 1e-9}
    assert verdict(tiny(tmp_path / "b", "td3", **stuck, load_path=first.path).path) is None
    assert "updates may be too few" in verdict(tiny(tmp_path / "c", "td3", **stuck).path)


@pytest.mark.parametrize(
    ("first", "spread", "best", "last", "has_failed"),
    [
        (0.5, 0.5, 1, 1, False),  # a return of 0 or 1, at its optimum
        (1000.9, 1, 1004, 1003, False),  # a constant in the rewards
        (-1200, 300, -1000, -1150, True),
        (-200, 0, -195, -195, True),
    ],
)
def test_a_rise_counts_if_chance_does_not_explain_it(first, spread, best, last, has_failed):
    record = LearningRecord()
    record.untrained, record.best = {"return": first, "spread": spread}, {"return": best}
    assert record.has_failed(Settings(), last) == has_failed


@pytest.mark.slow
@pytest.mark.mpi(2)
def test_the_ranks_agree_on_the_cause(tmp_path):
    tiny(tmp_path, env_kwargs={"speed": 0.0})
    assert "it did in 0 of 6 episodes" in verdict(tmp_path)
