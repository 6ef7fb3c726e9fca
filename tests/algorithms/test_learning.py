"""Each threshold is one that the untrained policy of the same run fails."""

from pathlib import Path

import numpy as np
import pytest
import torch
from runs import record, rows, score

import mpirl
from mpirl.algorithms.objects.object_model import load_object_models
from mpirl.commands import collect
from mpirl.datasets.experts import expert_for
from mpirl.datasets.files import load_episodes
from mpirl.envs.making import make_env

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL = {"hidden": 32, "total_batch_size": 64, "total_start_steps": 200, "precision": "fp32"}
BRIEF_OBJECT = {
    "total_object_timesteps": 8000,
    "total_object_batch_size": 128,
    "object_layers": 2,
    "object_gamma": 0.9,
    "inverse_updates": 500,
}
RETURN, SUCCESS = 0, 1
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive
# With hindsight, `ddpg` has the learner and the buffer of `her`.
ACTOR_CRITICS = "her", pytest.param("ddpg", marks=EXHAUSTIVE), "sac", "xqc", "sac_v", "td3"


def assert_learns(folder, env, measure, threshold, episodes=30, policy="policy_latest.pt"):
    before, after = (
        score(mpirl.load_policy(folder / name), env, episodes)[measure]
        for name in ("policy_0.pt", policy)
    )
    assert before < threshold <= after


def train(folder, alg, env, steps, **settings):
    options = {"total_timesteps": steps, "total_epoch_steps": steps, "total_test_rollouts": 0}
    mpirl.train(alg, env, log_path=folder, policy_save_interval=1, **options, **settings)


@pytest.mark.parametrize("alg", ACTOR_CRITICS)
def test_each_algorithm_learns_to_reach_goals(alg, tmp_path):
    train(
        tmp_path,
        alg,
        "toy_envs:PointGoal-v0",
        2200,
        hindsight=True,
        updates_per_step=1,
        gamma=0.9,
        tau=0.05,
        lr=3e-3,
        **SMALL,
    )
    assert_learns(tmp_path, make_env("toy_envs:PointGoal-v0", {}), SUCCESS, 0.8)


def assert_pushes(folder, alg, env="mpirl/PointPush-v0", **settings):
    """With the preset, which is cut short at the first test without a failure."""
    options = {"log_path": folder, "policy_save_interval": 100, **settings}
    mpirl.train(alg, env, callback=lambda row: row.get("test/success_rate") == 1, **options)
    assert_learns(folder, make_env(env, {}), SUCCESS, 0.85, episodes=100)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alg", "settings"),
    [
        *((alg, {}) for alg in ("maddpg_r", "maddpg_rae", "maddpg_bd", "follow_object")),
        ("maddpg", {"env": "mpirl/PointPushTwo-v0"}),
        ("follow_object", {"subgoals": "fixed"}),
    ],
)
def test_the_object_methods_learn_to_push(alg, settings, tmp_path):
    assert_pushes(tmp_path, alg, **settings)


@pytest.mark.slow
def test_ddpg_bd_learns_each_stage_of_point_push(tmp_path):
    assert_pushes(tmp_path, "ddpg_bd")
    first, *_, last = (row for row in rows(tmp_path) if row["stage"] == 1)
    assert first["object/test/success_rate"] < 0.9 < last["object/test/success_rate"]
    first, *_, last = (row for row in rows(tmp_path) if row["stage"] == 2)
    assert last["inverse/test/error"] < 0.01 < first["inverse/test/error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alg", "steps"), [("ppo", 40_000), ("trpo", 40_000), ("cem", 80_000), ("dqn", 30_000)]
)
def test_cartpole_is_balanced_on_default_settings(alg, steps, tmp_path):
    """By the best policy, since a later one may have lost its balance again."""
    options = {"log_path": tmp_path, "total_timesteps": steps, "policy_save_interval": 100}
    mpirl.train(alg, callback=lambda row: row["test/return"] == 500, **options)
    assert_learns(tmp_path, make_env("CartPole-v1", {}), RETURN, 400, 10, "policy_best.pt")


@pytest.mark.slow
def test_curiosity_finds_the_goal_on_default_settings(tmp_path):
    env, budget = "mpirl/MountainCarGoal-v0", {"total_timesteps": 40_960, "total_test_rollouts": 3}
    mpirl.train("icm", env, log_path=tmp_path, policy_save_interval=1, **budget)
    assert_learns(tmp_path, make_env(env, {}), RETURN, 0.8, 10, "policy_best.pt")


@pytest.mark.slow
def test_the_auxiliary_reward_rates_scripted_stacking_above_random_actions(tmp_path):
    name = "mpirl/FetchStack2-v0"
    mpirl.train("ddpg_bd", name, log_path=tmp_path, total_timesteps=0, total_test_rollouts=0)
    (model,), env = load_object_models(tmp_path), make_env(name, {"stack_prob": 1})
    env.action_space.seed(0)

    def mean_reward(act):
        seen = [env.reset(seed=0)[0]]
        for _ in range(25):
            seen.append(env.step(act(seen[-1]))[0])
        views = [env.unwrapped.object_views(obs)[1] for obs in seen]  # of the upper block
        flat = torch.tensor(np.array([model.normalizer.layout.encode(v).ravel() for v in views]))
        return model.reward(flat[:-1], flat[1:]).mean()

    assert mean_reward(expert_for(name)) > mean_reward(lambda _: env.action_space.sample()) + 0.3


@pytest.mark.slow
def test_ppo_bd_learns_to_reach_goals(tmp_path):
    env = "toy_envs:PointGoal-v0"
    train(tmp_path, "ppo_bd", env, 60_000, lr=2e-3, gamma=0.9, **BRIEF_OBJECT)
    assert_learns(tmp_path, make_env(env, {}), SUCCESS, 0.7)


@pytest.mark.parametrize(("alg", "noise"), [("bc", 0.7), ("td3", 0.7), ("td3", 0)])
def test_a_dataset_alone_teaches_to_reach_goals(alg, noise, tmp_path):
    def roughly_to_the_goal(env):
        return np.float32((env.goal - env.position) / 0.2 + rng.normal(0, noise, 2)).clip(-1, 1)

    settings = {"gamma": 0.9, "tau": 0.05} if alg == "td3" else {}
    env, rng = "toy_envs:PointGoal-v0", np.random.default_rng(0)
    data = record(tmp_path / "scripted.npz", env, 100, roughly_to_the_goal)
    small = {"hidden": 32, "total_batch_size": 64, "lr": 3e-3, "relative_goals": True}
    train(tmp_path / "run", alg, env, 600, dataset=data, **small, **settings)
    assert_learns(tmp_path / "run", make_env(env, {}), SUCCESS, 0.8)


@pytest.mark.slow
def test_demonstrations_teach_reach_and_are_cloned_on_default_settings(tmp_path):
    collect.main(
        [str(data := tmp_path / "a.npz"), "--expert", "--env=FetchReach-v4", "--episodes=20"]
    )
    train(tmp_path / "run", "her", "FetchReach-v4", 2000, demo_file=data)
    assert_learns(tmp_path / "run", make_env("FetchReach-v4", {}), SUCCESS, 0.9, 10)
    shown = load_episodes(data).transitions(np.arange(1000))
    moves = np.abs(shown["action"]).max(axis=1) > 0.5  # most steps stand still at the goal
    obs, action = shown["obs"][moves], shown["action"][moves]
    before, after = (
        np.square(mpirl.load_policy(tmp_path / "run" / name).act(obs) - action).mean()
        for name in ("policy_0.pt", "policy_latest.pt")
    )
    assert after < before / 2


@pytest.mark.slow
def test_dqfd_balances_before_its_first_step_on_default_settings(tmp_path):
    collect.main(
        [str(data := tmp_path / "a.npz"), "--expert", "--env=CartPole-v1", "--episodes=20"]
    )
    options = {"demo_file": data, "total_timesteps": 0, "policy_save_interval": 100}
    policy = mpirl.train("dqfd", log_path=tmp_path / "run", **options).policy
    assert_learns(tmp_path / "run", make_env("CartPole-v1", {}), RETURN, 150, 10)
    shown = load_episodes(data).transitions(np.arange(10_000))
    assert (policy.act(shown["obs"]) == shown["action"]).mean() >= 0.9


@pytest.mark.slow
def test_dqfd_learns_from_images(tmp_path):
    def follow(env):
        return 1 + np.sign(env.ball - env.paddle)

    env = "toy_envs:stacked_catch"
    data = record(tmp_path / "scripted.npz", env, 400, follow)
    small = {"pretrain_updates": 1500, "total_batch_size": 32, "hidden": 64, "lr": 1e-3}
    train(tmp_path / "run", "dqfd", env, 500, demo_file=data, **small)
    assert_learns(tmp_path / "run", make_env(env, {}), SUCCESS, 0.9, 100)


def test_the_example_algorithm_learns(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    train(tmp_path, "redq:REDQ", "toy_envs:Target", 1000, critics=3, **SMALL)
    assert_learns(tmp_path, make_env("toy_envs:Target", {}), RETURN, -2)


@EXHAUSTIVE
def test_the_example_object_view_teaches(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    env, small = "cart_and_crate:CartAndCrate", {"hidden": 64, "total_batch_size": 64}
    train(tmp_path, "ddpg_bd", env, 14_000, gamma=0.9, **small, **BRIEF_OBJECT)
    assert_learns(tmp_path, make_env(env, {}), SUCCESS, 0.8)


ODD_TARGETS = {
    "far from zero, with uneven bounds": {"offset": 1e4, "low": [0, -100], "high": [0.1, -20]},
    "a reused array": {"observations": "reused"},
    "an image": {"observations": "image"},
    "discrete": {"observations": "discrete"},
    "nested": {"observations": "nested"},
}
ODD_GOALS = {
    "ends on success, far from zero": ("toy_envs:PointGoal-v0", {"ends": True, "offset": 1000}),
    "tells its ending": ("toy_envs:TellsEnding-v0", {}),
    "needs info": ("toy_envs:RewardNeedsInfo-v0", {}),
    "wrong on a batch": ("toy_envs:WrongOnBatch-v0", {}),
}
SETTLING = {"sac": 800}  # steps for its temperature to come down from 1


def in_turns(oddities):
    """The code that meets an oddity is shared, so the slow tests give it to one algorithm."""
    algs = "td3", "sac_v", "sac"
    pairs = [
        pytest.param(alg, oddity, marks=SLOW if alg == algs[turn % 3] else EXHAUSTIVE)
        for turn, oddity in enumerate(oddities)
        for alg in algs
    ]
    return pytest.mark.parametrize(("alg", "oddity"), pairs)


DEFAULTS = pytest.mark.parametrize(
    "alg",
    [
        pytest.param("td3", marks=SLOW),
        *(pytest.param(a, marks=EXHAUSTIVE) for a in ("sac", "sac_v")),
    ],
)


@in_turns(ODD_TARGETS)
def test_default_settings_learn_from_odd_observations(alg, oddity, tmp_path):
    train(
        tmp_path,
        alg,
        "toy_envs:Target",
        1400 + SETTLING.get(alg, 0),
        env_kwargs=ODD_TARGETS[oddity],
    )
    assert_learns(tmp_path, make_env("toy_envs:Target", ODD_TARGETS[oddity]), RETURN, -2)


@DEFAULTS
def test_default_settings_learn_in_one_episode_longer_than_the_buffer(alg, tmp_path):
    train(tmp_path, alg, "toy_envs:Target", 1400, env_kwargs={"length": None}, buffer_size=500)
    assert_learns(tmp_path, make_env("toy_envs:Target", {}), RETURN, -2)


@DEFAULTS
def test_default_settings_learn_an_old_gym_environment(alg, tmp_path):
    train(tmp_path, alg, "old_gym_envs:FourTuple-v0", 1400)
    assert_learns(tmp_path, make_env("old_gym_envs:FourTuple-v0", {}), RETURN, -2)


@in_turns(ODD_GOALS)
def test_default_settings_learn_odd_goal_tasks(alg, oddity, tmp_path):
    env, kwargs = ODD_GOALS[oddity]
    train(tmp_path, alg, env, 2200 + 2 * SETTLING.get(alg, 0), env_kwargs=kwargs, hindsight=True)
    assert_learns(tmp_path, make_env(env, kwargs), SUCCESS, 0.8)


@pytest.mark.parametrize(
    "alg",
    [pytest.param(alg, marks=SLOW) for alg in ("sac", "td3")]
    + [pytest.param(alg, marks=EXHAUSTIVE) for alg in ("ddpg", "sac_v")],
)
def test_the_preset_swings_the_pendulum_up(alg, tmp_path):
    train(tmp_path, alg, "Pendulum-v1", 10_000)
    assert_learns(tmp_path, make_env("Pendulum-v1", {}), RETURN, -200, episodes=100)


@pytest.mark.slow
def test_the_main_job_solves_fetch_reach_on_8_ranks(tmp_path, mpirun):
    flags = f"--log_path={tmp_path}", "--policy_save_interval=100"
    assert mpirun(8, "-m", "mpirl.run", *flags, timeout=600).returncode == 0
    assert_learns(tmp_path, make_env("FetchReach-v4", {}), SUCCESS, 0.95)


@EXHAUSTIVE
def test_four_workers_solve_fetch_reach_on_4_then_1_then_2_ranks(tmp_path, mpirun):
    for ranks, steps in ((4, 1000), (1, 2000), (2, 4000)):
        flags = f"--total_timesteps={steps}", "--workers=4", "--policy_save_interval=100"
        command = "-m", "mpirl.run", f"--log_path={tmp_path}", "--resume", *flags
        assert mpirun(ranks, *command, timeout=600).returncode == 0
    assert [row["total/steps"] for row in rows(tmp_path)] == [0, 1000, 2000, 3000, 4000]
    assert "not exact" not in (tmp_path / "log.txt").read_text()
    assert_learns(tmp_path, make_env("FetchReach-v4", {}), SUCCESS, 0.95)
