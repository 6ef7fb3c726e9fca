"""The habits of users' own environments, and what mpirl must make of each."""

import json
import os
import random
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gym
import gymnasium
import numpy as np
import old_gym_envs
import pytest
import torch
from gymnasium import spaces, wrappers
from runs import episodes, last_stage, params, rows, tiny, weights
from toy_envs import PointGoal, Target

import mpirl
from mpirl import UsageError
from mpirl.commands import collect, eval
from mpirl.envs import process_state
from mpirl.envs.boundary import time_limit
from mpirl.envs.goals import GoalTask
from mpirl.envs.making import make_env
from mpirl.envs.spaces import ObservationLayout
from mpirl.envs.stepping import FlatEnv
from mpirl.rollout import episodes as episode_loop
from mpirl.rollout import evaluation


class Walk(gymnasium.Env):
    """A step adds the action to x, and pays 1. An episode is truncated after `length` steps."""

    observation_space = spaces.Box(-100, 100, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, length=7):
        self.length = length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t = self.start(), 0
        return np.float32([self.x]), {}

    def start(self):
        return self.np_random.uniform(-5, 5)

    def step(self, action):
        self.x, self.t = self.x + float(action[0]), self.t + 1
        return np.float32([self.x]), self.pay(), False, self.t == self.length, self.info()

    def pay(self):
        return 1.0

    def info(self):
        return {}


def stopped_and_resumed(folder, alg, **settings):
    tiny(folder, alg, callback=lambda row: row["epoch"] == 1, **settings)
    return tiny(folder, alg, resume=True, **settings)


def evaluated(capsys, *arguments):
    capsys.readouterr()
    eval.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)


class Careless(Walk):
    """Every source of global randomness moves it, in its constructor, `reset` and `step`."""

    noise = spaces.Dict(size=spaces.Box(0, 1, ()))

    def __init__(self):
        super().__init__()
        self.bias = np.random.randn()  # noqa: NPY002

    def reset(self):
        return super().reset()

    def pay(self):
        drawn = np.random.randn() + random.random() + torch.rand(()).item()  # noqa: NPY002
        return self.bias + drawn + float(self.noise.sample()["size"])


def test_the_seed_fixes_global_randomness_for_each_worker_and_across_a_resume(tmp_path):
    process_state.restore_callers_state()  # an earlier test may have left its environment open
    before = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002
    settings = {"env": Careless, "workers": 2}
    whole = tiny(tmp_path / "whole", "td3", **settings).path
    resumed = stopped_and_resumed(tmp_path / "resumed", "td3", **settings).path
    assert rows(whole) == rows(resumed) and episodes(whole) == episodes(resumed)
    after = random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002
    assert before == after

    first, second = episodes(whole)
    assert first != second
    alone = tiny(tmp_path / "alone", "td3", env=Careless).path
    assert episodes(alone)[0][:3] == first[:3]  # before updates draw from the worker's generator
    assert episodes(tiny(tmp_path / "other", "td3", env=Careless, seed=1).path) != episodes(alone)


def test_a_reset_without_keywords_works_under_gymnasiums_wrappers():
    env = make_env(lambda: wrappers.TimeLimit(Careless(), 3), {})
    assert env.reset(seed=4)[0] == env.reset(seed=4)[0] != env.reset(seed=5)[0]
    with pytest.raises(UsageError, match="Careless must take options"):
        env.reset(options={"task": 1})
    env.close()


def test_an_environment_changes_only_its_own_copy_of_options_and_actions():
    @dataclass
    class Config:
        sizes: list

    class Greedy(Walk):
        def __init__(self, nested, config):
            super().__init__(nested["lengths"].pop() + config.sizes.pop())

        def step(self, action):
            action *= 0
            return super().step(action)

    kwargs, action = {"nested": {"lengths": [3]}, "config": Config([4])}, np.ones(1)
    for _ in range(2):
        with make_env(Greedy, kwargs) as env:
            env.reset(seed=0)
            env.step(action)
            assert env.unwrapped.length == 7 and action == 1


def test_an_environment_keeps_its_directory_and_dtype_to_itself(tmp_path, monkeypatch):
    class Settled(Walk):
        def __init__(self):
            super().__init__()
            os.chdir("assets")
            torch.set_default_dtype(torch.float64)

        def pay(self):
            assert torch.zeros(1).dtype == torch.float64
            return float(Path("pay.txt").read_text()) * torch.ones(1, requires_grad=True)

    monkeypatch.setattr(process_state, "_users_dtype", torch.float32)  # is restored afterwards
    monkeypatch.chdir(tmp_path)
    Path("assets").mkdir()
    Path("assets/pay.txt").write_text("2")
    run = tiny("run", "sac", env=Settled, workers=2, save_path="policy.pt")
    assert run.metrics["test/return"] == run.metrics["train/return"] == 14
    assert Path.cwd() == tmp_path and torch.get_default_dtype() == torch.float32
    with process_state.default_dtype(torch.float64):
        assert mpirl.load_policy("policy.pt")(np.ones(1)) == run.policy(np.ones(1))


def test_single_numbers_may_come_as_arrays_and_the_reverse():
    space = spaces.Dict(side=spaces.Discrete(2), x=spaces.Box(0, 9, (1,)), y=spaces.Box(0, 9, (2,)))
    layout = ObservationLayout.of(space)
    assert layout.encode({"side": np.array([1]), "x": 5.0, "y": [6, 7]}).tolist() == [0, 1, 5, 6, 7]
    with pytest.raises(UsageError, match=r"observation\['side'\] does not fit .* shape \(2,\)"):
        layout.encode({"side": np.array([1, 0]), "x": 5.0, "y": [6, 7]})


class Twice(gymnasium.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        (lambda: wrappers.TimeLimit(wrappers.TimeLimit(Walk(None), 20), 90), 20),
        (lambda: wrappers.TimeLimit(Walk(7), 90), 7),
        (lambda: Twice(wrappers.TimeLimit(Walk(None), 20)), 10),
        (lambda: Twice(gymnasium.make("CartPole-v1")), 250),  # it terminates long before
        (lambda: gym.wrappers.TimeLimit(old_gym_envs.FiveTuple(), 12), 12),
    ],
)
def test_the_time_limit_is_the_one_that_really_applies(make, limit):
    assert time_limit(make_env(make, {})) == limit


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr(episode_loop, "ENDLESS_STEPS", 60)
    monkeypatch.setattr(episode_loop, "ENDLESS_CAP", 10)


@pytest.mark.usefixtures("short_patience")
@pytest.mark.parametrize(("length", "played"), [(45, 45), (None, 10)])
def test_only_endless_episodes_are_cut_and_every_command_says_so(length, played, tmp_path, capsys):
    settings = {"env": f"{__name__}:Walk", "env_kwargs": {"length": length}}
    run, is_cut = stopped_and_resumed(tmp_path / "run", "td3", **settings), length is None
    assert [row["test/length"] for row in rows(run.path)] == [played] * 4
    assert ("test/cut_rate" in run.metrics) == is_cut == ("cut at 10" in capsys.readouterr().out)
    assert tiny(tmp_path / "cem", "cem", **settings).metrics["train/length"] == played

    result = evaluated(capsys, run.path, "--episodes=3")
    assert result["lengths"] == [played] * 3 and result["cut"] == 3 * is_cut
    collect.main([str(tmp_path / "data.npz"), f"--policy={run.path}", "--episodes=2"])
    assert len(np.load(tmp_path / "data.npz")["actions"]) == 2 * played
    assert ("cut at 10" in capsys.readouterr().out) == is_cut


def test_a_long_episode_is_scored_in_parts_with_the_same_result(tmp_path, monkeypatch):
    whole = tiny(tmp_path / "whole", "sac", env=Walk, total_timesteps=0).metrics
    monkeypatch.setattr(evaluation, "VALUES_SCORED_AT_ONCE", 3)
    parts = tiny(tmp_path / "parts", "sac", env=Walk, total_timesteps=0).metrics
    assert parts["test/mean_Q"] == pytest.approx(whole["test/mean_Q"], abs=1e-6)


class QuietFailures(Walk):
    """It mentions success only when it has it, which the last step's reward gives away."""

    def pay(self):
        return float(self.t == self.length and self.x > 1)

    def info(self):
        return {"success": True} if self.pay() else {}


class EarlyPraise(Walk):
    def pay(self):
        return 0.0

    def info(self):
        return {"is_success": True} if self.t == 1 else {}


@pytest.mark.parametrize("alg", ["td3", "ppo", "cem"])
@pytest.mark.parametrize("env", [QuietFailures, EarlyPraise])
def test_an_episode_that_ends_without_success_has_failed(alg, env, tmp_path):
    logged = rows(stopped_and_resumed(tmp_path, alg, env=env, workers=2).path)
    for row in logged[1:]:
        for part in ("train", "test"):
            assert row[f"{part}/success_rate"] == pytest.approx(row[f"{part}/return"])
    assert any(0 < row["train/success_rate"] < 1 for row in logged[1:]) == (env is QuietFailures)


def like_cleanrl():
    env = wrappers.NormalizeObservation(Target(offset=100.0))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))


def like_old_cleanrl():
    env = gym.wrappers.NormalizeObservation(old_gym_envs.FiveTuple())
    return gym.wrappers.TimeLimit(gym.wrappers.NormalizeReward(env), 10)


def old_and_plain():
    return gym.wrappers.TimeLimit(old_gym_envs.FiveTuple(), 10)


@pytest.mark.parametrize(
    ("wrapped", "plain"),
    [(like_cleanrl, partial(Target, offset=100.0)), (like_old_cleanrl, old_and_plain)],
)
def test_normalizing_wrappers_give_way_to_mpirls_own(wrapped, plain, tmp_path, capsys):
    run = stopped_and_resumed(tmp_path / "wrapped", "td3", env=wrapped, workers=2)
    control = tiny(tmp_path / "plain", "td3", env=plain, workers=2, normalize_rewards=True)
    assert rows(run.path) == rows(control.path)
    result = evaluated(capsys, run.path / "policy_latest.pt", "--seed=0", "--episodes=4")
    assert result["return"] == run.metrics["test/return"]


def test_a_stored_run_that_learned_behind_the_wrappers_keeps_them(tmp_path, capsys):
    run = tiny(tmp_path, "td3", env=like_cleanrl, total_timesteps=48)
    without = evaluated(capsys, tmp_path, "--episodes=2")["return"]
    stored = {name: value for name, value in params(tmp_path).items() if name != "live_normalizers"}
    (tmp_path / "params.json").write_text(json.dumps(stored))
    assert evaluated(capsys, tmp_path, "--episodes=2")["return"] != without
    stage = last_stage(run.path, "td3", env=like_cleanrl, resume=True)
    assert abs(stage.workers[0].env.obs[0]) <= 10 and params(tmp_path)["live_normalizers"]


def test_only_a_clip_may_follow_a_normalizer_unless_that_is_frozen():
    def make(*, frozen):
        env = wrappers.NormalizeObservation(Walk())
        env.update_running_mean = not frozen
        return wrappers.TransformObservation(env, lambda x: 3 * x, env.observation_space)

    with pytest.raises(UsageError, match="TransformObservation changes what NormalizeObs"):
        make_env(make, {"frozen": False})
    with make_env(make, {"frozen": True}) as env:
        assert env.reset(seed=0)[0] == pytest.approx(3 * Walk().reset(seed=0)[0])


def goals_changed_by(change):
    def observe(seen):
        return {key: change(values) for key, values in seen.items()}

    env = wrappers.TransformObservation(PointGoal(), observe, PointGoal().observation_space)
    return GoalTask(FlatEnv(make_env(lambda: env, {}), "a test"))


def test_hindsight_refuses_wrappers_that_rescale_the_goals():
    for change in (lambda x: 10 * x, np.tanh, lambda x: x[::-1] * [1, 2]):
        with pytest.raises(UsageError, match="changes the goals.*compute_reward"):
            goals_changed_by(change)
    for change in (np.float32, lambda x: x + 3):
        assert goals_changed_by(change).notes == []


class OtherGoals(gymnasium.ObservationWrapper):
    def __init__(self, *, relative):
        super().__init__(PointGoal())
        self.relative = relative

    def observation(self, seen):
        origin = seen["achieved_goal"] if self.relative else seen["desired_goal"] / 2
        return seen | {"desired_goal": seen["desired_goal"] - origin}


def test_a_wrapper_may_set_other_goals_but_not_relative_ones():
    GoalTask(FlatEnv(make_env(OtherGoals, {"relative": False}), "a test"))
    with pytest.raises(UsageError, match="changes the goals"):
        GoalTask(FlatEnv(make_env(OtherGoals, {"relative": True}), "a test"))


class Fined(PointGoal):
    def pay(self, achieved, desired, info):
        return self.compute_reward(achieved, desired, info) - info["effort"]


@pytest.mark.parametrize(
    ("make", "rewards"),
    [
        (lambda: wrappers.TransformReward(PointGoal(), lambda r: 5 * r + 5), {0, 5}),
        (Fined, {-1, 0}),
    ],
)
def test_hindsight_learns_from_one_reward_function(make, rewards, tmp_path):
    stage = last_stage(tmp_path, "her", env=lambda: wrappers.TimeLimit(make(), 12))
    drawn = stage.workers[0].experience.minibatches(1, 500, np.random.default_rng(0))
    assert set(drawn["reward"].ravel()) == rewards


SIMULATOR = {"x": 0.0, "open": False}


class Client(Walk):
    """All instances move one x."""

    x = property(lambda _: SIMULATOR["x"], lambda _, x: SIMULATOR.update(x=x))


class UnseededClient(Client):
    def start(self):
        return np.random.default_rng().uniform(-50, 50)


class Licensed(Walk):
    def __init__(self):
        super().__init__()
        if SIMULATOR["open"]:
            raise RuntimeError("it is running already")
        SIMULATOR["open"] = True

    def close(self):
        SIMULATOR["open"] = False


@pytest.mark.parametrize("alg", ["td3", "ppo"])
@pytest.mark.parametrize("env", [Client, Licensed])
def test_one_simulator_trains_as_separate_ones_do(alg, env, tmp_path):
    shared, separate = (tiny(tmp_path / e.__name__, alg, env=e).path for e in (env, Walk))
    np.testing.assert_array_equal(weights(shared), weights(separate))
    assert rows(shared) == rows(separate)
    with pytest.raises(UsageError, match="give each worker a rank of its own"):
        tiny(tmp_path / "two", alg, env=env, workers=2)


def test_a_shared_simulator_that_never_repeats_gives_no_false_transition(tmp_path):
    stage = last_stage(tmp_path, "td3", env=UnseededClient, total_buffer_size=500)
    stored = stage.workers[0].experience.buffer.take(np.arange(144))
    np.testing.assert_allclose(stored["next_obs"] - stored["obs"], stored["action"], atol=1e-4)


class Talkative(Walk):
    def pay(self):
        print("a step")
        os.write(1, b"from C\n")
        return 1.0


def test_what_an_environment_prints_stays_out_of_evals_output(tmp_path, capfd):
    tiny(tmp_path, "td3", env=Talkative, total_timesteps=0)
    assert evaluated(capfd, tmp_path, "--episodes=1")["return"] == 7
