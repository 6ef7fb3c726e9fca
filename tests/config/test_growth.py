"""Presets take fewer and larger updates with more workers."""

import json
from itertools import pairwise

import pytest
from runs import params, tiny

import mpirl
from mpirl.config.files import read_config
from mpirl.config.presets import PRESET_FILES, find_preset
from mpirl.config.presets.growth import grown
from mpirl.config.resolver import SettingsResolver

GROWING = [("xqc", "Walker2d-v5"), ("her", "FetchPush-v4"), ("ppo", "Hopper-v5")]


def resolve(alg, env, workers, ranks=1, **flags):
    flags |= {"alg": alg, "env": env, "workers": workers}
    resolver = SettingsResolver.from_flags(flags, ranks).with_time_limit(lambda: 50)
    return resolver.settings(), resolver.notes(resolver.settings())


def samples_and_steps_per_update(settings):
    if settings.alg == "ppo":
        return settings.minibatch_size, settings.minibatch_size / settings.noptepochs
    return settings.batch_size * settings.workers, settings.workers / settings.updates_per_step


@pytest.mark.parametrize(
    ("workers", "expected"),
    [
        (2, {}),
        (4, {"total_batch_size": 200, "lr": 0.003}),
        (7, {"total_batch_size": 350, "lr": 0.00728}),
        (8, {"total_batch_size": 400, "lr": 0.009}),
        (24, {"total_batch_size": 1200, "lr": 0.009}),
    ],
)
def test_factors_follow_a_power_law_and_then_only_the_batch_grows(workers, expected):
    options = {"total_batch_size": 100, "lr": 1e-3, "gamma": 0.9}
    assert grown(options, {"8": {"total_batch_size": 4, "lr": 9}}, workers) == expected


@pytest.mark.parametrize(("alg", "env"), GROWING)
def test_updates_get_larger_and_rarer_with_the_workers_and_not_with_the_ranks(alg, env):
    resolved = [resolve(alg, env, workers) for workers in (2, 3, 8, 19, 32)]
    for fewer, more in pairwise(samples_and_steps_per_update(each) for each, _ in resolved):
        assert fewer[0] < more[0] and fewer[1] < more[1]
    assert [any("fewer and larger" in n for n in notes) for _, notes in resolved] == [0, 1, 1, 1, 1]
    assert resolve(alg, env, 8, ranks=8) == resolved[2]
    kept, _ = resolve(alg, env, 8, grow_preset=False)
    assert samples_and_steps_per_update(kept) == samples_and_steps_per_update(resolved[0][0])


def test_a_flag_wins_and_one_for_the_size_of_updates_stops_the_growth():
    settings, _ = resolve("her", "FetchPush-v4", 32, critic_lr=1e-4)
    assert (settings.batch_size, settings.critic_lr, settings.actor_lr) == (128, 1e-4, 3.3e-3)
    settings, _ = resolve("her", "FetchPush-v4", 32, total_batch_size=256)
    assert (settings.batch_size, settings.updates_per_step, settings.actor_lr) == (8, 16, 1e-3)
    assert resolve("ppo", "Hopper-v5", 4, nsteps=512)[0].lr == 3e-4


@pytest.mark.parametrize("file", PRESET_FILES, ids=lambda file: file.stem)
def test_each_factor_has_a_number_to_multiply(file):
    tables = read_config(file)
    algorithms = tables.pop("algorithms")
    for name in tables:
        presets = [find_preset(alg, "", name) for alg in algorithms]
        growing = {key for each in presets for factors in each.growth.values() for key in factors}
        growing -= {"total_timesteps"}  # a recipe by kind of task leaves the budget to the user
        assert growing <= {key for each in presets for key in each.options}


def test_a_stored_run_keeps_its_recipe_even_if_its_preset_is_gone(tmp_path):
    tiny(tmp_path, "her", workers=4, callback=lambda row: row["epoch"] == 1)
    stored = params(tmp_path) | {"preset": "fetch_wide"}
    del stored["grow_preset"]
    (tmp_path / "params.json").write_text(json.dumps(stored))
    assert mpirl.train(log_path=tmp_path, resume=True).finished
    assert params(tmp_path)["totals"] == stored["totals"]
