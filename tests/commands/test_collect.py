import numpy as np
import pytest
from runs import tiny
from toy_envs import PointGoal

import mpirl
from mpirl.commands import collect
from mpirl.datasets.files import load_episodes
from mpirl.errors import UsageError


def collected(path, *flags):
    assert collect.main([str(path), *flags]) == 0
    return load_episodes(path)


def test_two_ranks_record_exactly_the_steps_that_one_does(mpirun, tmp_path):
    flags = "--random", "--env=toy_envs:Drift", "--steps=101"
    alone = collected(tmp_path / "1.npz", *flags)
    assert mpirun(2, "-m", "mpirl", "collect", tmp_path / "2.npz", *flags).returncode == 0
    np.testing.assert_equal(load_episodes(tmp_path / "2.npz").arrays(), alone.arrays())
    assert alone.ends.tolist() == [20, 40, 60, 80, 100, 101] and len(alone.task_ids) == 6
    rows = alone.transitions(np.arange(101))
    np.testing.assert_allclose(rows["next_obs"], rows["obs"] + alone.actions, atol=1e-6)
    goes_on = (rows["obs"][1:] == rows["next_obs"][:-1]).all(axis=1)
    np.testing.assert_array_equal(goes_on, ~alone.last[:-1])
    assert len(np.unique(alone.actions)) == 202


@pytest.mark.parametrize("env", ["FetchReach-v4", "FetchPush-v4", "FetchPickAndPlace-v4"])
def test_the_scripted_experts_succeed(env, tmp_path):
    episodes = collected(tmp_path / "a.npz", "--expert", f"--env={env}", "--episodes=10")
    assert episodes.successes().sum() >= 9 and episodes.env == env


def test_the_scripted_expert_balances(tmp_path):
    assert (
        len(collected(tmp_path / "a.npz", "--expert", "--env=CartPole-v1", "--episodes=3")) == 1500
    )


def test_a_policy_is_recorded_in_its_runs_task_and_failures_can_be_dropped(tmp_path):
    tiny(tmp_path / "run", env_kwargs={"ends": True})
    flags = f"--policy={tmp_path / 'run'}", "--episodes=3", "--successes_only"
    episodes = collected(tmp_path / "a.npz", *flags)
    assert episodes.terminations.sum() == 3 and episodes.env_kwargs == {"ends": True}
    start = dict(
        zip(("observation", "achieved_goal", "desired_goal"), episodes.observations, strict=True)
    )
    action = mpirl.load_policy(tmp_path / "run")({key: values[0] for key, values in start.items()})
    assert PointGoal().action_space.contains(action)
    np.testing.assert_array_equal(episodes.actions[0], action)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--expert --env=Pendulum-v1 --steps=5", "has no scripted expert"),
        (
            "--random --env=Pendulum-v1 --steps=5 --successes_only",
            "needs an environment with is_success",
        ),
        (
            "--random --env=mpirl/MountainCarGoal-v0 --max_steps=2 --steps=5 --successes_only",
            "200 episodes in a row",
        ),
        ("--random --steps=5", "name the --env"),
        ("--random --env=Pendulum-v1", "--steps --episodes is required"),
    ],
)
def test_what_cannot_be_recorded_is_refused(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        collect.main([str(tmp_path / "a.npz"), *flags.split()])
    assert not any(tmp_path.iterdir())
