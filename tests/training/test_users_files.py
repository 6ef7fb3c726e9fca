"""No command replaces or drops a user's file unasked, and paths mean what they did at the start."""

import os
import shlex
import shutil

import numpy as np
import pytest
from runs import TINY, checkpoints, policy_weights, record, tiny
from toy_envs import PointGoal

import mpirl
from mpirl import UsageError
from mpirl.commands import convert, export, inspect, plot, submit
from mpirl.commands.saved_steps import saved_steps
from mpirl.sweeps.points import finished_run_folders

SHORT = {"total_timesteps": 60, "total_test_rollouts": 1}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # so that what the commands add is undone


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """A finished run with two checkpoints, whose policy was also saved beside its folder."""
    root = tmp_path_factory.mktemp("other")
    short(root / "run", seed=1, total_timesteps=48)
    return resume(root / "run", total_timesteps=60, save_path=root / "saved.pt").path


def short(folder, alg="td3", **settings):
    return tiny(folder, alg, **SHORT | settings)


def resume(folder, **settings):
    return mpirl.train(log_path=folder, resume=True, **settings)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_holds_latest(file, run):
    np.testing.assert_array_equal(
        policy_weights(file), policy_weights(run.path / "policy_latest.pt")
    )


def assert_refused(message, root, **settings):
    before = files(root)
    with pytest.raises(UsageError, match=message):
        short(root / "run", **settings)
    assert files(root) == before


@pytest.mark.parametrize("name", ["demo_file", "load_path", "config"])
@pytest.mark.parametrize("save_path", ["input", "linked/input", "hard link"])
def test_save_path_never_replaces_an_input(name, save_path, other, tmp_path):
    if name == "demo_file":
        record(tmp_path / "input", TINY["env"], episodes=1)
    elif name == "load_path":
        shutil.copy(other / "policy_best.pt", "input")
    else:
        (tmp_path / "input").write_text("gamma = 0.9")
    os.symlink(tmp_path, "linked")
    os.link("input", "hard link")
    assert_refused(f"also the run's {name}", tmp_path, save_path=save_path, **{name: "input"})


def test_save_path_never_replaces_what_is_no_policy(other, tmp_path):
    (tmp_path / "notes").write_text("a year's work")
    shutil.copy(checkpoints(other)[-1] / "learner.pt", "learner.pt")
    os.symlink("an unmounted disk", "link")
    os.mkfifo("pipe")
    for name in ("notes", "learner.pt", "link", "pipe"):
        assert_refused("exists and is not a policy", tmp_path, save_path=name)


@pytest.mark.parametrize(
    "change", [{"seed": 2}, {"alg": "sac"}, {"total_timesteps": 48}, {"total_timesteps": 72}]
)
def test_save_path_never_replaces_the_policy_of_another_experiment(change, other, tmp_path):
    shutil.copy(other.with_name("saved.pt"), "saved.pt")
    assert_refused("another run's policy", tmp_path, save_path="saved.pt", **{"seed": 1} | change)


@pytest.mark.parametrize("name", ["policy_best.pt", "params.json", "checkpoints/a", "progress.csv"])
def test_save_path_cannot_take_a_name_of_the_runs_own(name, tmp_path):
    assert_refused("needs for its own files", tmp_path, save_path=f"run/{name}")


@pytest.mark.parametrize("file", ["new/saved.pt", "run/policy_final.pt", "run/policy_latest.pt"])
def test_a_run_may_be_resumed_and_extended_with_its_save_path(file):
    assert not short("run", save_path=file, callback=lambda row: True).finished
    assert_holds_latest(file, resume("run"))
    assert not resume("run", total_timesteps=96, max_seconds=1e-9).finished
    assert_holds_latest(file, resume("run"))


def test_a_command_may_be_repeated_unless_its_run_has_been_extended_since(tmp_path):
    for folder in ("first", "second"):
        run = short(folder, save_path="saved.pt")
    assert_holds_latest("saved.pt", resume(run.path.rename("moved"), total_timesteps=72))
    assert_refused("another run's policy", tmp_path, save_path="saved.pt")
    with pytest.raises(UsageError, match="another run's policy"):
        resume("first")


def test_a_policy_without_a_record_is_replaced_only_if_it_is_the_runs_latest(other):
    """`policy.save` writes such files, as the first release did for --save_path."""
    own = short("run").policy
    shutil.copy(other / "policy_latest.pt", "saved.pt")
    with pytest.raises(UsageError, match="another run's policy"):
        resume("run", save_path="saved.pt")
    own.save("saved.pt")
    assert not resume("run", save_path="saved.pt", total_timesteps=96, max_seconds=1e-9).finished
    shutil.copy(other / "policy_latest.pt", "run")  # as if it had trained before it stopped
    assert_holds_latest("saved.pt", resume("run"))


def test_a_file_that_takes_the_name_during_training_is_kept_and_so_is_the_policy(tmp_path):
    def take_name(row):
        (tmp_path / "saved.pt").write_text("first")

    with pytest.raises(UsageError, match="meanwhile, so this one is .*saved-2.pt"):
        short("run", save_path="saved.pt", callback=take_name)
    assert (tmp_path / "saved.pt").read_text() == "first"
    assert_holds_latest("saved-2.pt", resume("run", save_path="saved-2.pt"))


@pytest.mark.parametrize("folder", ["a sweep", "a sweep/lr=0.1"])
def test_training_and_submit_refuse_a_sweeps_folder(folder, tmp_path):
    (tmp_path / "a sweep/lr=0.1/seed=0").mkdir(parents=True)
    (tmp_path / "a sweep/sweep.json").write_text("{}")
    for start in (
        lambda: short(folder),
        lambda: short(folder, resume=True),
        lambda: submit.main(
            [f"--log_path={folder}", "--resume", "--time=10", "-np", "1", "--dry_run"]
        ),
    ):
        with pytest.raises(UsageError, match="holds a sweep's runs") as refusal:
            start()
        assert f"--log_path={tmp_path}/a sweep" in shlex.split(str(refusal.value).split("with")[-1])
    assert [path.name for path in files(tmp_path)] == ["sweep.json"]


def test_a_new_run_refuses_a_folder_with_a_picture_that_it_would_replace(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/progress.png").write_text("a photograph")
    with pytest.raises(UsageError, match="progress.png"):
        short("run")


@pytest.mark.parametrize("output", ["progress.png", pytest.param("a.onnx", marks=pytest.mark.slow)])
def test_under_a_name_that_mpirl_chose_only_its_own_output_is_replaced(output, other, tmp_path):
    shutil.copy(other / "policy_best.pt", "a.pt")
    shutil.copy(other / "progress.csv", ".")
    command, flags = {
        "progress.png": (plot.main, ["progress.csv", "--key=test/return"]),
        "a.onnx": (export.main, ["a.pt"]),
    }[output]
    (tmp_path / output).write_text("the user's")
    with pytest.raises(UsageError, match="is not overwritten"):
        command(flags)
    assert command([*flags, f"--output={output}"]) == 0
    assert command(flags) == 0


def test_every_reader_says_that_it_fell_back_to_an_older_checkpoint(other, tmp_path, capsys):
    run = shutil.copytree(other, tmp_path / "seed=0")
    older, newest = checkpoints(run)
    os.truncate(newest / "learner.pt", 100)
    for read in (
        lambda: convert.main([str(run), "data.npz"]),
        lambda: inspect.main([str(run)]),
        lambda: saved_steps(run),
        lambda: finished_run_folders(tmp_path, except_for=set()),
        lambda: mpirl.train(init_from=run, log_path="fork", total_timesteps=0),
    ):
        read()
        said = "".join(capsys.readouterr())
        assert f"skipped a damaged checkpoint: {newest}" in said
        assert f"used the older {older}" in said


def test_a_shell_reads_the_folder_in_a_hint_as_it_is(tmp_path, capsys):
    folder = tmp_path / "it's $(a) run"
    short(folder, max_seconds=1e-9)
    hint = capsys.readouterr().out.split("continue with")[-1]
    assert shlex.split(hint) == [f"--log_path={folder}", "--resume"]
    with pytest.raises(UsageError) as refusal:
        resume(folder, gamma=0.5)
    assert shlex.split(str(refusal.value).split("run with")[-1]) == [f"--init_from={folder}"]


class Wandering(PointGoal):
    def __init__(self, home):
        super().__init__()
        os.chdir(home)


def test_relative_paths_count_from_where_the_run_was_started(other, tmp_path):
    (tmp_path / "simulator").mkdir()
    shutil.copytree(other, "source")
    shutil.copy(other / "policy_best.pt", "start.pt")
    paths = {"init_from": "source", "load_path": "start.pt", "save_path": "saved.pt"}
    env = {"env": Wandering, "env_kwargs": {"home": str(tmp_path / "simulator")}}
    run = short("run", max_test_steps=5, **env, **paths)
    assert_holds_latest(tmp_path / "saved.pt", run)
    assert not files(tmp_path / "simulator")
