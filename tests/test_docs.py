"""The commands that the docs show are run as written, but on a small budget and at most 2 ranks."""

import csv
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from mpirl import UsageError
from mpirl.config.resolver import SettingsResolver
from mpirl.config.stable_baselines import COUNTERPARTS
from mpirl.logger.formats import require_extra
from mpirl.mpi.launcher import child_environment

ROOT = Path(__file__).parents[1]
RUN_PAGES = "from-baselines", "resuming", "objects", "data", "on-policy", "meta"
BRIEF_STAGES = {
    "ddpg_bd": "--total_object_timesteps=100 --inverse_updates=10",
    "follow_object": "--total_object_timesteps=100 --trajectory_episodes=4 --trajectory_updates=4",
    "dqfd": "--pretrain_updates=10",
    "np_rl": "--total_survey_steps=200 --process_updates=4",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shortened(command):
    if command.startswith("pip install"):
        return f"{command} --quiet --no-deps --target=installed"
    if command == "bin/test":
        return f"{command} tests/envs/test_spaces.py"
    if re.match(r"mpirl [a-z]", command):
        return re.sub(r"episodes=\d+", "episodes=3", command)
    for alg, flags in BRIEF_STAGES.items():
        command += f" {flags}" * (f"--alg={alg} " in command)
    command = re.sub(r"-np \d+", "-np 2", command)
    command = re.sub(r"_timesteps=(?!0)\S+", "_timesteps=120", command)
    budget = "" if re.search("(num|total)_timesteps", command) else " --total_timesteps=100"
    tests = "" if "--alg=dynamics" in command else " --n_test_rollouts=1"
    played = " --play_episodes=1" if "--play" in command else ""
    return f"{command}{budget}{tests}{played}"


@pytest.fixture
def shell(tmp_path):
    """Runs a command in a copy of the source, which is also the home directory."""
    for name in ("README.md", "LICENSE", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    shutil.copytree(ROOT / "mpirl", tmp_path / "mpirl")
    (tmp_path / "bin").symlink_to(ROOT / "bin")
    env = child_environment() | {"HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env.pop("DISPLAY", None)

    def run(command):
        result = subprocess.run(
            ["timeout", "400", "bash", "-c", command],
            cwd=tmp_path,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, f"{command}\n{result.stdout}\n{result.stderr}"
        return result.stdout

    return run


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in RUN_PAGES)])
def test_commands_run(page, shell):
    commands = "".join(blocks(page, "sh")).splitlines()
    assert commands
    for command in commands:
        shell(shortened(command))
        if command.startswith("pip install"):  # that copy has its presets and kernels
            train = shortened("python -m mpirl.run --alg=sac")
            assert re.search(
                r"preset pendulum.*\n.*kernels (?!torch)", shell(f"cd installed && {train}")
            )


@pytest.mark.slow
def test_the_readmes_python_runs(shell, tmp_path):
    (tmp_path / "example.py").write_text(*blocks("README.md", "python"))
    assert re.fullmatch(r"\[.+\]", shell("python example.py").splitlines()[-1])


@pytest.mark.slow
def test_the_script_ported_from_stable_baselines3_learns(shell, tmp_path):
    (tmp_path / "script.py").write_text(*blocks("docs/from-stable-baselines3.md", "python"))
    said = shell("python script.py")
    assert float(said.splitlines()[-1].split()[0]) >= 475 and "info/effort" in said


def test_each_name_of_stable_baselines3_is_refused_with_ours_and_is_documented():
    page = (ROOT / "docs/from-stable-baselines3.md").read_text()
    for theirs, counterparts in COUNTERPARTS.items():
        hints = ""
        for alg in ("ppo", "trpo", "sac", "td3", "dqn"):
            try:
                SettingsResolver.from_flags({"alg": alg, theirs: 1}, 1)
            except UsageError as error:
                hints += str(error)
        for ours in counterparts:
            assert f"{theirs} is {ours} here" in hints
            assert re.search(rf"\|[^|\n]*`{theirs}`[^|\n]*\|[^|\n]*`{ours}`", page), theirs


@pytest.mark.slow
def test_the_tutorial_goes_as_it_says(shell, tmp_path):
    """At its full budget."""
    page = "docs/tutorial.md"
    texts = blocks(page, "python") + blocks(page, "toml")
    for name, text in zip(("puck.py", "drive.py", "puck.toml"), texts, strict=True):
        (tmp_path / name).write_text(text)
    said = [shell(command) for command in "".join(blocks(page, "sh")).splitlines()]
    usual, heavy = map(float, re.findall(r"success rate +(\S+)", "".join(said)))
    assert heavy < usual > 0.8
    with (tmp_path / "runs/sweep/compare.csv").open() as file:
        finals = {row["group"]: float(row["final"]) for row in csv.DictReader(file)}
    assert finals["replay_strategy=none"] + 0.3 < finals["replay_strategy=future"]
    assert int(said[-1].split()[0]) >= 15
    for name in ("runs/puck/progress.png", "puck.gif", "hindsight.pdf"):
        assert (tmp_path / name).stat().st_size > 5000


def test_the_settings_page_is_current():
    written = runpy.run_path(str(ROOT / "docs/tools/settings_page.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text() == written, "run docs/tools/settings_page.py"


def test_the_performance_page_shows_the_stored_results():
    subprocess.run([sys.executable, ROOT / "benchmarks/report", "--check"], check=True)


@pytest.mark.parametrize("extra", ["minari", "mlflow", "onnx", "optuna", "video", "wandb"])
def test_the_hint_for_a_missing_extra_installs_all_of_it(extra):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    packages = [each.partition(">")[0] for each in extras["optional-dependencies"][extra]]
    with pytest.raises(UsageError) as refusal:
        require_extra("no_such_package", "this", extra)
    assert shlex.split(str(refusal.value).partition("pip install")[2]) == packages


def test_the_example_config_is_valid(tmp_path):
    (tmp_path / "a.toml").write_text(*blocks("docs/training.md", "toml"))
    assert SettingsResolver.from_flags({"config": tmp_path / "a.toml"}, 2)["num_timesteps"] == 5000


@pytest.mark.parametrize("module", ["", ".extend", ".logger", ".mpi", ".optim", ".testing"])
def test_every_public_name_exists_and_is_documented(module):
    documented = (ROOT / "docs/api.md").read_text() + (ROOT / "docs/logging.md").read_text()
    package = import_module(f"mpirl{module}")
    for name in package.__all__:
        assert hasattr(package, name)
        assert re.search(rf"`[^`\n]*\b{name}\b", documented), name


def edited(source, diff):
    """Apply a diff of the guide, whose unchanged and removed lines must stand once in `source`."""
    lines = diff.splitlines(keepends=True)
    old, new = ("".join(line[1:] for line in lines if line[0] != skip) for skip in "+-")
    assert source.count(old) == 1, old
    return source.replace(old, new)


@pytest.mark.slow
def test_the_guide_to_changing_an_algorithm_goes_as_it_says(shell, tmp_path):
    page, file = "docs/change-an-algorithm.md", tmp_path / "my_sac.py"
    copy, *commands = "".join(blocks(page, "sh")).splitlines()
    shell(copy)
    for diff in blocks(page, "diff"):
        file.write_text(edited(file.read_text(), diff))
    # Little more than the 1,000 random steps, and two seeds.
    brief = (re.sub(r"timesteps=(\d)000", r"timesteps=11\g<1>0", command) for command in commands)
    said = [shell(command.replace("--seeds=3", "--seeds=2")) for command in brief]
    assert "preset pendulum of sac" in said[0] and "resumed from" in said[1]
    assert "action_size" in said[1] and "gradnorm/actor" in said[1]
    assert "without graph capture" not in (tmp_path / "runs/mine/log.txt").read_text()
    assert [*tmp_path.glob("runs/mine/*.onnx")]
    assert re.findall(r"^(\S+) +2 ", said[-1], re.MULTILINE) == ["my_sac:SAC", "sac"]
