"""A flag that would have no effect is refused, and what runs and presets hold is not.

`tests/algorithms/test_effects.py` tries every declared condition on real runs.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from runs import DATA, record, tiny

from mpirl import UsageError
from mpirl.algorithms.sac import SAC
from mpirl.commands.settings_help import describe_settings
from mpirl.commands.train import parse_flags
from mpirl.config.files import RECORD_KEYS, read_config
from mpirl.config.resolver import SettingsResolver
from mpirl.settings import Condition

FIXTURES = Path(__file__).parents[1] / "fixtures"
WRITTEN_IN = "/tmp/stored-runs"


def resolve(flags="", **options):
    return (
        SettingsResolver.from_flags(parse_flags(flags.split()) | options, 1)
        .with_time_limit(lambda: 50)
        .settings()
    )


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return record(tmp_path_factory.mktemp("data") / "a.npz", "toy_envs:PointGoal-v0", episodes=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--alg=sac --play_episodes=3", "play_episodes has an effect only with play"),
        ("--alg=sac --demo_batch_size=9", "demo_batch_size has an effect only with demo_file"),
        ("--alg=td3 --dataset=DATA --noise_eps=0.9", "only with online training"),
        ("--alg=cem --info_keywords=effort", "monitor files, which cem does not write"),
        # The dataset would replace these two.
        ("--alg=bc --dataset=DATA --env=none --env_kwargs={'g':1}", "only with an environment"),
        ("--alg=bc --dataset=DATA --env=none --total_test_rollouts=3", "only with an environment"),
    ],
)
def test_a_flag_without_an_effect_is_refused_as_it_was_spelled(flags, message, dataset):
    with pytest.raises(UsageError, match=message):
        resolve(flags.replace("DATA", str(dataset)))


@pytest.mark.parametrize(
    "flags",
    [
        "--alg=sac --play_episodes=10",
        "--alg=td3 --dataset=DATA --workers=3 --total_buffer_size=1e6",
        "--alg=bc --dataset=DATA --env=none --n_test_rollouts=0 --env_kwargs={}",
        "--preset=baselines --prm_loss_weight=0.001 --q_filter=false",
    ],
)
def test_a_flag_may_repeat_the_default_or_the_preset(flags, dataset):
    resolve(flags.replace("DATA", str(dataset)))


def test_a_run_resumes_by_the_command_that_began_it_but_takes_no_new_idle_flag(tmp_path):
    stored = {"format_version": 1, "alg": "sac", "prm_loss_weight": 0.5}
    (tmp_path / "params.json").write_text(json.dumps(stored))
    assert resolve("--resume --prm_loss_weight=0.5", log_path=tmp_path).prm_loss_weight == 0.5
    with pytest.raises(UsageError, match="only with demo_file"):
        resolve("--resume --prm_loss_weight=0.6", log_path=tmp_path)


def test_all_that_a_stored_run_holds_may_be_given_again(tmp_path):
    root = shutil.copytree(FIXTURES / "families-format-1", tmp_path / "copy")
    files = sorted(root.glob("*/params.json"))
    assert len(files) >= 18
    for file in files:
        file.write_text(file.read_text().replace(WRITTEN_IN, str(root)))
        flags = {name: v for name, v in read_config(file).items() if name not in RECORD_KEYS}
        assert resolve(**flags | {"log_path": file.parent, "resume": True}).alg == flags["alg"]


def test_a_subclass_adds_a_condition_for_itself_alone():
    @dataclass(frozen=True, kw_only=True)
    class Deep(SAC, only_with={"tau": Condition("three layers", lambda s: s.layers == 3)}):
        pass

    with pytest.raises(UsageError, match="polyak has an effect only with three layers"):
        resolve("--polyak=0.5", alg=Deep)
    assert resolve("--polyak=0.5 --layers=3", alg=Deep).tau == 0.5
    assert resolve("--polyak=0.5 --alg=sac").tau == 0.5


def test_the_banner_shows_only_settings_in_use(tmp_path):
    run = tiny(tmp_path / "run", "td3", dataset=DATA, total_timesteps=1, total_test_rollouts=1)
    shown = re.findall(
        r"^  (\w+) +[\d.]+ +[\d.]+$", (run.path / "log.txt").read_text(), re.MULTILINE
    )
    assert shown == ["num_timesteps", "epoch_steps", "n_test_rollouts", "batch_size"]


def test_help_names_the_conditions():
    text = " ".join(describe_settings("td3").split())
    assert "Only with online training (no dataset) and random_eps below 1." in text
