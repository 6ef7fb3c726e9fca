import json
import re
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import assert_same_run, params, record, tiny

import mpirl
from mpirl import UsageError
from mpirl.algorithms import ALGORITHMS, find_algorithm
from mpirl.algorithms.sac import SAC
from mpirl.commands.settings_help import describe_settings
from mpirl.commands.train import parse_flags
from mpirl.config.aliases import aliases_of
from mpirl.config.files import read_config, totals
from mpirl.config.presets import PRESET_FILES
from mpirl.config.resolver import SettingsResolver
from mpirl.settings.demonstrations import CloningSettings


def resolve(flags="", ranks=1, time_limit=50, **options):
    return (
        SettingsResolver.from_flags(parse_flags(flags.split()) | options, ranks)
        .with_time_limit(lambda: time_limit)
        .settings()
    )


def test_no_flags_mean_her_on_fetch_reach_with_a_worker_per_rank():
    settings = resolve(ranks=8)
    assert (settings.alg, settings.env, settings.preset) == ("her", "FetchReach-v4", "reach")
    assert (settings.workers, settings.batch_size, settings.updates_per_step) == (8, 32, 4)


@given(st.integers(1, 40))
def test_a_preset_is_one_recipe_on_any_number_of_workers(workers):
    resolver = SettingsResolver.from_flags({"workers": workers}, 1)
    alone, spread = totals(resolve()), totals(resolver.settings())
    assert spread.pop("total_updates_per_step") == pytest.approx(alone["total_updates_per_step"])
    for name, total in spread.items():
        assert alone[name] <= total < alone[name] + workers
        said = any(
            note.startswith(f"{name} is rounded up") for note in resolver.notes(resolver.settings())
        )
        assert said == (total != alone[name])


def test_flags_beat_a_file_which_beats_the_preset(tmp_path):
    file = tmp_path / "a.toml"
    file.write_text("num_hidden = 5\nlayers = 4\ntotal_timesteps = 1e3\n")
    settings = resolve(f"--config {file} --layers=1 --num-timesteps 1e2 --resume=false", ranks=2)
    assert (settings.hidden, settings.layers, settings.num_timesteps) == (5, 1, 100)
    assert settings.start_steps == 200  # from the preset


def test_values_are_read_as_literals_or_stay_text():
    settings = resolve(
        "--env_kwargs={'a':True,'b':'x=y'} --eval_env_kwargs {\"a\":null} --grad_clip=None "
        "--clip_Q_neg -1e2 --info_keywords=a,b --relative_goals --log_path=1e3"
    )
    assert (settings.env_kwargs, settings.eval_env_kwargs) == ({"a": True, "b": "x=y"}, {"a": None})
    assert (settings.grad_clip, settings.clip_Q_neg, settings.relative_goals) == (None, -100, True)
    assert settings.info_keywords == ("a", "b")
    assert settings.log_path.endswith("/1e3")


def test_the_baselines_preset_is_its_recipe_per_worker():
    settings = resolve("--preset baselines --env FetchPush-v4", ranks=19)
    assert (settings.batch_size, settings.buffer_size, settings.n_test_rollouts) == (256, 10**6, 10)
    assert (settings.cycle_steps, settings.updates_per_step, settings.epoch_steps) == (
        50,
        0.8,
        2500,
    )
    assert (settings.gamma, settings.tau, settings.target_interval) == (0.98, 0.05, 40)
    assert resolve("--preset baselines").epoch_steps == 500
    longer = resolve("--preset baselines --n_batches=20", time_limit=100)
    assert (longer.gamma, longer.updates_per_step, longer.target_interval) == (0.99, 0.2, 20)


def test_num_env_workers_share_their_ranks_budget_and_batch():
    settings = resolve("--preset=baselines --num_env=2 --num_timesteps=5000", ranks=19)
    assert (settings.workers, settings.num_timesteps, settings.batch_size) == (38, 2500, 128)


@pytest.mark.parametrize("ranks", [1, 8])
def test_counts_per_cycle_mean_baselines_cycle(ranks):
    settings = resolve("--n_batches=40 --n_cycles=10", ranks=ranks)
    assert (settings.updates_per_step, settings.epoch_steps) == (0.8, 500)


def test_flags_count_on_resume_as_they_did_under_num_env(tmp_path):
    budget = {"log_path": tmp_path, "num_timesteps": 8, "resume": True}
    mpirl.train("td3", num_env=2, n_test_rollouts=0, **budget)
    assert mpirl.train(**budget).metrics["total/steps"] == 8


def test_baselines_names_are_translated():
    settings = resolve(
        "--network=mlp --num_hidden=7 --num_layers=1 --max_u=1 "
        "--override_params={'Q_lr':0.1,'pi_lr':0.2,'polyak':0.9}"
    )
    assert (settings.hidden, settings.layers) == (7, 1)
    assert (settings.critic_lr, settings.actor_lr, settings.tau) == (0.1, 0.2, 0.1)


@pytest.mark.parametrize("alg", ALGORITHMS)
def test_every_preset_resolves(alg, tmp_path):
    files = [file for file in map(read_config, PRESET_FILES) if alg in file.pop("algorithms")]
    assert resolve(alg=alg, preset="none").preset == "none"
    for name, preset in (item for file in files for item in file.items()):
        needed = {}
        if preset.get("needs") in aliases_of(find_algorithm(alg)[1]):
            needed[preset["needs"]] = record(tmp_path / "shown.npz", "toy_envs:Target", 1)
        assert resolve(alg=alg, preset=name, **needed).preset == name
        for env in preset.get("envs", ()):
            assert resolve(alg=alg, env=env).preset == name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batchsize=3", "did you mean batch_size"),
        ("--gamma=1.5", "gamma=1.5 is not valid: it should be less than or equal to 1"),
        ("--gamma=nan", "gamma=nan is not valid"),
        ("--batch_size=2.5", "valid integer"),
        ("--batch_size", "batch_size needs a value"),
        ("--hidden=1e9", "less than or equal to 8192"),
        ("--lr=lambda:1", "lr=lambda:1 is not valid"),
        ("--replay_strategy=past", "'future', 'final', 'episode' or 'none'"),
        ("--env_kwargs={a:1}", "JSON object"),
        ("--tau=0.1 --polyak=0.9", "tau and polyak both set tau"),
        ("--num_timesteps=1 --total_timesteps=1", "both set num_timesteps"),
        ("--hidden=2 --override_params={'hidden':3}", "both set hidden"),
        ("--alg=sac_v --target_entropy=1", "only with alpha=none"),
        ("--alg=her --preset=hand_over_shown", "the preset hand_over_shown needs --demo_file"),
        ("--alg=td3 --replay_k=1", "only with hindsight"),
        ("--alg=td3 --alpha=1", "unknown setting alpha"),
        ("--alg=acktr", "unknown algorithm acktr; use her"),
        ("--alg=json:loads", "is no algorithm"),
        ("--preset=best", "it has reach, baselines, plain, goals, .*, none"),
        ("--workers=1", "2 ranks are more than the run's 1 workers"),
        ("--resume", "resume needs log_path"),
        ("sac", "unexpected argument sac"),
    ],
)
def test_bad_flags_are_refused_by_cause(flags, message):
    with pytest.raises(UsageError, match=message):
        resolve(flags, ranks=2)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", b'\xef\xbb\xbf# mine\r\nalg = "sac"\r\n\r\nbatch-size = "1e2"\r\n'),
        ("a.txt", b"alg='sac'\nbatch_size=1_00"),
        ("a.JSON", b'\xef\xbb\xbf{"alg": "sac", "batch_size": 100.0}'),
        ("a.json", '{"alg": "sac", "batch_size": 100}'.encode("utf-16")),
    ],
)
def test_files_as_people_save_them(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    settings = resolve(config=tmp_path / name)
    assert (settings.alg, settings.batch_size) == ("sac", 100)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.toml", b"hidden = 3\nalg = sac\n", "a.toml as TOML: .*line 2"),
        ("a.toml", "hidden = 3".encode("utf-16"), "save it as UTF-8"),
        ("a.toml", b"gama = 0.5", "a.toml: unknown setting gama; did you mean gamma"),
        ("a.json", b'{"hidden": 3,}', "a.json as JSON: .*line 1"),
        ("a.json", b'{"hidden": 3, "hidden": 4}', "hidden appears 2 times"),
        ("a.json", b"[]", "must hold an object"),
        ("a.json", b'{"format_version": 2}', "format version 2"),
    ],
)
def test_malformed_files_are_refused_by_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        resolve(config=tmp_path / name)


def test_a_params_json_repeats_its_run_and_keeps_its_totals_on_other_workers(tmp_path):
    first = tiny(tmp_path / "first", workers=3, eval_env_kwargs={"speed": 0.5}).path
    assert_same_run(
        mpirl.train(config=first / "params.json", log_path=tmp_path / "again").path, first
    )
    assert totals(resolve(config=first, workers=2)) == params(first)["totals"]


def test_an_edited_total_in_params_json_is_not_ignored_silently(tmp_path):
    edited = params(tiny(tmp_path).path)
    edited["totals"]["total_batch_size"] = 99
    (tmp_path / "edited.json").write_text(json.dumps(edited))
    resolver = SettingsResolver.from_flags({"config": tmp_path / "edited.json"}, 1)
    (note,) = resolver.notes(resolver.settings())
    assert "batch_size counts, and totals.total_batch_size does not" in note


def test_a_setting_that_is_newer_than_a_run_keeps_its_default_whatever_the_preset_says(tmp_path):
    old = {"format_version": 1, "alg": "her", "env": "FetchPush-v4", "preset": "push"}
    (tmp_path / "params.json").write_text(json.dumps(old))
    assert resolve(log_path=tmp_path, resume=True).mirrors == []
    assert resolve(env="FetchPush-v4").mirrors


def test_the_time_limit_is_measured_only_for_a_setting_that_needs_it():
    def gamma(flags):
        resolver = SettingsResolver.from_flags(flags, 1).with_time_limit(measure)
        return resolver.settings().gamma

    def measure():
        calls.append(1)
        return 20

    calls = []
    assert (gamma({"preset": "none"}), calls) == (0.98, [])
    assert gamma({"gamma": "1-1/T"}) == 0.95


def test_only_counts_in_use_get_a_note_on_their_rounding():
    def rounded(**flags):
        resolver = SettingsResolver.from_flags({"alg": "ppo", "workers": 3, **flags}, 1)
        return {note.split()[0] for note in resolver.notes(resolver.settings())}

    assert "total_nsteps" in rounded()
    assert "total_curiosity_batch_size" in rounded(curiosity="icm") - rounded()


def test_without_removes_the_flags_of_a_group_and_leaves_their_defaults():
    @dataclass(frozen=True, kw_only=True)
    class Plain(SAC, without=(CloningSettings, "n_step")):
        pass

    settings = resolve(alg=Plain)
    assert (settings.q_filter, settings.n_step) == (True, 1)
    assert "demo_file" in vars(settings)
    for flag in ("--q_filter=false", "--n_step=2"):
        with pytest.raises(UsageError, match="unknown setting"):
            resolve(flag, alg=Plain)


@pytest.mark.parametrize("alg", ALGORITHMS)
def test_help_lists_every_flag_of_an_algorithm_once_and_the_common_ones_first(alg):
    lines = re.findall(r"^  (--\w+(?:, --\w+)?)", describe_settings(alg), re.MULTILINE)
    listed = re.findall(r"--(\w+)", " ".join(lines))
    assert sorted(listed) == sorted(aliases_of(find_algorithm(alg)[1]))
    assert listed[:2] == ["alg", "env"]
