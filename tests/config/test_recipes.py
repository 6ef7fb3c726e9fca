"""A task with goals gets a recipe by its kind, and values in its own units."""

import json
import math

import gymnasium
import numpy as np
import pytest
import toy_envs
from runs import params, tiny
from space_envs import point
from unit_envs import InUnits

import mpirl
from mpirl.envs.making import make_env
from mpirl.envs.stepping import FlatEnv
from mpirl.envs.survey import survey_goals
from mpirl.results.groups import group_runs
from mpirl.results.runs import find_runs

NOISE = 0.7 * 0.4 / math.sqrt(2)  # for a tolerance of 0.4 in two dimensions


def unknown(name):
    make_env(name, {}).close()  # which registers it
    return gymnasium.make(name)


def begun(folder, alg="her", env=InUnits, **flags):
    """The settings of a run with no flags, before its first step."""
    quick = {"total_timesteps": 0, "total_test_rollouts": 0, "save_plot": False}
    return params(mpirl.train(alg, env, log_path=folder, **quick, **flags).path)


@pytest.mark.parametrize(("name", "has_object"), [("FetchReach-v4", False), ("FetchPush-v4", True)])
def test_random_play_shows_the_kind_of_task_and_its_tolerance(name, has_object):
    facts = survey_goals(FlatEnv(make_env(name, {}), "a test"))
    assert (facts.has_object, facts.time_limit) == (has_object, 50)
    np.testing.assert_allclose(facts.tolerance, [0.05] * 3, rtol=1e-3)


def test_a_goal_with_a_quaternion_becomes_a_rotation_and_keeps_its_length(tmp_path):
    found = begun(tmp_path, env="HandManipulateEggFull-v1")
    assert found["goal_quaternion"] == 3 and min(found["goal_noise"][:3]) > 0
    assert found["goal_noise"][3:] == [0] * 4
    assert mpirl.load_policy(tmp_path).normalizer.rules.goal_quaternion == 3
    with pytest.raises(mpirl.UsageError, match="needs 5 values in a goal, not 2"):
        begun(tmp_path / "short", goal_quaternion=1)


@pytest.mark.parametrize(("flags", "is_short"), [({}, True), ({"env_kwargs": {}}, False)])
def test_a_preset_that_trains_on_another_variant_of_the_task_says_so(flags, is_short, tmp_path):
    found = begun(tmp_path, env="HandReach-v3", **flags)
    assert found["eval_env_kwargs"] == {"max_episode_steps": 50}
    assert (found["env_kwargs"].get("max_episode_steps") == 20) == is_short
    assert ("the preset trains with env_kwargs" in (tmp_path / "log.txt").read_text()) == is_short


def test_push_under_an_unknown_id_gets_the_values_of_its_preset_but_no_mirrors(tmp_path):
    known = begun(tmp_path / "known", env="FetchPush-v4")
    other = begun(tmp_path / "other", env=unknown, env_kwargs={"name": "FetchPush-v4"})
    assert (known["preset"], other["preset"], other["mirrors"]) == ("push", "object_goals", [])
    assert other["goal_noise"] == pytest.approx(known["goal_noise"], rel=0.02)
    for name in ("gamma", "batch_size", "moving_share", "frontier_share", "relative_goals"):
        assert other[name] == known[name]
    assert "the preset object_goals is chosen since" in (tmp_path / "other/log.txt").read_text()


@pytest.mark.parametrize(
    ("units", "expected"),
    [
        ({}, NOISE),
        ({"scale": 1000, "shift": 5e9}, 1000 * NOISE),
        ({"scale": [1e-3, 10]}, [1e-3 * NOISE, 10 * NOISE]),
        ({"dense": True}, 0),
    ],
)
def test_the_noise_on_goals_follows_the_tolerance(units, expected, tmp_path):
    found = begun(tmp_path, env_kwargs=units)
    assert found["preset"] == "goals"
    assert found["goal_noise"] == pytest.approx(expected, rel=1e-3)


def test_goals_get_no_noise_if_the_reward_fails_for_goals_that_were_never_achieved():
    class OnlyWithinSquare(toy_envs.PointGoal):
        def compute_reward(self, achieved, desired, info):
            return np.where(np.abs(desired).max(axis=-1) > 1, np.nan, 0.0 * achieved[..., 0])

    assert not survey_goals(FlatEnv(OnlyWithinSquare(), "a test")).tolerance.any()


def test_flags_win_over_the_recipe(tmp_path):
    found = begun(tmp_path, goal_noise=0.5, gamma=0.5, relative_goals=False)
    assert (found["goal_noise"], found["gamma"], found["relative_goals"]) == (0.5, 0.5, False)


@pytest.mark.parametrize(
    ("alg", "flags", "preset"),
    [
        ("sac", {"hindsight": True}, "goals"),
        ("dqn", {"hindsight": True, "env_kwargs": {"discrete": True}}, "goals"),
        ("sac", {}, "goals"),
        ("her", {"hindsight": False}, "goals"),
        ("ppo", {}, "none"),
        ("her", {"preset": "none"}, "none"),
        ("her", {"preset": "baselines"}, "baselines"),
        ("her", {"preset": "object_goals"}, "object_goals"),
    ],
)
def test_a_recipe_is_chosen_unless_a_preset_is_named(alg, flags, preset, tmp_path):
    found = begun(tmp_path, alg, **flags)
    assert found["preset"] == preset
    assert (found.get("goal_noise", 0) > 0) == preset.endswith("goals")


@pytest.mark.parametrize(
    ("alg", "old"), [("her", {"preset": "none"}), ("ppo", {"seek_novelty": False})]
)
def test_a_stored_run_resumes_with_the_recipe_that_it_began_with(alg, old, tmp_path):
    task = {"env": "unit_envs:InUnits", "env_kwargs": {"shift": 1e5}, "observation_origin": None}
    began = params(tiny(tmp_path, alg, **task, **old, total_timesteps=48).path)
    newer = "observation_origin", "seek_novelty"
    older = {name: value for name, value in began.items() if name not in newer}
    (tmp_path / "params.json").write_text(json.dumps(older))
    mpirl.train(log_path=tmp_path, resume=True, total_timesteps=96)
    changed = {name for name, value in params(tmp_path).items() if began[name] != value}
    assert changed <= {"resume", "num_timesteps", "totals"}


@pytest.mark.parametrize("source", ["config", "init_from"])
def test_what_was_measured_is_measured_again_on_another_task(source, tmp_path):
    task = {"env": "unit_envs:InUnits", "env_kwargs": {"shift": 1e8}}
    first = tiny(tmp_path / "first", **task, total_timesteps=48, gamma=0.5).path
    same = begun(tmp_path / "same", None, None, **{source: first})
    assert same["observation_origin"] == params(first)["observation_origin"]
    other = begun(tmp_path / "other", None, None, **{source: first}, env_kwargs={"scale": 100})
    assert other["goal_noise"] == pytest.approx(100 * NOISE, rel=1e-3) and other["gamma"] == 0.5
    assert np.abs(other["observation_origin"]).max() < 100


def test_a_flag_in_the_rewards_units_keeps_its_meaning_beside_a_stored_run(tmp_path):
    first = tiny(tmp_path / "first", "sac", total_timesteps=0).path
    assert not begun(tmp_path / "other", None, None, config=first, alpha=0.2)["normalize_rewards"]


def test_a_recipes_share_makes_room_for_the_users(tmp_path):
    found = begun(tmp_path, preset="object_goals", frontier_share=0.9)
    assert (found["frontier_share"], found["moving_share"]) == (0.9, 0.1)


def test_a_task_whose_compute_reward_fails_still_trains_without_hindsight(tmp_path):
    class WithoutReward(toy_envs.PointGoal):
        def pay(self, achieved, desired, info):
            return 0.0

        def compute_reward(self, achieved, desired, info):
            raise NotImplementedError

    assert begun(tmp_path, "sac", WithoutReward)["preset"] == "none"


def test_seeds_whose_measurements_differ_are_one_group(tmp_path):
    for seed in (0, 1):
        stored = params(tiny(tmp_path / str(seed), seed=seed, total_timesteps=48).path)
        stored["goal_noise"] += seed * 1e-6
        (tmp_path / f"{seed}/params.json").write_text(json.dumps(stored))
    assert len(group_runs(find_runs([tmp_path]))) == 1


def test_ppo_gets_an_entropy_bonus_where_actions_are_masked(tmp_path):
    masked = begun(
        tmp_path / "masked", "ppo", point, env_kwargs={"moves": "choice", "masks": "info"}
    )
    assert (masked["preset"], masked["ent_coef"]) == ("masks", 0.02)
    assert begun(tmp_path / "free", "ppo", point, env_kwargs={"moves": "choice"})["ent_coef"] == 0
