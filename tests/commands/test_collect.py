import json
from pathlib import Path

import numpy as np
import pytest
from dataset_envs import Counter
from runs import tiny
from toy_envs import PointGoal

import mpirl
from mpirl.commands import collect
from mpirl.datasets.experts import expert_for
from mpirl.datasets.files import load_episodes
from mpirl.errors import UsageError

BOUNDS = PointGoal().action_space


def collected(path, *flags):
    assert collect.main([str(path), *flags]) == 0
    return load_episodes(Path(path))


@pytest.mark.slow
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


def test_noise_disturbs_an_expert_and_a_policy_by_its_size(tmp_path):
    tiny(tmp_path / "run")
    cases = {
        "expert": (expert_for("FetchReach-v4"), "--expert", "--env=FetchReach-v4"),
        "policy": (mpirl.load_policy(tmp_path / "run"), f"--policy={tmp_path / 'run'}"),
    }
    for name, (act, *flags) in cases.items():
        episodes = collected(tmp_path / f"{name}.npz", *flags, "--steps=300", "--noise=0.1")
        keys = "observation", "achieved_goal", "desired_goal"
        rows = np.arange(300) + episodes.episode_of
        seen = [
            dict(zip(keys, (x[row] for x in episodes.observations), strict=True)) for row in rows
        ]
        half_range = 1 if name == "expert" else np.ptp([BOUNDS.low, BOUNDS.high], axis=0) / 2
        errors = (episodes.actions - [act(obs) for obs in seen]) / half_range
        assert errors.std() == pytest.approx(0.1, abs=0.015) and abs(errors.mean()) < 0.02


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
        ("--expert --env=CartPole-v1 --steps=5 --noise=0.1", "needs continuous actions"),
        ("--random --env=Pendulum-v1 --steps=5 --noise=0.1", "only with --policy or --expert"),
        (
            "--random --env=Pendulum-v1 --max_steps=2 --steps=5 --successes_only",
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


def counting(path, *flags, **kwargs):
    task = "--env=dataset_envs:Counter", f"--env_kwargs={json.dumps(kwargs)}"
    return [str(path), "--random", *task, *flags]


def test_values_are_stored_as_they_were_given(tmp_path):
    episodes = collected(*counting(tmp_path / "a.npz", "--episodes=3"))
    assert episodes.observations[0].ravel().tolist() == [0, 0.25, 0.5, 0.75, 1] * 3
    assert episodes.rewards.tolist() == [0.25, 0.5, 0.75, 1] * 3
    assert episodes.infos["count"].tolist() == [1, 2, 3, 4] * 3


def test_an_episode_that_does_not_report_success_has_failed(tmp_path):
    episodes = collected(*counting(tmp_path / "a.npz", "--episodes=4"))
    assert episodes.successes().tolist() == [False, False, True, False]
    episodes = collected(*counting(tmp_path / "b.npz", "--episodes=2", "--successes_only"))
    assert episodes.successes().tolist() == [True, True]


@pytest.mark.parametrize("signal", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_saves_the_finished_episodes(signal, tmp_path, capsys):
    assert collect.main(counting(tmp_path / "a.npz", "--episodes=9", accident=signal)) == 75
    assert load_episodes(tmp_path / "a.npz").ends.tolist() == [4, 8, 12]
    assert f"stopped by {signal}" in capsys.readouterr().out


def test_a_fault_of_the_environment_saves_the_finished_episodes(tmp_path, capsys):
    with pytest.raises(RuntimeError, match="the simulator fell over"):
        collect.main(counting(tmp_path / "a.npz", "--episodes=9", accident="crash"))
    assert collect.main(counting(tmp_path / "b.npz", "--episodes=9", accident="nan")) == 1
    assert "NaN or infinity in episode 3" in capsys.readouterr().out
    for name in ("a.npz", "b.npz"):
        assert load_episodes(tmp_path / name).ends.tolist() == [4, 8, 12]


@pytest.mark.slow
@pytest.mark.parametrize(("accident", "status"), [("SIGUSR1", 75), ("crash", 1)])
def test_two_ranks_save_their_finished_episodes(accident, status, mpirun, tmp_path):
    flags = counting(tmp_path / "a.npz", "--episodes=99", accident=accident)
    assert mpirun(2, "-m", "mpirl", "collect", *flags).returncode == status
    assert len(load_episodes(tmp_path / "a.npz").ends) == 6


def test_no_step_is_played_past_the_quota(tmp_path):
    before = Counter.steps_taken
    episodes = collected(*counting(tmp_path / "a.npz", "--steps=70", length=60))
    assert episodes.ends.tolist() == [60, 70] and Counter.steps_taken - before == 70


def test_many_short_episodes_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr("mpirl.datasets.quota._JOINED_AT_ONCE", 7)
    episodes = collected(*counting(tmp_path / "a.npz", "--episodes=16", length=1))
    assert np.flatnonzero(episodes.successes()).tolist() == [2, 5, 8, 11, 14]


@pytest.mark.parametrize(
    ("flag", "length", "most_steps", "message"),
    [
        ("--steps=5000", 4, 0, "what fits in memory .* lower --steps"),
        ("--episodes=1000", 4, 0, "lower --episodes"),
        ("--episodes=200", 10, 50, "lower --episodes"),
        ("--episodes=1", 900, 500, "an episode of over .* steps does not fit in memory"),
    ],
)
def test_what_memory_cannot_hold_is_refused_early(
    flag, length, most_steps, message, tmp_path, monkeypatch
):
    monkeypatch.setattr("mpirl.memory.node_memory", lambda: 3_000_000)
    before = Counter.steps_taken
    with pytest.raises(UsageError, match=message):
        collect.main(counting(tmp_path / "a.npz", flag, size=1000, length=length))
    assert Counter.steps_taken - before <= most_steps and not any(tmp_path.iterdir())


def test_a_file_that_appears_while_collecting_is_not_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(Counter, "_have_accident", lambda _: (tmp_path / "a.npz").write_text("x"))
    with pytest.raises(UsageError, match="a-2.npz"):
        collect.main(counting(tmp_path / "a.npz", "--episodes=5", accident="rival"))
    assert (tmp_path / "a.npz").read_text() == "x"
    assert len(load_episodes(tmp_path / "a-2.npz")) == 20
