"""`mpirl copy`, and how copies and subclasses get the presets of the algorithm they come from."""

import ast
import csv
import re
import shlex
import sys
from dataclasses import dataclass
from importlib import invalidate_caches
from pathlib import Path

import pytest
from runs import TINY, as_flags, assert_same_run, params, tiny

import mpirl
from mpirl import UsageError
from mpirl.algorithms.her import HER
from mpirl.algorithms.sac import SAC
from mpirl.commands import compare, copy, plot, submit, sweep
from mpirl.config.resolver import SettingsResolver


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def copied(capsys):
    """Copies an algorithm to mine.py, edits it by (pattern, text) pairs, and returns its --alg."""

    def write(alg, *edits):
        assert copy.main([alg, "mine.py"]) == 0
        source = Path("mine.py").read_text()
        for pattern, text in edits:
            source, count = re.subn(pattern, text, source)
            assert count, pattern
        Path("mine.py").write_text(source)
        invalidate_caches()
        return re.search(r"--alg=(\S+)", capsys.readouterr().out)[1]

    return write


def adding(*lines):
    return r"(?m)^(    based_on = .*\n)", r"\1" + "".join(f"    {line}\n" for line in lines)


def resolve(alg, **flags):
    resolver = SettingsResolver.from_flags({"alg": alg, **flags}, 1).with_time_limit(lambda: 50)
    settings = resolver.settings()
    return vars(settings) | {"alg": None}, resolver.notes(settings)


@pytest.mark.parametrize("alg", copy.COPIES)
def test_an_unedited_copy_imports_only_extend_and_gives_the_stock_bits(alg, copied, tmp_path):
    variant = copied(alg)
    nodes = ast.walk(ast.parse(Path("mine.py").read_text()))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    for statement in imports:
        assert "mpirl" not in statement or re.match(r"from mpirl( import |\.)extend\b", statement)
    assert resolve(variant) == resolve(alg)
    assert resolve(variant)[0]["preset"] != "none"

    stock = tiny(tmp_path / "stock", alg).path
    run = mpirl.train(variant, config=stock, log_path=tmp_path / "variant")
    assert params(run.path)["alg"] == variant
    assert run.metrics["total/updates"] > 0
    assert_same_run(run.path, stock)


def test_a_renamed_copy_keeps_the_presets_and_baselines_flags(copied):
    copied("her", (r"\bHER\b", "Mine"), (r"\bDDPG\b", "Base"))
    flags = {"preset": "baselines", "polyak": 0.9, "n_batches": 20, "num_env": 2}
    assert resolve("mine:Mine", **flags) == resolve("her", **flags)
    assert resolve("mine:Base") == resolve("ddpg")


def test_a_subclass_gets_the_presets_unless_it_declines():
    @dataclass(frozen=True, kw_only=True)
    class Same(HER):
        pass

    @dataclass(frozen=True, kw_only=True)
    class Plain(HER):
        based_on = None

    assert resolve(Same, env="FetchPush-v4") == resolve("her", env="FetchPush-v4")
    assert resolve(Same, preset="push") == resolve("her", preset="push")
    assert resolve(Plain) == resolve("her", preset="none")


def test_an_edited_default_beats_the_preset_and_a_flag_beats_both(copied):
    variant = copied("her", ("layers: int = 3", "layers: int = 4"))
    settings, notes = resolve(variant)
    assert settings == resolve("her", layers=4)[0]
    assert notes == ["your default layers=4 replaces the preset's layers=2"]
    assert resolve(variant, layers=1) == resolve("her", layers=1)


def test_a_default_that_is_stated_anew_beats_the_preset_even_if_it_is_the_stock_default(copied):
    @dataclass(frozen=True, kw_only=True)
    class Deep(HER):
        layers: int = 3

    assert (resolve("her")[0]["layers"], resolve(Deep)[0]["layers"]) == (2, 3)
    variant = copied("sac", adding("hidden = 256", "num_timesteps = 1000"))
    assert (
        resolve(variant, workers=2)[0]
        == resolve("sac", workers=2, hidden=256, num_timesteps=500)[0]
    )


def test_a_presets_setting_that_was_deleted_from_the_copy_is_left_out(copied):
    variant = copied(
        "ddpg", (r"    action_l2: .*\n", ""), ('based_on = "ddpg"', 'based_on = "her"')
    )
    settings, notes = resolve(variant, preset="baselines")
    assert ("action_l2" in settings, settings["clip_obs"]) == (False, 200)
    assert "the preset's action_l2 cannot be set in mine:DDPG" in notes


def test_an_unknown_origin_is_refused():
    @dataclass(frozen=True, kw_only=True)
    class Mine(SAC):
        based_on = "soc"

    with pytest.raises(UsageError, match="based_on = 'soc', which is no built-in algorithm"):
        resolve(Mine)


def test_a_variant_shows_its_preset_in_the_banner_and_resumes_to_the_same_bits(copied, tmp_path):
    variant = copied("sac", adding("hidden = 8"))
    brief = {"total_start_steps": 16, "total_epoch_steps": 24, "cycle_steps": 8, "batch_size": 8}
    brief |= {"n_test_rollouts": 0, "save_plot": False}
    whole = mpirl.train(variant, log_path="whole", total_timesteps=48, **brief).path
    log = (whole / "log.txt").read_text()
    assert "mine:SAC on Pendulum-v1, preset pendulum of sac" in log
    assert "note: your default hidden=8 replaces the preset's hidden=64" in log

    mpirl.train(variant, log_path="parts", total_timesteps=24, **brief)
    assert_same_run(mpirl.train(log_path="parts", resume=True, total_timesteps=48).path, whole)


@pytest.mark.parametrize(
    ("alg", "name", "message"),
    [
        ("trpo", "mine.py", "cannot copy trpo; the algorithms to copy are sac"),
        *(
            ("sac", name, "Python cannot import a file named")
            for name in ("my-sac.py", "2sac.py", "my.sac.py", "mine", "class.py", "__init__.py")
        ),
        ("sac", "random.py", "clash with the module random"),
        ("sac", "elsewhere/torch.py", "clash with the module torch"),
        ("sac", "mpirl.py", "clash with the module mpirl"),
        ("sac", "elsewhere/taken.py", "clash with the module taken"),
        ("sac", "taken.py", "exists, and is not overwritten"),
    ],
)
def test_a_bad_copy_is_refused_and_writes_nothing(alg, name, message, tmp_path):
    (tmp_path / "taken.py").write_text("my work")
    with pytest.raises(UsageError, match=message):
        copy.main([alg, name])
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"taken.py": "my work"}


def test_a_folder_of_runs_with_the_same_name_is_no_obstacle(copied):
    Path("mine").mkdir()
    assert resolve(copied("ppo2")) == resolve("ppo")


def test_a_copy_in_another_directory_loads_as_the_command_says(capsys, tmp_path):
    assert copy.main(["td3", "my methods/mine.py"]) == 0
    variable, _, _, flag = shlex.split(capsys.readouterr().out.splitlines()[1])
    assert (variable, flag) == (f"PYTHONPATH={tmp_path / 'my methods'}", "--alg=mine:TD3")
    with pytest.raises(UsageError, match="add that one to PYTHONPATH"):
        resolve("mine:TD3")
    sys.path.append(variable.removeprefix("PYTHONPATH="))
    assert resolve("mine:TD3") == resolve("td3")


def test_a_submitted_job_starts_where_it_can_import_the_copy(copied, capsys, tmp_path):
    flags = ["-np", "2", "--time=10", "--log_path=run", "--preset=pendulum", "--dry_run"]
    assert submit.main([*flags, f"--alg={copied('sac')}"]) == 0
    script = capsys.readouterr().out
    assert f"cd {tmp_path} " in script
    assert "--alg=mine:SAC" in script


@pytest.mark.slow
def test_a_sweep_compares_stock_and_variant(copied, capsys):
    axis = f"--grid=alg=sac,{copied('sac')}"
    assert sweep.main([axis, "--preset=pendulum", "--log_path=s", *as_flags(TINY)]) == 0
    with open("s/compare.csv") as file:
        finals = {row["group"]: row["final"] for row in csv.DictReader(file)}
    assert finals == dict.fromkeys(["sac", "mine:SAC"], finals["sac"])
    capsys.readouterr()
    assert compare.main(["s"]) == 0
    assert "mine:SAC" in capsys.readouterr().out
    assert plot.main(["s", "--output=both.svg"]) == 0
    assert "mine:SAC" in Path("both.svg").read_text()
